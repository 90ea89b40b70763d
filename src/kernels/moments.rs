//! Sums of products of a layer's input channels: XᵀX, or only its diagonal.

use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};
use rayon::prelude::*;

/// The lower triangle is kept in panels of this many columns. They are the unit of parallel work, so the sums do not
/// depend on the number of threads.
const PANEL: usize = 128;

pub struct Moments {
    pub width: usize,
    pub rows: u64,
    /// The diagonal, or each panel from the diagonal down, column by column.
    sums: Vec<f32>,
    is_full: bool,
}

impl Moments {
    pub fn new(width: usize, is_full: bool) -> Self {
        Self {
            width,
            rows: 0,
            sums: vec![0.0; Self::count(width, is_full)],
            is_full,
        }
    }

    pub fn count(width: usize, is_full: bool) -> usize {
        if is_full {
            panels(width)
                .map(|(_, height, columns)| height * columns)
                .sum()
        } else {
            width
        }
    }

    /// `values` are the rows of one sample.
    pub fn add(&mut self, values: &[f32]) {
        let (width, rows) = (self.width, values.len() / self.width);
        if rows == 0 {
            return;
        }
        self.rows += rows as u64;
        let values = &values[..rows * width];
        if !self.is_full {
            for row in values.chunks_exact(width) {
                self.sums
                    .iter_mut()
                    .zip(row)
                    .for_each(|(sum, value)| *sum += value * value);
            }
            return;
        }
        let (input, mut rest) = (
            MatRef::from_row_major_slice(values, rows, width),
            &mut self.sums[..],
        );
        let targets = panels(width).filter_map(|(first, height, columns)| {
            Some((
                first,
                MatMut::from_column_major_slice_mut(
                    rest.split_off_mut(..height * columns)?,
                    height,
                    columns,
                ),
            ))
        });
        Vec::from_iter(targets)
            .into_par_iter()
            .for_each(|(first, target)| {
                let (left, right) = (
                    input.subcols(first, target.nrows()),
                    input.subcols(first, target.ncols()),
                );
                matmul(target, Accum::Add, left.transpose(), right, 1.0, Par::Seq);
            });
    }

    pub fn is_usable(&self) -> bool {
        self.sums.iter().all(|sum| sum.is_finite()) && self.sums.iter().any(|sum| *sum > 0.0)
    }

    pub fn diagonal(&self) -> Vec<f32> {
        if self.is_full {
            self.columns().map(|column| column[0]).collect()
        } else {
            self.sums.clone()
        }
    }

    /// `None` if only the diagonal was kept.
    pub fn matrix(&self) -> Option<Mat<f32>> {
        let columns: Vec<&[f32]> = self.is_full.then(|| self.columns().collect())?;
        Some(Mat::from_fn(self.width, self.width, |row, column| {
            columns[row.min(column)][row.abs_diff(column)]
        }))
    }

    /// Each column from the diagonal down.
    fn columns(&self) -> impl Iterator<Item = &[f32]> {
        let mut rest = &self.sums[..];
        let shapes = panels(self.width)
            .flat_map(|(_, height, columns)| (0..columns).map(move |above| (height, above)));
        shapes.filter_map(move |(height, above)| Some(&rest.split_off(..height)?[above..]))
    }

    pub fn into_bytes(self) -> Vec<u8> {
        [&self.rows.to_le_bytes(), bytemuck::cast_slice(&self.sums)].concat()
    }

    pub fn from_bytes(width: usize, is_full: bool, bytes: &[u8]) -> Option<Self> {
        let (rows, sums) = bytes
            .split_first_chunk()
            .filter(|(_, sums)| sums.len() == 4 * Self::count(width, is_full))?;
        Some(Self {
            width,
            rows: u64::from_le_bytes(*rows),
            sums: bytemuck::pod_collect_to_vec(sums),
            is_full,
        })
    }
}

/// Each panel's first column, height and number of columns.
fn panels(width: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    (0..width)
        .step_by(PANEL)
        .map(move |first| (first, width - first, PANEL.min(width - first)))
}
