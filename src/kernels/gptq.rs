//! Block-wise quantization that keeps a layer's outputs close, given the moments of its inputs.
//!
//! With H for the moments, a column's error e costs eᵀHe. With only H's diagonal, the scales are all
//! there is to choose. With all of it, GPTQ (Frantar et al., 2022) lets later channels make up for
//! the rounding of earlier ones.

use std::ops::Range;

use faer::Mat;

use super::block_format::{Format, Packed};
use super::grid::Grid;
use super::linear::{cholesky, median_of_positive, multiply, padded_to_lanes};
use super::moments::Moments;
use super::nbits::Strip;
use super::simd::Simd;

/// How many channels take the feedback of those before them in one matrix product.
const BATCH: usize = 32;
/// The share by which each channel's own moment is raised. On language models, this much beats
/// GPTQ's usual 1%.
const DAMPING: f32 = 0.1;
/// The least importance of a channel, as a share of the typical one.
const FLOOR: f32 = 0.01;
/// How often all scales and codes are revisited after the first rounding.
const SWEEPS: usize = 2;

pub struct CalibratedQuantizer {
    /// What an error costs in each input channel.
    importance: Vec<f32>,
    feedback: Option<Feedback>,
}

/// How one channel's error can be made up for in the others.
struct Feedback {
    moments: Mat<f32>,
    /// The channels by rising importance. They are rounded from the last to the first.
    order: Vec<usize>,
    /// In that order, H = L D Lᵀ with ones on L's diagonal. The cost is then
    /// Σₖ Dₖ (eₖ + Σⱼ Lⱼₖ eⱼ)² over j > k.
    lower: Mat<f32>,
}

/// A strip on its way to codes. All matrices are row-major, with one row for each input channel.
struct Rounding {
    weights: Vec<f32>,
    grid: Grid,
    /// Codes less their zero point.
    steps: Vec<f32>,
}

impl CalibratedQuantizer {
    /// `None` if the samples gave the layer nothing, only zeros, or values that are not finite.
    pub fn new(moments: &Moments) -> Option<Self> {
        if !moments.is_usable() {
            return None;
        }
        let diagonal = moments.diagonal();
        // A mean would follow the few channels that transformers make a thousand times louder than
        // the rest.
        let typical = median_of_positive(&diagonal)?;

        // The fewer the rows, the more of what they show is chance. A channel that was dead in them
        // may yet be used.
        let rows = moments.rows as f32;
        let damping = DAMPING + 1.5 * moments.width as f32 / rows;
        let floor = FLOOR + 1.0 / rows;

        let mut importance: Vec<f32> = diagonal.iter().map(|sum| sum / typical + floor).collect();
        let feedback = match moments.matrix() {
            Some(matrix) => Feedback::new(matrix, typical, damping, &mut importance),
            None => None,
        };
        Some(Self {
            importance,
            feedback,
        })
    }

    /// `values` are whole columns of the weight, row by row. `None` if one is infinite or NaN.
    pub fn quantize(&self, simd: Simd, format: Format, values: &[f32]) -> Option<Packed> {
        if !values.iter().all(|value| value.is_finite()) {
            return None;
        }
        let columns = values.len() / self.importance.len();
        let weights = padded_to_lanes(values, columns);
        let mut strip = Rounding {
            grid: Grid::search(simd, format, &weights, &self.importance),
            steps: vec![0.0; weights.len()],
            weights,
        };
        simd.run(
            #[inline(always)]
            || match &self.feedback {
                Some(feedback) => {
                    let mut errors = feedback.round(&mut strip);
                    for _ in 0..SWEEPS {
                        feedback.sweep(&mut strip, &mut errors);
                    }
                }
                None => strip.round_to_nearest(),
            },
        );
        Strip::of_steps(&strip.grid, &strip.steps, columns).finish()
    }
}

impl Rounding {
    #[inline(always)]
    fn round_to_nearest(&mut self) {
        let width = self.grid.width;
        for (row, steps) in self.steps.chunks_exact_mut(width).enumerate() {
            self.grid
                .round(row, &self.weights[row * width..][..width], steps);
        }
    }
}

impl Feedback {
    /// Replaces each channel's importance with what is left of it once later channels have made up
    /// for its error. `None` if the moments cannot be factored.
    fn new(
        mut moments: Mat<f32>,
        typical: f32,
        damping: f32,
        importance: &mut [f32],
    ) -> Option<Self> {
        // Bring the moments to the units of `importance`, and damp their diagonal.
        let size = importance.len();
        for (index, mut column) in moments.col_iter_mut().enumerate() {
            for sum in column.as_mut().iter_mut() {
                *sum /= typical;
            }
            column[index] = importance[index] * (1.0 + damping);
        }

        let mut order: Vec<usize> = (0..size).collect();
        order.sort_by(|a, b| importance[*a].total_cmp(&importance[*b]));
        let mut lower = cholesky(Mat::from_fn(size, size, |row, column| {
            moments[(order[row], order[column])]
        }))?;

        // Cholesky's factor is L √D. Take the two apart.
        for (index, column) in lower.col_iter_mut().enumerate() {
            let root = column[index];
            for value in column.iter_mut() {
                *value /= root;
            }
            importance[order[index]] = root * root;
        }
        Some(Self {
            moments,
            order,
            lower,
        })
    }

