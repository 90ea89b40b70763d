//! Stores a weight as 8-bit or 16-bit codes with their scales and zero points, for all three int8 ops.

use std::collections::BTreeMap;

use anyhow::Result;

use super::pass::{Pass, require_finite};
use super::views::first_axis_as_rows;
use crate::kernels::int8::Scheme;
use crate::kernels::range::Channels;
use crate::onnx::{DataType, Graph, TensorProto, ValueId, Weight};
use crate::tensors::{Function, Int8Codes, MatrixView, ValueRange};

/// The ends of names that ONNX Runtime's quantizer gives to codes, scales and zero points.
pub const ORT_SUFFIXES: [&str; 3] = ["_quantized", "_scale", "_zero_point"];

/// One way to store a weight. Readers that want the same form share its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Int8Form {
    pub weight: Weight,
    pub scheme: Scheme,
    pub granularity: Granularity,
}

/// Which values of a weight share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Granularity {
    WholeTensor,
    /// The axis is 0 or 1.
    PerChannel {
        axis: usize,
    },
    /// An LSTM's weight has a matrix for each direction, and each is stored transposed.
    PerDirection {
        per_channel: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScaleAndZeroPoint {
    pub scale: f32,
    pub zero_point: i32,
}

/// The three values of a graph that together stand for one float value.
#[derive(Clone, Copy)]
pub struct QuantizedValue {
    pub codes: ValueId,
    pub scale: ValueId,
    pub zero_point: ValueId,
}

/// All that differs between the ops in how they store a weight.
pub struct Int8Encoder {
    /// For the codes, the scales and the zero points.
    pub suffixes: [&'static str; 3],
    /// The weight as a matrix. It also decides where the codes are cut into parts, and so cache keys.
    pub view: fn(&Graph, Weight) -> MatrixView,
    pub fit: fn(Scheme, ValueRange) -> ScaleAndZeroPoint,
}

/// The shapes of a form's tensors, and how the values of its weight get there.
struct Int8Layout {
    codes: Int8Codes,
    scale_shape: Vec<usize>,
}

impl Int8Encoder {
    /// Adds the tensors of each distinct form beside its weight, and counts the weight as converted.
    pub fn store(
        &self,
        pass: &mut Pass,
        forms: impl IntoIterator<Item = Int8Form>,
    ) -> Result<BTreeMap<Int8Form, QuantizedValue>> {
        let stored = pass.convert_weights(
            forms,
            |form| form.weight,
            |pass, form| self.encode(pass, form, &self.fit_channels(pass, form)?),
        )?;
        for form in stored.keys() {
            pass.record_scales(form.weight, form.granularity.axis());
        }
        Ok(stored
            .into_iter()
            .map(|(form, values)| (form, QuantizedValue::from_slice(&values)))
            .collect())
    }

    /// Measures a weight, and gives each channel its scale and zero point.
    pub fn fit_channels(&self, pass: &Pass, form: &Int8Form) -> Result<Vec<ScaleAndZeroPoint>> {
        let tensor = form.weight.tensor(&pass.graph);
        let codes = self.layout(&pass.graph, form).codes;
        let mut channels = Vec::new();
        for matrix in codes.matrices {
            let ranges = pass
                .tensors
                .channel_ranges(tensor, matrix, codes.channels)?;
            for group in ranges.chunks(codes.group) {
                let range = group
                    .iter()
                    .copied()
                    .fold(ValueRange::default(), ValueRange::union);
                require_finite(range.is_finite())?;
                channels.push((self.fit)(form.scheme, range));
            }
        }
        Ok(channels)
    }

    /// The codes, scales and zero points, each after the end of its name. Large codes are an
    /// expression, for which nothing is read.
    pub fn encode(
        &self,
        pass: &Pass,
        form: &Int8Form,
        channels: &[ScaleAndZeroPoint],
    ) -> Result<Vec<(&'static str, TensorProto)>> {
        let Int8Layout { codes, scale_shape } = self.layout(&pass.graph, form);
        let tensors = pass.tensors;
        let element = code_type(form.scheme);
        let scales = Vec::from_iter(channels.iter().map(|channel| channel.scale));
        let scales = tensors.store_floats(&scale_shape, &scales)?;
        let zero_points =
            Vec::from_iter(channels.iter().map(|channel| i64::from(channel.zero_point)));
        let zero_points = tensors.store(
            element,
            &scale_shape,
            &element.encode_integers(&zero_points),
        )?;
        let codes = if form.scheme.wide {
            wide_codes(pass, form, channels)?
        } else {
            let operands = [form.weight.tensor(&pass.graph), &scales, &zero_points];
            tensors.derive(&Function::Int8(codes), &operands)?.remove(0)
        };

        let encoded = [codes, scales, zero_points];
        Ok(self.suffixes.into_iter().zip(encoded).collect())
    }

    fn layout(&self, graph: &Graph, form: &Int8Form) -> Int8Layout {
        let shape = form.weight.shape(graph);
        let mut codes = Int8Codes {
            matrices: vec![(self.view)(graph, form.weight)],
            channels: Channels::Whole,
            group: 1,
            signed: form.scheme.signed,
            shape: shape.clone(),
        };
        let mut scale_shape = Vec::new();
        match form.granularity {
            Granularity::WholeTensor => {}
            Granularity::PerChannel { axis: 0 } => {
                codes.channels = Channels::Rows;
                scale_shape.push(shape[0]);
            }
            Granularity::PerChannel { .. } => {
                // The matrix has a column for each element of each channel's kernel.
                codes.channels = Channels::Columns;
                codes.group = shape[2..].iter().product();
                scale_shape.push(shape[1]);
            }
            Granularity::PerDirection { per_channel } => {
                let tensor = form.weight.tensor(graph);
                codes.matrices = (0..shape[0])
                    .map(|direction| MatrixView::of_batch(tensor, direction).transposed())
                    .collect();
                codes.shape.swap(1, 2);
                scale_shape.push(shape[0]);
                if per_channel {
                    codes.channels = Channels::Columns;
                    scale_shape.push(shape[1]);
                }
            }
        }
        Int8Layout { codes, scale_shape }
    }
}

pub fn code_type(scheme: Scheme) -> DataType {
    match (scheme.signed, scheme.wide) {
        (true, true) => DataType::Int16,
        (true, false) => DataType::Int8,
        (false, true) => DataType::Uint16,
        (false, false) => DataType::Uint8,
    }
}

/// Few constants have 16 bits, and most of those are small, so their codes are stored.
fn wide_codes(pass: &Pass, form: &Int8Form, channels: &[ScaleAndZeroPoint]) -> Result<TensorProto> {
    let view = first_axis_as_rows(&pass.graph, form.weight);
    let shape = form.weight.shape(&pass.graph);
    let values = pass
        .tensors
        .read_region(form.weight.tensor(&pass.graph), view, &view.whole())?;
    let run = form
        .granularity
        .axis()
        .map_or(1, |axis| shape[axis + 1..].iter().product());
    let mut codes = Vec::with_capacity(values.len());
    for (index, value) in values.into_iter().enumerate() {
        let channel = channels[index / run % channels.len()];
        codes.push(
            form.scheme
                .code(value, channel.scale, channel.zero_point)
                .into(),
        );
    }
    let element = code_type(form.scheme);
    pass.tensors
        .store(element, &shape, &element.encode_integers(&codes))
}

impl Granularity {
    /// The `axis` of the DequantizeLinear that reads the codes.
    pub fn axis(self) -> Option<usize> {
        match self {
            Self::PerChannel { axis } => Some(axis),
            Self::WholeTensor | Self::PerDirection { .. } => None,
        }
    }
}

impl ScaleAndZeroPoint {
    /// Spreads the scheme's codes over a range.
    pub fn fit(scheme: Scheme, range: ValueRange) -> Self {
        let (scale, zero_point) = scheme.fit(range.low, range.high);
        Self { scale, zero_point }
    }
}

impl QuantizedValue {
    /// Takes the values in the order of [`Int8Encoder::encode`].
    pub fn from_slice(values: &[ValueId]) -> Self {
        Self {
            codes: values[0],
            scale: values[1],
            zero_point: values[2],
        }
    }

    /// The inputs of a DequantizeLinear, and the outputs of a DynamicQuantizeLinear.
    pub fn values(self) -> [ValueId; 3] {
        [self.codes, self.scale, self.zero_point]
    }
}
