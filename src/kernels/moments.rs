//! Sums of products of a layer's input channels: XᵀX, or only its diagonal.

use faer::{Mat, MatMut, MatRef};
use rayon::prelude::*;

use super::linear::{PANEL_COLUMNS, add_column_products};

pub struct Moments {
    pub width: usize,
    pub rows: u64,
    /// The diagonal, or the panels of the lower triangle one after the other, column by column.
    sums: Vec<f32>,
    is_full: bool,
}

/// Neighbouring columns of XᵀX, from the first one's diagonal element down.
struct Panel {
    first: usize,
    height: usize,
    columns: usize,
}

impl Panel {
    fn all(width: usize) -> impl Iterator<Item = Self> {
        (0..width).step_by(PANEL_COLUMNS).map(move |first| Self {
            first,
            height: width - first,
            columns: PANEL_COLUMNS.min(width - first),
        })
    }

    fn area(&self) -> usize {
        self.height * self.columns
    }

    fn add(&self, sums: &mut [f32], input: MatRef<f32>) {
        let sums = MatMut::from_column_major_slice_mut(sums, self.height, self.columns);
        let left = input.subcols(self.first, self.height);
        let right = input.subcols(self.first, self.columns);
        add_column_products(sums, left, right);
    }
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

    /// How many sums are kept.
    pub fn count(width: usize, is_full: bool) -> usize {
        if is_full {
            Panel::all(width).map(|panel| panel.area()).sum()
        } else {
            width
        }
    }

    /// `values` are the rows of one sample.
    pub fn add(&mut self, values: &[f32]) {
        let rows = values.len() / self.width;
        if rows == 0 {
            return;
        }
        self.rows += rows as u64;
        let values = &values[..rows * self.width];
        if self.is_full {
            self.add_products(MatRef::from_row_major_slice(values, rows, self.width));
        } else {
            self.add_squares(values);
        }
    }

    fn add_squares(&mut self, values: &[f32]) {
        for row in values.chunks_exact(self.width) {
            for (sum, value) in self.sums.iter_mut().zip(row) {
                *sum += value * value;
            }
        }
    }

    fn add_products(&mut self, input: MatRef<f32>) {
        let mut panels = Vec::new();
        let mut rest = &mut self.sums[..];
        for panel in Panel::all(self.width) {
            let (sums, later) = rest.split_at_mut(panel.area());
            panels.push((panel, sums));
            rest = later;
        }
        panels
            .into_par_iter()
            .for_each(|(panel, sums)| panel.add(sums, input));
    }

    pub fn is_usable(&self) -> bool {
        self.sums.iter().all(|sum| sum.is_finite()) && self.sums.iter().any(|sum| *sum > 0.0)
    }

    pub fn diagonal(&self) -> Vec<f32> {
        if self.is_full {
            self.columns().iter().map(|column| column[0]).collect()
        } else {
            self.sums.clone()
        }
    }

    /// `None` if only the diagonal was kept.
    pub fn matrix(&self) -> Option<Mat<f32>> {
        if !self.is_full {
            return None;
        }
        let columns = self.columns();
        Some(Mat::from_fn(self.width, self.width, |row, column| {
            columns[row.min(column)][row.abs_diff(column)]
        }))
    }

    /// Each column from the diagonal down.
    fn columns(&self) -> Vec<&[f32]> {
        let mut columns = Vec::with_capacity(self.width);
        let mut rest = &self.sums[..];
        for panel in Panel::all(self.width) {
            for above_diagonal in 0..panel.columns {
                let (column, later) = rest.split_at(panel.height);
                columns.push(&column[above_diagonal..]);
                rest = later;
            }
        }
        columns
    }

    pub fn into_bytes(self) -> Vec<u8> {
        [&self.rows.to_le_bytes(), bytemuck::cast_slice(&self.sums)].concat()
    }

    pub fn from_bytes(width: usize, is_full: bool, bytes: &[u8]) -> Option<Self> {
        let (rows, sums) = bytes.split_first_chunk()?;
        if sums.len() != size_of::<f32>() * Self::count(width, is_full) {
            return None;
        }
        Some(Self {
            width,
            rows: u64::from_le_bytes(*rows),
            sums: bytemuck::pod_collect_to_vec(sums),
            is_full,
        })
    }
}