    /// GPTQ's pass. Returns the errors: the weights less what their codes stand for.
    #[inline(always)]
    fn round(&self, strip: &mut Rounding) -> Vec<f32> {
        let size = self.order.len();
        let width = strip.grid.width;
        // One row for each position in `order`.
        let mut ordered_errors = vec![0.0; size * width];
        let mut targets = vec![0.0; BATCH * width];
        for start in (0..size).step_by(BATCH).rev() {
            let end = size.min(start + BATCH);
            // One product brings in the errors of all the batches that are done.
            let feedback = self.lower.get(end.., start..end).transpose();
            let errors_so_far = &ordered_errors[end * width..];
            multiply(&mut targets, feedback, errors_so_far, width);

            for position in (start..end).rev() {
                // A channel aims at its own weights, plus its share of the errors before it.
                let row = self.order[position];
                let weights = &strip.weights[row * width..][..width];
                let target = &mut targets[(position - start) * width..][..width];
                add_scaled(target, 1.0, weights);
                for earlier in position + 1..end {
                    let share = self.lower[(earlier, position)];
                    add_scaled(target, share, &ordered_errors[earlier * width..]);
                }

                let steps = &mut strip.steps[row * width..][..width];
                strip.grid.round(row, target, steps);
                let error = &mut ordered_errors[position * width..];
                set_error(error, weights, steps, strip.grid.scales_of(row));
            }
        }

        let mut errors = vec![0.0; ordered_errors.len()];
        for (row, error) in self.order.iter().zip(ordered_errors.chunks_exact(width)) {
            errors[row * width..][..width].copy_from_slice(error);
        }
        errors
    }

    /// Gives each block the best scale, and then each weight the best code, with all else held as it
    /// is. Keeps `errors` up to date.
    #[inline(always)]
    fn sweep(&self, strip: &mut Rounding, errors: &mut [f32]) {
        let size = self.order.len();
        let width = strip.grid.width;
        let block_size = strip.grid.format.block_size;
        // The block's rows of He: how fast the cost falls as each weight's stored value rises.
        let mut slopes = vec![0.0; block_size * width];
        // How fast each slope falls as the block's scale rises.
        let mut curves = vec![0.0; block_size * width];
        for start in (0..size).step_by(block_size) {
            let rows = start..size.min(start + block_size);
            let with_all_channels = self.moments.get(.., rows.clone()).transpose();
            multiply(&mut slopes, with_all_channels, errors, width);
            let within_block = self.moments.get(rows.clone(), rows.clone());
            let steps = &strip.steps[start * width..rows.end * width];
            multiply(&mut curves, within_block, steps, width);

            refit_scales(strip, rows.clone(), &mut slopes, &curves);
            self.refit_codes(strip, rows, &mut slopes, errors);
        }
    }

    /// Moves the block's rows, one after the other, to the codes that cost least.
    #[inline(always)]
    fn refit_codes(
        &self,
        strip: &mut Rounding,
        rows: Range<usize>,
        slopes: &mut [f32],
        errors: &mut [f32],
    ) {
        let width = strip.grid.width;
        let mut stored = vec![0.0; width];
        let mut target = vec![0.0; width];
        let mut decrease = vec![0.0; width];
        for row in rows.clone() {
            let steps = &mut strip.steps[row * width..][..width];
            let scales = strip.grid.scales_of(row);
            for ((value, steps), scale) in stored.iter_mut().zip(&*steps).zip(scales) {
                *value = steps * scale;
            }

            // The cost is a parabola in each value, so one Newton step lands on its minimum.
            target.copy_from_slice(&stored);
            let own_slopes = &slopes[(row - rows.start) * width..];
            add_scaled(&mut target, 1.0 / self.moments[(row, row)], own_slopes);
            strip.grid.round(row, &target, steps);

            // The rows that are still to come must see by how much the stored values fell.
            set_error(&mut decrease, &stored, steps, scales);
            for later in row + 1..rows.end {
                let later_slopes = &mut slopes[(later - rows.start) * width..];
                add_scaled(later_slopes, self.moments[(later, row)], &decrease);
            }
            let weights = &strip.weights[row * width..];
            set_error(&mut errors[row * width..], weights, steps, scales);
        }
    }
}

/// Moves each scale of a block to where the cost is least, and updates `slopes` to match.
#[inline(always)]
fn refit_scales(strip: &mut Rounding, rows: Range<usize>, slopes: &mut [f32], curves: &[f32]) {
    let width = strip.grid.width;
    let format = strip.grid.format;

    // The cost is a parabola in each scale, with this slope and curvature.
    let mut scale_slopes = vec![0.0; width];
    let mut curvatures = vec![0.0; width];
    let steps = &strip.steps[rows.start * width..rows.end * width];
    for (index, steps) in steps.chunks(width).enumerate() {
        add_products(&mut scale_slopes, steps, &slopes[index * width..]);
        add_products(&mut curvatures, steps, &curves[index * width..]);
    }

    let mut changes = vec![0.0; width];
    for (column, scale) in strip.grid.scales_of_mut(rows.start).iter_mut().enumerate() {
        let better = format.storable(*scale + scale_slopes[column] / curvatures[column]);
        // A block whose steps are all zero has no curvature.
        if better.is_finite() {
            changes[column] = better - *scale;
            *scale = better;
        }
    }

    for (slopes, curves) in slopes.chunks_mut(width).zip(curves.chunks(width)) {
        for ((slope, curve), change) in slopes.iter_mut().zip(curves).zip(&changes) {
            *slope -= curve * change;
        }
    }
}

// Each of these stops at the end of its shortest slice.

#[inline(always)]
fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

#[inline(always)]
fn add_products(sums: &mut [f32], left: &[f32], right: &[f32]) {
    for ((sum, left), right) in sums.iter_mut().zip(left).zip(right) {
        *sum += left * right;
    }
}

/// Sets `errors` to `values - steps × scales`.
#[inline(always)]
fn set_error(errors: &mut [f32], values: &[f32], steps: &[f32], scales: &[f32]) {
    let stored = steps.iter().zip(scales);
    for ((error, value), (steps, scale)) in errors.iter_mut().zip(values).zip(stored) {
        *error = value - steps * scale;
    }
}
