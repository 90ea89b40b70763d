//! The shapes that come out of operators which rearrange, select or repeat elements.

use super::dim::{Dim, product};
use super::operands::{IntList, Operands, all_axes, distinct_positions};
use crate::onnx::node::Node;

pub fn reshape(operands: &Operands) -> Option<Vec<Dim>> {
    let mut result = operands.vector(1)?;
    let input = operands.shape(0);
    let mut copied = Vec::new();
    let mut open_axis = None;
    for (axis, size) in result.iter_mut().enumerate() {
        match size {
            Dim::Fixed(0) if !operands.flag("allowzero", false) => {
                let original = input.and_then(|input| input.get(axis));
                *size = original.cloned().unwrap_or(Dim::Unknown);
                copied.push(axis);
            }
            Dim::Fixed(-1) if open_axis.is_none() => open_axis = Some(axis),
            Dim::Fixed(..0) => return None,
            _ => {}
        }
    }
    if let Some(open_axis) = open_axis {
        // A copied size stands on both sides, so it cancels even when it is unknown.
        let before = input.map(|input| without_axes(input, &copied));
        copied.push(open_axis);
        let after = without_axes(&result, &copied);
        let rest = before.and_then(|before| quotient(before, &after));
        result[open_axis] = rest.unwrap_or(Dim::Unknown);
    }
    Some(result)
}

/// The product of `factors` divided by that of `divisors`, if the symbols cancel and nothing remains.
fn quotient(mut factors: Vec<Dim>, divisors: &[Dim]) -> Option<Dim> {
    let mut denominator: i64 = 1;
    for divisor in divisors {
        if let Dim::Fixed(size) = divisor {
            denominator = denominator.checked_mul(*size)?;
        } else {
            let twin = factors.iter().position(|size| size.is_same_as(divisor))?;
            factors.swap_remove(twin);
        }
    }
    let (fixed, open): (Vec<Dim>, Vec<Dim>) =
        factors.into_iter().partition(|size| size.fixed().is_some());
    let numerator = product(&fixed).fixed()?;
    if numerator.checked_rem(denominator)? != 0 {
        return None;
    }
    Some(product(&open).times(&Dim::Fixed(numerator / denominator)))
}

pub fn without_axes(shape: &[Dim], axes: &[usize]) -> Vec<Dim> {
    let kept = (0..shape.len()).filter(|axis| !axes.contains(axis));
    kept.map(|axis| shape[axis].clone()).collect()
}

pub fn flatten(operands: &Operands) -> Option<Vec<Dim>> {
    let Some(input) = operands.shape(0) else {
        return Some(vec![Dim::Unknown; 2]);
    };
    // Here the axis may also be one past the last.
    let axis = if operands.node.int("axis").unwrap_or(1) == input.len() as i64 {
        input.len()
    } else {
        operands.axis(1, input.len())?
    };
    Some(vec![product(&input[..axis]), product(&input[axis..])])
}

pub fn squeeze(operands: &Operands) -> Option<Vec<Dim>> {
    let input = operands.shape(0)?;
    match operands.list("axes", 1)? {
        // Runtimes disagree on whether an empty list means no axis or all of them.
        IntList::Given(axes) if axes.is_empty() => None,
        IntList::Given(axes) => Some(without_axes(
            input,
            &distinct_positions(&axes, input.len())?,
        )),
        IntList::Absent => {
            let mut result = Vec::new();
            for size in input {
                if size.fixed()? != 1 {
                    result.push(size.clone());
                }
            }
            Some(result)
        }
    }
}

pub fn unsqueeze(operands: &Operands) -> Option<Vec<Dim>> {
    let mut result = operands.shape(0)?.to_vec();
    let IntList::Given(axes) = operands.list("axes", 1)? else {
        return None;
    };
    let mut axes = distinct_positions(&axes, result.len() + axes.len())?;
    axes.sort_unstable();
    for axis in axes {
        result.insert(axis, Dim::Fixed(1));
    }
    Some(result)
}

