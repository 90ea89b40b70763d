//! Rectangles of a row-major matrix.

use std::ops::Range;

#[derive(Clone, Debug, PartialEq)]
pub struct Region {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl Region {
    pub fn whole(rows: usize, columns: usize) -> Self {
        Self {
            rows: 0..rows,
            columns: 0..columns,
        }
    }

    pub fn area(&self) -> usize {
        self.rows.len() * self.columns.len()
    }

    /// A grid of regions of at most `height` by `width`, row by row.
    pub fn split(&self, height: usize, width: usize) -> Vec<Self> {
        let mut regions = Vec::new();
        for rows in cut(&self.rows, height) {
            for columns in cut(&self.columns, width) {
                regions.push(Self {
                    rows: rows.clone(),
                    columns,
                });
            }
        }
        regions
    }

    /// Regions of at most `area` elements that follow each other in memory.
    pub fn split_contiguous(&self, area: usize) -> Vec<Self> {
        self.split(area / self.columns.len().max(1), area)
    }
}

/// Consecutive parts of `range`, each of at most `length` but of at least one.
fn cut(range: &Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let length = length.max(1);
    let end = range.end;
    let starts = range.clone().step_by(length);
    starts.map(move |start| start..end.min(start.saturating_add(length)))
}

/// The values of a region, which is never empty.
pub struct Tile<'a> {
    pub region: Region,
    pub values: &'a [f32],
}

impl Tile<'_> {
    #[inline(always)]
    pub fn width(&self) -> usize {
        self.region.columns.len()
    }

    /// Each row, with its index in the whole matrix.
    #[inline(always)]
    pub fn rows(&self) -> impl Iterator<Item = (usize, &[f32])> {
        self.region
            .rows
            .clone()
            .zip(self.values.chunks_exact(self.width()))
    }
}

/// Writes the transpose of `source`, which has `columns` columns, to `target`.
pub fn transpose(source: &[f32], columns: usize, target: &mut [f32]) {
    // Few enough source rows to stay in the first-level cache even when they all map to one set.
    const BAND: usize = 8;
    let rows = source.len() / columns;

    // Each column of a band becomes `BAND` neighbouring values in one row of the target.
    let mut bands = source.chunks_exact(BAND * columns);
    for (index, band) in bands.by_ref().enumerate() {
        let lines: [&[f32]; BAND] = std::array::from_fn(|row| &band[row * columns..][..columns]);
        for (column, line) in target.chunks_exact_mut(rows).enumerate().take(columns) {
            line[index * BAND..][..BAND].copy_from_slice(&lines.map(|values| values[column]));
        }
    }

    // The rows that fill no band move value by value.
    let first_left_over = rows - rows % BAND;
    for (row, values) in (first_left_over..).zip(bands.remainder().chunks_exact(columns)) {
        for (column, value) in values.iter().enumerate() {
            target[column * rows + row] = *value;
        }
    }
}
