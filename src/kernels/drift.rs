//! What a layer reads in a model whose earlier layers are quantized, beside what it reads in the fp32 model.

use faer::{Mat, MatRef};
use rayon::prelude::*;

use super::grid::LANES;
use super::linear::{PANEL_COLUMNS, add_column_products, median_of_positive};
use super::moments::Moments;

/// Rows wait until there are this many, since a product of few is slow.
const BATCH_ROWS: usize = 512;

/// Rounding can change which rows a TopK or a router picks. A row that is further from its counterpart than this
/// share of its distance from the mean, both squared, is taken to be another row.
const MOST_DRIFT: f32 = 0.5;
const LEAST_ROWS_FOR_MEAN: usize = 8;
/// A row of the stream that is nearly zero must not decide everything either.
const MOST_ROW_FACTOR: f32 = 2.0;

/// One sample's values in both models, row by row.
#[derive(Clone, Copy)]
pub struct Paired<'a> {
    pub fp32: &'a [f32],
    pub quantized: &'a [f32],
}

/// The residual stream that a layer's result is added to.
#[derive(Clone, Copy)]
pub struct StreamRows<'a> {
    pub before: Paired<'a>,
    /// In the fp32 model.
    pub after: &'a [f32],
}

/// With X for the fp32 rows, S for the stream, and X̃ and S̃ for the quantized model's.
pub struct DriftMoments {
    /// X̃ᵀX̃.
    pub moments: Moments,
    /// The sum of each channel of X̃, with the weight of each row.
    sums: Vec<f32>,
    total_weight: f32,
    /// X̃ᵀ(X − X̃).
    pub input_drift: Mat<f32>,
    /// X̃ᵀ(S − S̃). It has no columns unless the layer adds to a stream.
    pub stream_drift: Mat<f32>,
    waiting: WaitingRows,
}

#[derive(Default)]
struct WaitingRows {
    inputs: Vec<f32>,
    input_drifts: Vec<f32>,
    stream_drifts: Vec<f32>,
}

impl DriftMoments {
    pub fn new(input_channels: usize, stream_channels: usize) -> Self {
        Self {
            moments: Moments::new(input_channels, true),
            sums: vec![0.0; input_channels],
            total_weight: 0.0,
            input_drift: Mat::zeros(input_channels, input_channels),
            stream_drift: Mat::zeros(input_channels, stream_channels),
            waiting: WaitingRows::default(),
        }
    }

    pub fn add(&mut self, inputs: Paired, stream: Option<StreamRows>) {
        let width = self.moments.width;
        let stream_width = self.stream_drift.ncols();
        let rows = inputs.quantized.len() / width;
        // A stream that is broadcast has no row for each of the layer's.
        let stream = stream.filter(|stream| {
            let parts = [stream.before.fp32, stream.before.quantized, stream.after];
            stream_width > 0 && parts.iter().all(|part| part.len() == rows * stream_width)
        });
        let factors = match stream {
            Some(stream) => row_factors(stream.after, stream_width),
            None => vec![1.0; rows],
        };

        for (row, factor) in inputs.quantized.chunks_exact(width).zip(&factors) {
            let scaled = row.iter().map(|value| value * factor);
            self.waiting.inputs.extend(scaled);
            for (sum, value) in self.sums.iter_mut().zip(row) {
                *sum += value * factor * factor;
            }
            self.total_weight += factor * factor;
        }
        let waiting = &mut self.waiting;
        push_drifts(&mut waiting.input_drifts, Some(inputs), width, &factors);
        let before = stream.map(|stream| stream.before);
        push_drifts(&mut waiting.stream_drifts, before, stream_width, &factors);
        if waiting.inputs.len() >= BATCH_ROWS * width {
            self.flush();
        }
    }