/// For each axis of a Transpose's result, the axis of its input.
pub fn permutation(transpose: &Node, rank: usize) -> Option<Vec<usize>> {
    match transpose.ints("perm") {
        None => Some((0..rank).rev().collect()),
        Some(axes) if axes.len() == rank => distinct_positions(axes, rank),
        Some(_) => None,
    }
}

pub fn transpose(operands: &Operands) -> Option<Vec<Dim>> {
    let input = operands.shape(0)?;
    let axes = permutation(operands.node, input.len())?;
    Some(axes.iter().map(|axis| input[*axis].clone()).collect())
}

pub fn concat(operands: &Operands) -> Option<Vec<Dim>> {
    let inputs = 0..operands.node.inputs.len();
    let rank = inputs
        .clone()
        .find_map(|input| operands.shape(input))?
        .len();
    let joined = operands.axis(0, rank)?;
    let unknown = vec![Dim::Unknown; rank];
    let mut result = unknown.clone();
    result[joined] = Dim::Fixed(0);
    for input in inputs {
        let shape = operands.shape(input).unwrap_or(&unknown);
        if shape.len() != rank {
            return None;
        }
        for (axis, size) in result.iter_mut().enumerate() {
            *size = if axis == joined {
                size.plus(&shape[axis])
            } else {
                size.both(&shape[axis])
            };
        }
    }
    Some(result)
}

pub fn split(operands: &Operands, output: usize) -> Option<Vec<Dim>> {
    let mut result = operands.shape(0)?.to_vec();
    let axis = operands.axis(0, result.len())?;
    result[axis] = match operands.list("split", 1) {
        Some(IntList::Given(sizes)) => sizes.get(output).copied().into(),
        Some(IntList::Absent) => {
            equal_part(&result[axis], operands.node.outputs.len(), output).into()
        }
        None => Dim::Unknown,
    };
    Some(result)
}

/// All parts have one size, except that the last may be smaller.
fn equal_part(total: &Dim, parts: usize, part: usize) -> Option<i64> {
    let total = u64::try_from(total.fixed()?).ok()?;
    let size = total.div_ceil(parts as u64);
    let left = total.checked_sub(size.checked_mul(part as u64)?)?;
    Some(left.min(size) as i64)
}

/// What a Slice takes of one axis.
pub struct AxisSlice {
    pub axis: usize,
    start: Dim,
    end: Dim,
    pub step: i64,
}

/// The indices that an `AxisSlice` takes of an axis of fixed size.
pub struct TakenIndices {
    pub first: i64,
    pub count: i64,
}

impl AxisSlice {
    pub fn all_of(operands: &Operands) -> Option<Vec<Self>> {
        let bounds = |attribute, input| match operands.node.ints(attribute) {
            Some(values) => Some(values.iter().copied().map(Dim::Fixed).collect()),
            None => operands.vector(input),
        };
        let starts = bounds("starts", 1)?;
        let ends = bounds("ends", 2)?;
        let axes = operands.list("axes", 3)?.or(all_axes(starts.len()));
        let steps = operands.list("steps", 4)?.or(vec![1; starts.len()]);
        let axes = distinct_positions(&axes, operands.shape(0)?.len())?;
        let mut slices = Vec::new();
        for (index, axis) in axes.into_iter().enumerate() {
            slices.push(Self {
                axis,
                start: starts.get(index)?.clone(),
                end: ends.get(index)?.clone(),
                step: *steps.get(index)?,
            });
        }
        Some(slices)
    }

    pub fn taken(&self, size: &Dim) -> Option<TakenIndices> {
        let size = size.fixed()?;
        let from_start = |index: i64| if index < 0 { index + size } else { index };
        let start = from_start(self.start.fixed()?);
        let end = from_start(self.end.fixed()?);
        if self.step == 0 {
            return None;
        }
        let (first, distance) = if self.step > 0 || size == 0 {
            let first = start.clamp(0, size);
            (first, end.clamp(0, size) - first)
        } else if self.is_open_ended() {
            // Going backwards, ONNX Runtime reads the largest integer as "to the start", and the standard does not.
            return None;
        } else {
            let first = start.clamp(0, size - 1);
            (first, first - end.clamp(-1, size - 1))
        };
        let count = (distance.max(0) as u64).div_ceil(self.step.unsigned_abs());
        Some(TakenIndices {
            first,
            count: count as i64,
        })
    }

