//! The shapes that come out of convolutions, pools and resizing.

use super::dim::Dim;
use super::operands::{Operands, all_axes, distinct_positions};

/// How a kernel moves along one spatial axis. The numbers are wide, so that no attribute can overflow them.
struct SlidingWindow {
    /// From the kernel's first tap to its last.
    span: i128,
    stride: i128,
    pad_before: i128,
    pad_after: i128,
    /// The padding is whatever leaves one output for each stride.
    pads_to_same: bool,
}

impl SlidingWindow {
    /// `kernel` is the kernel's spatial shape.
    fn of(operands: &Operands, kernel: &[Dim], axis: usize) -> Option<Self> {
        let auto_pad = operands.node.text("auto_pad").unwrap_or(b"NOTSET");
        let setting = |name, index, default| per_axis(operands, name, index, default);
        let taps = i128::from(i32::try_from(kernel.get(axis)?.fixed()?).ok()?);
        let window = Self {
            span: (taps - 1) * setting("dilations", axis, 1)? + 1,
            stride: setting("strides", axis, 1)?,
            pad_before: setting("pads", axis, 0)?,
            pad_after: setting("pads", kernel.len() + axis, 0)?,
            pads_to_same: auto_pad.starts_with(b"SAME"),
        };
        let is_padded_twice = auto_pad == b"VALID" && window.padding() != 0;
        if window.stride < 1 || window.span < 1 || is_padded_twice {
            return None;
        }
        Some(window)
    }

    fn padding(&self) -> i128 {
        self.pad_before + self.pad_after
    }

    fn output_size(&self, input: &Dim, rounds_up: bool) -> Option<Dim> {
        if self.stride == 1 && (self.pads_to_same || self.padding() == self.span - 1) {
            return Some(input.clone());
        }
        let input = i128::from(input.fixed()?);
        if self.pads_to_same {
            return narrow((input + self.stride - 1) / self.stride);
        }
        let room = input + self.padding() - self.span;
        if room < 0 {
            return None;
        }
        if !rounds_up {
            return narrow(room / self.stride + 1);
        }
        let last = (room + self.stride - 1) / self.stride;
        // Opsets and runtimes differ on a last window that starts in the padding.
        if last * self.stride >= input + self.pad_before {
            return None;
        }
        narrow(last + 1)
    }

    fn transposed_output_size(&self, input: &Dim, extra: i128) -> Option<Dim> {
        let input = i128::from(input.fixed()?);
        let unpadded = self.stride * (input - 1) + extra + self.span;
        if !self.pads_to_same {
            return narrow(unpadded - self.padding());
        }
        // Runtimes differ where the padding would have to be negative, or there is some to add as well.
        if extra != 0 || unpadded < input * self.stride {
            return None;
        }
        narrow(input * self.stride)
    }
}

fn per_axis(operands: &Operands, attribute: &str, index: usize, default: i32) -> Option<i128> {
    match operands.node.ints(attribute) {
        Some(values) => Some(i32::try_from(*values.get(index)?).ok()?.into()),
        None => Some(default.into()),
    }
}

fn narrow(size: i128) -> Option<Dim> {
    i64::try_from(size).ok().map(Dim::Fixed)
}

/// The batch, then `channels`, then the size that `spatial` gives for each further axis.
fn image_shape(
    input: &[Dim],
    channels: Dim,
    spatial: impl Fn(usize, &Dim) -> Option<Dim>,
) -> Option<Vec<Dim>> {
    let mut result = vec![input.first()?.clone(), channels];
    for (axis, size) in input.get(2..)?.iter().enumerate() {
        result.push(spatial(axis, size).unwrap_or(Dim::Unknown));
    }
    Some(result)
}

/// `weight` is the position of the kernel among the inputs.
pub fn conv(operands: &Operands, weight: usize) -> Option<Vec<Dim>> {
    let weight = operands.shape(weight)?;
    let kernel = weight.get(2..)?;
    let unknown = vec![Dim::Unknown; weight.len()];
    let input = operands.shape(0).unwrap_or(&unknown);
    image_shape(input, weight[0].clone(), |axis, size| {
        SlidingWindow::of(operands, kernel, axis)?.output_size(size, false)
    })
}

