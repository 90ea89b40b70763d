//! The linear algebra that the calibrated quantizers share.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::{
    solve_lower_triangular_in_place, solve_upper_triangular_in_place,
};
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::grid::LANES;

/// Sums of products are cut into panels of this many columns. They are the unit of parallel work, so the sums do
/// not depend on the number of threads.
pub const PANEL_COLUMNS: usize = 128;

pub fn median_of_positive(values: &[f32]) -> Option<f32> {
    let mut positive: Vec<f32> = values
        .iter()
        .copied()
        .filter(|value| *value > 0.0)
        .collect();
    positive.sort_by(f32::total_cmp);
    positive.get(positive.len() / 2).copied()
}

/// Adds columns of zeros until a row is a whole number of vectors.
pub fn padded_to_lanes(values: &[f32], columns: usize) -> Vec<f32> {
    let width = columns.next_multiple_of(LANES);
    let mut padded = vec![0.0; values.len() / columns * width];
    let rows = values.chunks_exact(columns);
    for (target, row) in padded.chunks_exact_mut(width).zip(rows) {
        target[..columns].copy_from_slice(row);
    }
    padded
}

/// The factor is in the lower triangle. `None` if the matrix is not positive definite.
pub fn cholesky(mut matrix: Mat<f32>) -> Option<Mat<f32>> {
    let needed = cholesky_in_place_scratch::<f32>(matrix.nrows(), Par::Seq, Default::default());
    let mut scratch = MemBuffer::new(needed);
    cholesky_in_place(
        matrix.as_mut(),
        Default::default(),
        Par::Seq,
        MemStack::new(&mut scratch),
        Default::default(),
    )
    .ok()?;
    Some(matrix)
}

/// Multiplies `right` by the inverse of the matrix whose Cholesky `factor` this is.
pub fn solve(factor: MatRef<f32>, right: &mut Mat<f32>) {
    solve_lower_triangular_in_place(factor, right.as_mut(), Par::Seq);
    solve_transposed(factor, right);
}

/// Multiplies `right` by the inverse of the transposed `factor`.
pub fn solve_transposed(factor: MatRef<f32>, right: &mut Mat<f32>) {
    solve_upper_triangular_in_place(factor.transpose(), right.as_mut(), Par::Seq);
}

/// Sets the first rows of `target` to `left × right`. Both slices have rows of `width`.
pub fn multiply(target: &mut [f32], left: MatRef<f32>, right: &[f32], width: usize) {
    let rows = left.nrows();
    let target = MatMut::from_row_major_slice_mut(&mut target[..rows * width], rows, width);
    let right = MatRef::from_row_major_slice(right, left.ncols(), width);
    matmul(target, Accum::Replace, left, right, 1.0, Par::Seq);
}

/// Adds `left`ᵀ × `right` to `sums`, on one thread.
pub fn add_column_products(sums: MatMut<f32>, left: MatRef<f32>, right: MatRef<f32>) {
    matmul(sums, Accum::Add, left.transpose(), right, 1.0, Par::Seq);
}
