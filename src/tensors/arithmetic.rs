//! Carries out the operations of a formula on whole tensors in memory.
//!
//! Every sum runs in one fixed order on one thread, so the results never depend on the machine.

use anyhow::{Result, ensure};
use half::{bf16, f16};

use super::formula::{BinaryOperation, UnaryOperation, broadcast_strides};

/// The values of a term, in row-major order.
#[derive(Clone, Copy)]
pub struct TermValues<'a> {
    pub shape: &'a [usize],
    pub values: &'a [f32],
}

/// A walk over the indices of a shape in row-major order, which gives a position for each.
struct StridedWalk {
    /// Where each run along the last axis begins.
    row_starts: Vec<isize>,
    row_length: usize,
    row_stride: isize,
}

impl StridedWalk {
    fn new(shape: &[usize], first: usize, strides: &[isize]) -> Self {
        let mut walk = Self {
            row_starts: vec![first as isize],
            row_length: 1,
            row_stride: 0,
        };
        for (size, stride) in shape.iter().zip(strides) {
            if *size > 1 {
                walk = Self {
                    row_starts: walk.positions().map(|start| start as isize).collect(),
                    row_length: *size,
                    row_stride: *stride,
                };
            }
        }
        walk
    }

    /// The positions in a tensor of `shape` that broadcasting pairs with the indices of `stretched`.
    fn broadcast(shape: &[usize], stretched: &[usize]) -> Self {
        Self::new(stretched, 0, &broadcast_strides(shape, stretched.len()))
    }

    fn positions(&self) -> impl Iterator<Item = usize> {
        self.row_starts.iter().flat_map(move |start| {
            let steps = 0..self.row_length as isize;
            steps.map(move |step| (start + step * self.row_stride) as usize)
        })
    }
}

pub fn strided(values: &[f32], shape: &[usize], first: usize, strides: &[isize]) -> Vec<f32> {
    let mut result = Vec::with_capacity(shape.iter().product());
    for position in StridedWalk::new(shape, first, strides).positions() {
        result.push(values[position]);
    }
    result
}

pub fn concat(parts: &[TermValues], axis: usize) -> Vec<f32> {
    let outer: usize = parts[0].shape[..axis].iter().product();
    let mut result = Vec::with_capacity(parts.iter().map(|part| part.values.len()).sum());
    for index in 0..outer {
        for part in parts {
            let length = part.values.len() / outer;
            result.extend_from_slice(&part.values[index * length..][..length]);
        }
    }
    result
}

/// A negative index counts from the end.
pub fn gather(data: TermValues, indices: &[f32], axis: usize) -> Result<Vec<f32>> {
    let size = data.shape[axis] as i64;
    let inner: usize = data.shape[axis + 1..].iter().product();
    let mut result = Vec::with_capacity(data.values.len() / data.shape[axis] * indices.len());
    for block in data.values.chunks_exact(data.shape[axis] * inner) {
        for index in indices {
            let index = *index as i64;
            ensure!(
                (-size..size).contains(&index),
                "a Gather takes index {index} of an axis of size {size}"
            );
            let start = index.rem_euclid(size) as usize * inner;
            result.extend_from_slice(&block[start..start + inner]);
        }
    }
    Ok(result)
}

pub fn unary(operation: UnaryOperation, values: &[f32]) -> Vec<f32> {
    let apply = |value: f32| match operation {
        UnaryOperation::Abs => value.abs(),
        UnaryOperation::Neg => -value,
        UnaryOperation::Reciprocal => 1.0 / value,
        UnaryOperation::Sqrt => value.sqrt(),
        UnaryOperation::Round => value.round_ties_even(),
        UnaryOperation::RoundToFloat16 => f16::from_f32(value).to_f32(),
        UnaryOperation::RoundToBfloat16 => bf16::from_f32(value).to_f32(),
    };
    values.iter().copied().map(apply).collect()
}

pub fn binary(
    operation: BinaryOperation,
    left: TermValues,
    right: TermValues,
    shape: &[usize],
) -> Vec<f32> {
    let left_walk = StridedWalk::broadcast(left.shape, shape);
    let right_walk = StridedWalk::broadcast(right.shape, shape);
    let mut result = Vec::with_capacity(shape.iter().product());
    for (in_left, in_right) in left_walk.positions().zip(right_walk.positions()) {
        // Float64 has so many more bits that rounding twice gives what float32 arithmetic would.
        let value = combine(
            operation,
            left.values[in_left].into(),
            right.values[in_right].into(),
        );
        result.push(value as f32);
    }
    result
}

/// Accumulates in float64, so that long sums lose nothing that float32 could show.
pub fn reduce(operation: BinaryOperation, operand: TermValues, shape: &[usize]) -> Vec<f32> {
    let mut totals: Vec<Option<f64>> = vec![None; shape.iter().product()];
    let walk = StridedWalk::broadcast(shape, operand.shape);
    for (position, value) in walk.positions().zip(operand.values) {
        let value = f64::from(*value);
        totals[position] = Some(match totals[position] {
            Some(total) => combine(operation, total, value),
            None => value,
        });
    }
    let totals = totals.into_iter().flatten();
    totals.map(|total| total as f32).collect()
}

