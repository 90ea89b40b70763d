//! Rounds one block with each candidate scale, each weight making up for those before it, and keeps the best.
//!
//! A scale that is chosen before any rounding suits weights that the feedback then moves. Here each is judged by
//! what it really costs.

use std::array::from_fn;

use faer::MatRef;

use super::block_format::Format;
use super::grid::{BlockScales, CANDIDATES, LANES, Lanes, candidate, extremes, nearest_steps};

/// A candidate's cost grows with the square of the block size, so larger blocks than this try fewer.
const FULLY_SEARCHED_ROWS: usize = 32;
const MOST_SKIPPED: usize = 4;

/// What errors cost within one block. With its moments as L D Lᵀ, that is Σₖ Dₖ (eₖ + Σⱼ Lⱼₖ eⱼ)² over j > k, and so
/// rows are rounded from the last to the first.
pub struct BlockCosts {
    /// For each row j, the Lⱼₖ of the rows before it.
    shares: Vec<Vec<f32>>,
    /// D.
    weights: Vec<f32>,
}

/// One block of `LANES` columns.
pub struct RoundedBlock {
    pub scales: BlockScales,
    /// Codes less their zero point.
    pub steps: Vec<Lanes>,
}

impl BlockCosts {
    /// `factor` is Cholesky's, which is L √D.
    pub fn new(factor: MatRef<f32>) -> Self {
        let size = factor.nrows();
        let share = |row, column| factor[(row, column)] / factor[(column, column)];
        Self {
            shares: Vec::from_iter(
                (0..size).map(|row| (0..row).map(|column| share(row, column)).collect()),
            ),
            weights: Vec::from_iter((0..size).map(|row| factor[(row, row)].powi(2))),
        }
    }

    /// The rounding that comes closest to `targets`. A lane keeps what `current` has unless something is better.
    #[inline(always)]
    pub fn improve(&self, format: Format, targets: &[Lanes], current: &mut RoundedBlock) {
        let (low, high) = extremes(targets);
        // Errors are counted in units of the block's range, so that their squares neither overflow nor vanish.
        let unit: Lanes = from_fn(|lane| 1.0 / (high[lane] - low[lane]));
        let whitened_targets = self.whitened(targets, &unit);
        let mut least_loss = self.loss_of(current, &whitened_targets, &unit);

        let mut aims = targets.to_vec();
        let mut steps = targets.to_vec();
        let stride = (targets.len() / FULLY_SEARCHED_ROWS).clamp(1, MOST_SKIPPED);
        for index in (0..CANDIDATES).filter(|index| (index / 2).is_multiple_of(stride)) {
            let scales = candidate(format, index, &low, &high);
            aims.copy_from_slice(targets);
            let loss = self.round(format, &scales, targets, &mut aims, &mut steps, &unit);
            // A block of zeros gives NaN, which never wins.
            let wins: [bool; LANES] = from_fn(|lane| loss[lane] < least_loss[lane]);
            let keep_winners = |kept: &mut Lanes, new: &Lanes| {
                *kept = from_fn(|lane| if wins[lane] { new[lane] } else { kept[lane] });
            };
            keep_winners(&mut least_loss, &loss);
            keep_winners(&mut current.scales.scale, &scales.scale);
            keep_winners(&mut current.scales.zero, &scales.zero);
            for (kept, new) in current.steps.iter_mut().zip(&steps) {
                keep_winners(kept, new);
            }
        }
        self.refit_scales(format, &whitened_targets, &unit, current);
    }

    /// Sets `steps`, and returns their loss. `aims` start as the targets, and take the feedback.
    #[inline(always)]
    fn round(
        &self,
        format: Format,
        scales: &BlockScales,
        targets: &[Lanes],
        aims: &mut [Lanes],
        steps: &mut [Lanes],
        unit: &Lanes,
    ) -> Lanes {
        let top = format.highest_code();
        let BlockScales { scale, zero } = scales;
        let reciprocal: Lanes = from_fn(|lane| 1.0 / scale[lane]);
        let mut loss = [0.0; LANES];
        for row in (0..targets.len()).rev() {
            let (aim, target) = (aims[row], targets[row]);
            let rounded: Lanes =
                from_fn(|lane| nearest_steps(aim[lane] * reciprocal[lane], zero[lane], top));
            let stored: Lanes = from_fn(|lane| rounded[lane] * scale[lane]);
            let miss: Lanes = from_fn(|lane| (aim[lane] - stored[lane]) * unit[lane]);
            loss = from_fn(|lane| loss[lane] + self.weights[row] * miss[lane] * miss[lane]);
            steps[row] = rounded;

            let error: Lanes = from_fn(|lane| target[lane] - stored[lane]);
            for (aim, share) in aims.iter_mut().zip(&self.shares[row]) {
                *aim = from_fn(|lane| aim[lane] + share * error[lane]);
            }
        }
        loss
    }

    /// Lᵀ times the rows, times `factor`. The cost of an error is then a weighted sum of squares.
    #[inline(always)]
    fn whitened(&self, rows: &[Lanes], factor: &Lanes) -> Vec<Lanes> {
        let mut sums = Vec::with_capacity(rows.len());
        for (row, shares) in rows.iter().zip(&self.shares) {
            let row: Lanes = from_fn(|lane| row[lane] * factor[lane]);
            for (sum, share) in sums.iter_mut().zip(shares) {
                let sum: &mut Lanes = sum;
                *sum = from_fn(|lane| sum[lane] + share * row[lane]);
            }
            sums.push(row);
        }
        sums
    }

    #[inline(always)]
    fn loss_of(&self, block: &RoundedBlock, whitened_targets: &[Lanes], unit: &Lanes) -> Lanes {
        let step: Lanes = from_fn(|lane| block.scales.scale[lane] * unit[lane]);
        let stored = self.whitened(&block.steps, &step);
        let mut loss = [0.0; LANES];
        for ((target, stored), weight) in whitened_targets.iter().zip(&stored).zip(&self.weights) {
            loss = from_fn(|lane| loss[lane] + weight * (target[lane] - stored[lane]).powi(2));
        }
        loss
    }

    /// With the codes as they are, least squares gives the best scale.
    #[inline(always)]
    fn refit_scales(
        &self,
        format: Format,
        whitened_targets: &[Lanes],
        unit: &Lanes,
        block: &mut RoundedBlock,
    ) {
        let steps = self.whitened(&block.steps, &[1.0; LANES]);
        let mut products = [0.0; LANES];
        let mut squares = [0.0; LANES];
        for ((target, steps), weight) in whitened_targets.iter().zip(&steps).zip(&self.weights) {
            products = from_fn(|lane| products[lane] + weight * target[lane] * steps[lane]);
            squares = from_fn(|lane| squares[lane] + weight * steps[lane] * steps[lane]);
        }
        for (lane, scale) in block.scales.scale.iter_mut().enumerate() {
            let better = format.storable(products[lane] / squares[lane] / unit[lane]);
            *scale = if better.is_finite() {
                better
            } else {
                format.storable(*scale)
            };
        }
    }
}

impl RoundedBlock {
    pub fn zeros(format: Format, rows: usize) -> Self {
        Self {
            scales: BlockScales {
                scale: [0.0; LANES],
                zero: [format.middle_code(); LANES],
            },
            steps: vec![[0.0; LANES]; rows],
        }
    }

    /// What the codes of a row stand for.
    #[inline(always)]
    pub fn values(&self, row: usize) -> Lanes {
        from_fn(|lane| self.steps[row][lane] * self.scales.scale[lane])
    }
}