    /// Must follow the last sample.
    pub fn flush(&mut self) {
        let waiting = &mut self.waiting;
        let width = self.moments.width;
        let rows = waiting.inputs.len() / width;
        let inputs = MatRef::from_row_major_slice(&waiting.inputs, rows, width);
        rayon::join(
            || self.moments.add(&waiting.inputs),
            || {
                add_products(&mut self.input_drift, inputs, &waiting.input_drifts);
                add_products(&mut self.stream_drift, inputs, &waiting.stream_drifts);
            },
        );
        waiting.inputs.clear();
        waiting.input_drifts.clear();
        waiting.stream_drifts.clear();
    }

    /// The part of a channel's own moment that its mean accounts for.
    pub fn moment_of_mean(&self, channel: usize) -> f32 {
        self.sums[channel] / self.total_weight * self.sums[channel]
    }
}

/// A norm reads the stream, so an error counts by its size beside its row. Otherwise the first token of a text, which
/// transformers make a thousand times louder than the rest, would decide everything.
fn row_factors(stream: &[f32], width: usize) -> Vec<f32> {
    let rows = stream.chunks_exact(width);
    let lengths = rows.map(|row| row.iter().map(|value| value * value).sum::<f32>().sqrt());
    let lengths = Vec::from_iter(lengths);
    let typical = median_of_positive(&lengths).unwrap_or(1.0);
    Vec::from_iter(
        lengths
            .iter()
            .map(|length| (typical / length).min(MOST_ROW_FACTOR)),
    )
}

/// A row that has no counterpart counts as having no drift.
fn push_drifts(drifts: &mut Vec<f32>, values: Option<Paired>, width: usize, factors: &[f32]) {
    let start = drifts.len();
    drifts.resize(start + factors.len() * width, 0.0);
    let Some(values) = values.filter(|values| values.fp32.len() == values.quantized.len()) else {
        return;
    };
    let centre = centre_of(values.fp32, width);
    for (row, drifts) in drifts[start..].chunks_exact_mut(width).enumerate() {
        let fp32 = &values.fp32[row * width..][..width];
        let quantized = &values.quantized[row * width..][..width];
        if squared_distance(fp32, quantized) <= MOST_DRIFT * squared_distance(fp32, &centre) {
            for ((drift, fp32), quantized) in drifts.iter_mut().zip(fp32).zip(quantized) {
                *drift = (fp32 - quantized) * factors[row];
            }
        }
    }
}

/// The mean row, or zeros if there are too few to tell.
fn centre_of(values: &[f32], width: usize) -> Vec<f32> {
    let mut centre = vec![0.0; width];
    let rows = values.len() / width;
    if rows >= LEAST_ROWS_FOR_MEAN {
        for row in values.chunks_exact(width) {
            for (mean, value) in centre.iter_mut().zip(row) {
                *mean += value / rows as f32;
            }
        }
    }
    centre
}

/// It keeps a sum for each lane, so that it can use vectors.
fn squared_distance(one: &[f32], other: &[f32]) -> f32 {
    let mut sums = [0.0; LANES];
    for (one, other) in one.chunks(LANES).zip(other.chunks(LANES)) {
        for ((sum, one), other) in sums.iter_mut().zip(one).zip(other) {
            *sum += (one - other) * (one - other);
        }
    }
    sums.iter().sum()
}

/// Adds `inputs`ᵀ × `drifts`.
fn add_products(sums: &mut Mat<f32>, inputs: MatRef<f32>, drifts: &[f32]) {
    let drifts = MatRef::from_row_major_slice(drifts, inputs.nrows(), sums.ncols());
    let mut panels = Vec::new();
    let mut rest = sums.as_mut();
    for first in (0..drifts.ncols()).step_by(PANEL_COLUMNS) {
        let columns = PANEL_COLUMNS.min(rest.ncols());
        let (panel, later) = rest.split_at_col_mut(columns);
        panels.push((panel, drifts.subcols(first, columns)));
        rest = later;
    }
    panels
        .into_par_iter()
        .for_each(|(panel, drifts)| add_column_products(panel, inputs, drifts));
}