pub fn matmul(left: TermValues, right: TermValues) -> Vec<f32> {
    let columns = right.shape[1];
    let mut result = vec![0.0; left.shape[0] * columns];
    let left_rows = left.values.chunks_exact(left.shape[1]);
    for (sums, left_row) in result.chunks_exact_mut(columns).zip(left_rows) {
        for (factor, right_row) in left_row.iter().zip(right.values.chunks_exact(columns)) {
            for (sum, value) in sums.iter_mut().zip(right_row) {
                *sum += factor * value;
            }
        }
    }
    result
}

/// `f64::max` and `f64::min` would hide a NaN, and may give either of two zeros.
fn combine(operation: BinaryOperation, left: f64, right: f64) -> f64 {
    match operation {
        BinaryOperation::Add => left + right,
        BinaryOperation::Sub => left - right,
        BinaryOperation::Mul => left * right,
        BinaryOperation::Div => left / right,
        BinaryOperation::Max if left >= right || left.is_nan() => left,
        BinaryOperation::Min if left <= right || left.is_nan() => left,
        BinaryOperation::Max | BinaryOperation::Min => right,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MATRIX: TermValues = TermValues {
        shape: &[2, 3],
        values: &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
    };
    const COLUMN: TermValues = TermValues {
        shape: &[2, 1],
        values: &[10.0, 20.0],
    };

    #[test]
    fn strides_transpose_reverse_and_repeat() {
        let pick = |shape, first, strides| strided(MATRIX.values, shape, first, strides);
        assert_eq!(pick(&[3, 2], 0, &[1, 3]), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
        assert_eq!(pick(&[2, 2], 5, &[-3, -2]), [6.0, 4.0, 3.0, 1.0]);
        assert_eq!(pick(&[2, 1, 2], 1, &[3, 9, 0]), [2.0, 2.0, 5.0, 5.0]);
        assert_eq!(pick(&[], 4, &[]), [5.0]);
    }

    #[test]
    fn concat_and_gather_work_along_inner_axes() {
        let joined = concat(&[COLUMN, MATRIX], 1);
        assert_eq!(joined, [10.0, 1.0, 2.0, 3.0, 20.0, 4.0, 5.0, 6.0]);
        let picked = gather(MATRIX, &[-1.0, 0.0], 1).unwrap();
        assert_eq!(picked, [3.0, 1.0, 6.0, 4.0]);
        assert!(gather(MATRIX, &[3.0], 1).is_err());
        assert!(gather(MATRIX, &[-3.0], 0).is_err());
    }

    #[test]
    fn both_operands_broadcast() {
        let row = TermValues {
            shape: &[3],
            values: &[1.0, 2.0, 4.0],
        };
        let quotients = binary(BinaryOperation::Div, COLUMN, row, &[2, 3]);
        assert_eq!(quotients, [10.0, 5.0, 2.5, 20.0, 10.0, 5.0]);
    }

    #[test]
    fn reductions_follow_the_shape_of_the_result() {
        assert_eq!(reduce(BinaryOperation::Add, MATRIX, &[2, 1]), [6.0, 15.0]);
        let highest = reduce(BinaryOperation::Max, MATRIX, &[1, 3]);
        assert_eq!(highest, [4.0, 5.0, 6.0]);
        assert_eq!(reduce(BinaryOperation::Min, MATRIX, &[1, 1]), [1.0]);
    }

    #[test]
    fn small_terms_of_a_sum_are_not_lost() {
        let operand = TermValues {
            shape: &[4],
            values: &[1e8, 1.0, 1.0, -1e8],
        };
        assert_eq!(reduce(BinaryOperation::Add, operand, &[1]), [2.0]);
    }

    #[test]
    fn bounds_do_not_hide_a_nan() {
        for operation in [BinaryOperation::Max, BinaryOperation::Min] {
            assert!(combine(operation, f64::NAN, 1.0).is_nan());
            assert!(combine(operation, 1.0, f64::NAN).is_nan());
        }
    }

    #[test]
    fn ties_round_to_even() {
        let rounded = unary(UnaryOperation::Round, &[0.5, 1.5, -2.5]);
        assert_eq!(rounded, [0.0, 2.0, -2.0]);
        let halves = unary(UnaryOperation::RoundToFloat16, &[2049.0, 2051.0]);
        assert_eq!(halves, [2048.0, 2052.0]);
    }

    #[test]
    fn matrices_multiply() {
        let right = TermValues {
            shape: &[3, 2],
            ..MATRIX
        };
        assert_eq!(matmul(MATRIX, right), [22.0, 28.0, 49.0, 64.0]);
    }
}
