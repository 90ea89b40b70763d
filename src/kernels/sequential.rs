//! Block-wise quantization that gives the fp32 model's outputs from the inputs that a quantized model really has.
//!
//! The weights that would do that best are found by least squares, as in GPTAQ (Li et al., 2025) and Qronos (Zhang
//! et al., 2025). They are then rounded block by block, and each block makes up for the errors of those before it.

use std::ops::Range;

use faer::{Mat, MatRef};

use super::block_format::{Format, Packed};
use super::block_search::{BlockCosts, RoundedBlock};
use super::drift::DriftMoments;
use super::grid::{Grid, LANES, Lanes};
use super::linear::{
    cholesky, median_of_positive, multiply, padded_to_lanes, solve, solve_transposed,
};
use super::nbits::Strip;
use super::simd::Simd;

/// For a channel that was always zero, as a share of the typical moment.
const LEAST_FLOOR: f32 = 0.01;
/// How often each block is rounded again once all have their codes.
const SWEEPS: usize = 1;
/// The least damping of a channel, as a share of its moment. Less would be lost in the rounding of floats.
const LEAST_DAMPING: f32 = 0.002;

/// How far a layer may rely on its samples.
#[derive(Clone, Copy, PartialEq)]
pub enum LayerKind {
    Plain,
    /// A language model meets kinds of text that no sample was like. A channel that is quiet in the samples may be
    /// loud there, and must not be left to carry the errors of the rest.
    ReadsText,
    /// A lookup reads its weight too, for which the values must stay near what they are.
    SharesTable,
}

/// By how much each channel's moment is raised.
struct Damping {
    of_own_variance: f32,
    of_typical_variance: f32,
}

impl LayerKind {
    fn rounding_damping(self) -> Damping {
        match self {
            Self::Plain => Damping {
                of_own_variance: 0.05,
                of_typical_variance: 0.02,
            },
            Self::ReadsText => Damping {
                of_own_variance: 0.03,
                of_typical_variance: 0.7,
            },
            Self::SharesTable => Damping {
                of_own_variance: 0.4,
                of_typical_variance: 0.0,
            },
        }
    }

    /// For the least squares that find the best weights. `None` if the weights must stay.
    fn correction_damping(self) -> Option<Damping> {
        match self {
            Self::Plain => Some(self.rounding_damping()),
            // Much of the drift is that of single tokens, and does not carry over to other text.
            Self::ReadsText => Some(Damping {
                of_own_variance: 0.05,
                of_typical_variance: 2.0,
            }),
            Self::SharesTable => None,
        }
    }
}

/// All matrices have the channels in `order`.
pub struct SequentialQuantizer {
    format: Format,
    /// Blocks by rising importance, and so the channels within each. They are rounded from the last to the first.
    order: Vec<usize>,
    blocks: Vec<BlockPlan>,
    correction: Option<Correction>,
}

/// The best weights are W + `of_inputs` × W + `of_stream`.
struct Correction {
    of_inputs: Mat<f32>,
    of_stream: Mat<f32>,
}

struct BlockPlan {
    /// In the order.
    positions: Range<usize>,
    /// For the first rounding, at which the blocks before it are still free to make up for its errors.
    first: BlockAim,
    /// For a later one, with all other blocks held as they are.
    again: BlockAim,
}

struct BlockAim {
    costs: BlockCosts,
    /// The block aims at its weights plus this times the errors of the last channels, as many as it has columns.
    feedback: Mat<f32>,
}

impl SequentialQuantizer {
    /// `None` if the samples gave the layer nothing, only zeros, or values that are not finite.
    pub fn new(drift: &DriftMoments, format: Format, kind: LayerKind) -> Option<Self> {
        if !drift.moments.is_usable() {
            return None;
        }
        let diagonal = drift.moments.diagonal();
        let typical = median_of_positive(&diagonal)?;
        let damped = damped_diagonal(drift, &diagonal, typical, kind.rounding_damping());
        let channels = ordered_blocks(&damped, format.block_size);
        let order = channels.concat();
        let size = order.len();

        let unordered = drift.moments.matrix()?;
        let with_diagonal = |diagonal: &[f32]| {
            Mat::from_fn(size, size, |row, column| {
                if row == column {
                    return diagonal[order[row]];
                }
                unordered[(order[row], order[column])] / typical
            })
        };
        let mut correction = None;
        if let Some(damping) = kind.correction_damping() {
            let damped = damped_diagonal(drift, &diagonal, typical, damping);
            let factor = cholesky(with_diagonal(&damped))?;
            correction = Correction::new(drift, &order, typical, factor.as_ref());
        }
        let moments = with_diagonal(&damped);
        drop(unordered);
        let factor = cholesky(moments.clone())?;

        let mut blocks = Vec::new();
        let mut start = 0;
        for block in &channels {
            let positions = start..start + block.len();
            start = positions.end;
            blocks.push(BlockPlan::new(
                positions,
                moments.as_ref(),
                factor.as_ref(),
            )?);
        }
        Some(Self {
            format,
            order,
            blocks,
            correction,
        })
    }