pub fn conv_transpose(operands: &Operands) -> Option<Vec<Dim>> {
    let weight = operands.shape(1)?;
    let kernel = weight.get(2..)?;
    let groups = Dim::Fixed(operands.node.int("group").unwrap_or(1));
    let unknown = vec![Dim::Unknown; weight.len()];
    let input = operands.shape(0).unwrap_or(&unknown);
    image_shape(input, weight[1].times(&groups), |axis, size| {
        if let Some(stated) = operands.node.ints("output_shape") {
            // Some exporters state the batch and the channels too.
            let skipped = stated.len().checked_sub(kernel.len())?;
            return stated.get(skipped + axis).copied().map(Dim::Fixed);
        }
        let extra = per_axis(operands, "output_padding", axis, 0)?;
        SlidingWindow::of(operands, kernel, axis)?.transposed_output_size(size, extra)
    })
}

pub fn pool(operands: &Operands) -> Option<Vec<Dim>> {
    let input = operands.shape(0)?;
    let kernel = operands.node.ints("kernel_shape")?;
    let kernel: Vec<Dim> = kernel.iter().copied().map(Dim::Fixed).collect();
    let rounds_up = operands.flag("ceil_mode", false);
    image_shape(input, input.get(1)?.clone(), |axis, size| {
        let window = SlidingWindow::of(operands, &kernel, axis)?;
        // ONNX Runtime leaves dilation out when it pads a pool itself, and the standard does not.
        if window.pads_to_same && per_axis(operands, "dilations", axis, 1)? != 1 {
            return None;
        }
        window.output_size(size, rounds_up)
    })
}

pub fn global_pool(operands: &Operands) -> Option<Vec<Dim>> {
    let input = operands.shape(0)?;
    image_shape(input, input.get(1)?.clone(), |_, _| Some(Dim::Fixed(1)))
}

pub fn resize(operands: &Operands) -> Option<Vec<Dim>> {
    let mut result = operands.shape(0)?.to_vec();
    let rank = result.len();
    let axes = match operands.node.ints("axes") {
        Some(axes) => distinct_positions(axes, rank)?,
        None => distinct_positions(&all_axes(rank), rank)?,
    };
    let sizes = stated_sizes(operands).unwrap_or_default();
    let scales = constant_scales(operands).unwrap_or_default();
    for (index, axis) in axes.into_iter().enumerate() {
        result[axis] = match (sizes.get(index), scales.get(index)) {
            (Some(size), _) => size.clone(),
            (None, Some(scale)) => scaled(&result[axis], *scale),
            (None, None) => Dim::Unknown,
        };
    }
    Some(result)
}

fn stated_sizes(operands: &Operands) -> Option<Vec<Dim>> {
    match operands.node.text("keep_aspect_ratio_policy") {
        None | Some(b"stretch") => operands.vector(3),
        Some(_) => None,
    }
}

fn constant_scales(operands: &Operands) -> Option<Vec<f32>> {
    let node = operands.node;
    if node.text("coordinate_transformation_mode") == Some(b"tf_crop_and_resize") {
        return None;
    }
    if let Some(scales) = node.attribute("scales") {
        return Some(scales.floats.clone());
    }
    let scales = node.input(if operands.opset < 11 { 1 } else { 2 })?;
    operands.graph.fixed_constant(scales)?.small_values()
}

fn scaled(size: &Dim, scale: f32) -> Dim {
    if scale == 1.0 {
        return size.clone();
    }
    let Some(size) = size.fixed() else {
        return Dim::Unknown;
    };
    // Runtimes multiply in single or in double precision, which can round to different sizes.
    let single = Dim::Fixed((size as f32 * scale) as i64);
    let double = Dim::Fixed((size as f64 * f64::from(scale)) as i64);
    single.either(&double)
}