    /// Exporters write the largest 32-bit or 64-bit integer for "to the end".
    fn is_open_ended(&self) -> bool {
        self.end.fixed().is_some_and(|end| end >= i32::MAX.into())
    }

    fn result_size(&self, size: &Dim) -> Dim {
        if let Some(taken) = self.taken(size) {
            return Dim::Fixed(taken.count);
        }
        let reaches_end = self.is_open_ended() || self.end.is_same_as(size);
        if self.start == Dim::Fixed(0) && self.step == 1 && reaches_end {
            size.clone()
        } else {
            Dim::Unknown
        }
    }
}

pub fn slice(operands: &Operands) -> Option<Vec<Dim>> {
    let mut result = operands.shape(0)?.to_vec();
    let Some(slices) = AxisSlice::all_of(operands) else {
        return Some(vec![Dim::Unknown; result.len()]);
    };
    for slice in slices {
        result[slice.axis] = slice.result_size(&result[slice.axis]);
    }
    Some(result)
}

pub fn gather(operands: &Operands) -> Option<Vec<Dim>> {
    let data = operands.shape(0)?;
    let axis = operands.axis(0, data.len())?;
    Some([&data[..axis], operands.shape(1)?, &data[axis + 1..]].concat())
}

pub fn gather_nd(operands: &Operands) -> Option<Vec<Dim>> {
    let (depth, outer) = operands.shape(1)?.split_last()?;
    let batch_axes = operands.node.int("batch_dims").unwrap_or(0);
    let indexed = usize::try_from(depth.fixed()?.checked_add(batch_axes)?).ok()?;
    Some([outer, operands.shape(0)?.get(indexed..)?].concat())
}

pub fn tile(operands: &Operands) -> Option<Vec<Dim>> {
    let input = operands.shape(0)?;
    let repeats = operands.vector(1).unwrap_or_default();
    let repeated = |axis: usize| input[axis].times(repeats.get(axis).unwrap_or(&Dim::Unknown));
    Some((0..input.len()).map(repeated).collect())
}

pub fn pad(operands: &Operands) -> Option<Vec<Dim>> {
    let mut result = operands.shape(0)?.to_vec();
    let rank = result.len();
    let pads = match operands.node.ints("pads") {
        Some(pads) => Some(pads.iter().copied().map(Dim::Fixed).collect()),
        None => operands.vector(1),
    };
    let (Some(pads), Some(axes)) = (pads, operands.list("axes", 3)) else {
        return Some(vec![Dim::Unknown; rank]);
    };
    let axes = distinct_positions(&axes.or(all_axes(rank)), rank)?;
    if pads.len() != 2 * axes.len() {
        return None;
    }
    let (before, after) = pads.split_at(axes.len());
    for (index, axis) in axes.into_iter().enumerate() {
        result[axis] = result[axis].plus(&before[index].plus(&after[index]));
    }
    Some(result)
}

pub fn depth_to_space(operands: &Operands) -> Option<Vec<Dim>> {
    let [batch, channels, height, width] = operands.shape(0)? else {
        return None;
    };
    let block = Dim::Fixed(operands.node.int("blocksize")?);
    let channels = channels.divided_by(&block.times(&block));
    Some(vec![
        batch.clone(),
        channels,
        height.times(&block),
        width.times(&block),
    ])
}

pub fn space_to_depth(operands: &Operands) -> Option<Vec<Dim>> {
    let [batch, channels, height, width] = operands.shape(0)? else {
        return None;
    };
    let block = Dim::Fixed(operands.node.int("blocksize")?);
    let channels = channels.times(&block.times(&block));
    Some(vec![
        batch.clone(),
        channels,
        height.divided_by(&block),
        width.divided_by(&block),
    ])
}