    /// `values` are these `columns` of the weight, row by row. `None` if one is infinite or NaN.
    pub fn quantize(&self, simd: Simd, columns: Range<usize>, values: &[f32]) -> Option<Packed> {
        if !values.iter().all(|value| value.is_finite()) {
            return None;
        }
        let rows = self
            .order
            .iter()
            .map(|row| &values[row * columns.len()..][..columns.len()]);
        let mut weights = padded_to_lanes(&Vec::from_iter(rows).concat(), columns.len());
        if let Some(correction) = &self.correction {
            correction.apply(&mut weights, columns.clone());
        }

        let width = weights.len() / self.order.len();
        let mut errors = vec![0.0; weights.len()];
        let mut rounded: Vec<Vec<RoundedBlock>> = Vec::new();
        for block in &self.blocks {
            let zeros =
                (0..width / LANES).map(|_| RoundedBlock::zeros(self.format, block.positions.len()));
            rounded.push(zeros.collect());
        }
        for pass in 0..=SWEEPS {
            for (block, rounded) in self.blocks.iter().zip(&mut rounded).rev() {
                let aim = if pass == 0 {
                    &block.first
                } else {
                    &block.again
                };
                let own = block.positions.start * width..block.positions.end * width;
                let targets = aim.targets(&weights[own.clone()], &errors, width);
                simd.run(
                    #[inline(always)]
                    || self.round(&aim.costs, &targets, rounded),
                );
                set_errors(&mut errors[own.clone()], &weights[own], rounded);
            }
        }
        self.pack(&rounded, columns.len())
    }

    /// `rounded` has an entry for each vector of columns.
    #[inline(always)]
    fn round(&self, costs: &BlockCosts, targets: &[f32], rounded: &mut [RoundedBlock]) {
        let (vectors, _) = targets.as_chunks::<LANES>();
        let vectors_per_row = rounded.len();
        for (first, block) in rounded.iter_mut().enumerate() {
            let rows: Vec<Lanes> = vectors[first..]
                .iter()
                .step_by(vectors_per_row)
                .copied()
                .collect();
            costs.improve(self.format, &rows, block);
        }
    }

    /// Puts the channels back in their own order.
    fn pack(&self, rounded: &[Vec<RoundedBlock>], columns: usize) -> Option<Packed> {
        let width = columns.next_multiple_of(LANES);
        let mut steps = vec![0.0; self.order.len() * width];
        let mut grid = Grid {
            format: self.format,
            width,
            scales: vec![0.0; self.blocks.len() * width],
            zeros: vec![0.0; self.blocks.len() * width],
        };
        for (block, vectors) in self.blocks.iter().zip(rounded) {
            let channels = &self.order[block.positions.clone()];
            for (first, vector) in (0..width).step_by(LANES).zip(vectors) {
                let start = channels[0] / self.format.block_size * width + first;
                grid.scales[start..][..LANES].copy_from_slice(&vector.scales.scale);
                grid.zeros[start..][..LANES].copy_from_slice(&vector.scales.zero);
                for (channel, row) in channels.iter().zip(&vector.steps) {
                    steps[channel * width + first..][..LANES].copy_from_slice(row);
                }
            }
        }
        Strip::of_steps(&grid, &steps, columns).finish()
    }
}

/// In units of the `typical` moment. Damping keeps a weight near its value, against what the samples show only by
/// chance. A channel's mean is no chance, so only its variance counts.
fn damped_diagonal(
    drift: &DriftMoments,
    diagonal: &[f32],
    typical: f32,
    damping: Damping,
) -> Vec<f32> {
    let mut variances = diagonal.to_vec();
    for (channel, variance) in variances.iter_mut().enumerate() {
        *variance -= drift.moment_of_mean(channel);
    }
    let Damping {
        of_own_variance,
        of_typical_variance,
    } = damping;
    // The fewer the rows, the more of what they show is chance.
    let rows = drift.moments.rows as f32;
    let damping = of_own_variance + 1.5 * (diagonal.len() as f32 / rows).powi(2);
    let floor = of_typical_variance * median_of_positive(&variances).unwrap_or(0.0) / typical
        + LEAST_FLOOR
        + 1.0 / rows;

    let mut damped = Vec::new();
    for (moment, variance) in diagonal.iter().zip(variances) {
        let raise = (damping * variance).max(LEAST_DAMPING * moment);
        damped.push((moment + raise) / typical + floor);
    }
    damped
}

/// The channels of each block.
fn ordered_blocks(importance: &[f32], block_size: usize) -> Vec<Vec<usize>> {
    let channels = Vec::from_iter(0..importance.len());
    let mut blocks = Vec::from_iter(channels.chunks(block_size).map(<[usize]>::to_vec));
    for block in &mut blocks {
        block.sort_by(|a, b| importance[*a].total_cmp(&importance[*b]));
    }
    let mean = |block: &[usize]| {
        block
            .iter()
            .map(|channel| importance[*channel])
            .sum::<f32>()
            / block.len() as f32
    };
    blocks.sort_by(|a, b| mean(a).total_cmp(&mean(b)));
    blocks
}

impl Correction {
    /// `None` if the fp32 model gave values that are not finite.
    fn new(
        drift: &DriftMoments,
        order: &[usize],
        typical: f32,
        factor: MatRef<f32>,
    ) -> Option<Self> {
        let size = order.len();
        let mut of_inputs = Mat::from_fn(size, size, |row, column| {
            drift.input_drift[(order[row], order[column])] / typical
        });
        let mut of_stream = Mat::from_fn(size, drift.stream_drift.ncols(), |row, column| {
            drift.stream_drift[(order[row], column)] / typical
        });
        rayon::join(
            || solve(factor, &mut of_inputs),
            || solve(factor, &mut of_stream),
        );
        let is_finite = of_inputs.is_all_finite() && of_stream.is_all_finite();
        is_finite.then_some(Self {
            of_inputs,
            of_stream,
        })
    }

    fn apply(&self, weights: &mut [f32], columns: Range<usize>) {
        let width = weights.len() / self.of_inputs.nrows();
        let mut changes = vec![0.0; weights.len()];
        multiply(&mut changes, self.of_inputs.as_ref(), weights, width);
        if self.of_stream.ncols() > 0 {
            for (row, changes) in changes.chunks_exact_mut(width).enumerate() {
                for (change, column) in changes.iter_mut().zip(columns.clone()) {
                    *change += self.of_stream[(row, column)];
                }
            }
        }
        for (weight, change) in weights.iter_mut().zip(changes) {
            *weight += change;
        }
    }
}

impl BlockPlan {
    /// `factor` is Cholesky's of `moments`.
    fn new(positions: Range<usize>, moments: MatRef<f32>, factor: MatRef<f32>) -> Option<Self> {
        let own_factor = factor.get(positions.clone(), positions.clone());
        let mut feedback = factor
            .get(positions.end.., positions.clone())
            .transpose()
            .to_owned();
        solve_transposed(own_factor, &mut feedback);
        let first = BlockAim {
            costs: BlockCosts::new(own_factor),
            feedback,
        };

        let lone_factor = cholesky(moments.get(positions.clone(), positions.clone()).to_owned())?;
        let mut feedback = moments.get(positions.clone(), ..).to_owned();
        feedback.get_mut(.., positions.clone()).fill(0.0);
        solve(lone_factor.as_ref(), &mut feedback);
        let again = BlockAim {
            costs: BlockCosts::new(lone_factor.as_ref()),
            feedback,
        };
        Some(Self {
            positions,
            first,
            again,
        })
    }
}

impl BlockAim {
    /// `weights` are the block's own, and `errors` those of all channels.
    fn targets(&self, weights: &[f32], errors: &[f32], width: usize) -> Vec<f32> {
        let mut targets = vec![0.0; weights.len()];
        let last_errors = &errors[errors.len() - self.feedback.ncols() * width..];
        multiply(&mut targets, self.feedback.as_ref(), last_errors, width);
        for (target, weight) in targets.iter_mut().zip(weights) {
            *target += weight;
        }
        targets
    }
}

/// Sets a block's `errors` to its weights less what their codes stand for.
fn set_errors(errors: &mut [f32], weights: &[f32], rounded: &[RoundedBlock]) {
    let vectors = errors
        .chunks_exact_mut(LANES)
        .zip(weights.chunks_exact(LANES));
    for (index, (errors, weights)) in vectors.enumerate() {
        let stored = rounded[index % rounded.len()].values(index / rounded.len());
        for ((error, weight), stored) in errors.iter_mut().zip(weights).zip(stored) {
            *error = weight - stored;
        }
    }
}
