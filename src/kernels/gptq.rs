//! Block-wise quantization that keeps a layer's outputs close, given the moments of its inputs.
//!
//! With H for the moments, a column's error e costs eᵀHe. With only H's diagonal, the scales are all there is to
//! choose. With all of it, GPTQ (Frantar et al., 2022) lets later channels make up for the rounding of earlier ones.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::Simd;
use super::grid::{Grid, LANES};
use super::moments::Moments;
use super::nbits::{Format, Packed, Strip};

/// How many channels take the feedback of those before them in one matrix product.
const BATCH: usize = 32;
/// The share by which each channel's own moment is raised. On language models, this much beats GPTQ's usual 1%.
const DAMPING: f32 = 0.1;
/// The least importance of a channel, as a share of the typical one.
const FLOOR: f32 = 0.01;
const SWEEPS: usize = 2;

pub struct CalibratedQuantizer {
    importance: Vec<f32>,
    feedback: Option<Feedback>,
}

struct Feedback {
    moments: Mat<f32>,
    /// The channels by rising importance. They are rounded from the last to the first.
    order: Vec<usize>,
    /// In that order, H = L D Lᵀ with ones on L's diagonal. The cost is then Σₖ Dₖ (eₖ + Σⱼ Lⱼₖ eⱼ)² over j > k.
    lower: Mat<f32>,
}

/// A strip on its way to codes. All matrices are row-major, with one row for each input channel.
struct Work {
    weights: Vec<f32>,
    grid: Grid,
    /// Codes less their zero point.
    steps: Vec<f32>,
}

impl CalibratedQuantizer {
    /// `None` if the samples gave the layer nothing, only zeros, or values that are not finite.
    pub fn new(moments: &Moments) -> Option<Self> {
        let diagonal = moments.is_usable().then(|| moments.diagonal())?;
        // A mean would follow the few channels that transformers make a thousand times louder than the rest.
        let mut live: Vec<f32> = diagonal.iter().copied().filter(|sum| *sum > 0.0).collect();
        live.sort_by(f32::total_cmp);
        let typical = *live.get(live.len() / 2)?;
        // The fewer the rows, the more of what they show is chance. A channel that was dead in them may yet be used.
        let (rows, width) = (moments.rows as f32, moments.width as f32);
        let (damping, floor) = (DAMPING + 1.5 * width / rows, FLOOR + 1.0 / rows);
        let mut importance: Vec<f32> = diagonal.iter().map(|sum| sum / typical + floor).collect();
        let feedback = moments
            .matrix()
            .and_then(|matrix| Feedback::new(matrix, typical, damping, &mut importance));
        Some(Self {
            importance,
            feedback,
        })
    }

    /// `values` are whole columns of the weight, row by row. `None` if one is infinite or NaN.
    pub fn quantize(&self, simd: Simd, format: Format, values: &[f32]) -> Option<Packed> {
        let (height, columns) = (self.importance.len(), values.len() / self.importance.len());
        values.iter().all(|value| value.is_finite()).then_some(())?;
        let width = columns.next_multiple_of(LANES);
        let mut weights = vec![0.0; height * width];
        weights
            .chunks_exact_mut(width)
            .zip(values.chunks_exact(columns))
            .for_each(|(to, from)| to[..columns].copy_from_slice(from));
        let grid = Grid::search(simd, format, &weights, &self.importance);
        let mut work = Work {
            steps: vec![0.0; weights.len()],
            weights,
            grid,
        };
        simd.run(
            #[inline(always)]
            || match &self.feedback {
                Some(feedback) => {
                    let mut errors = feedback.round(&mut work);
                    for _ in 0..SWEEPS {
                        feedback.polish(&mut work, &mut errors);
                    }
                }
                None => {
                    let rows = work
                        .weights
                        .chunks_exact(width)
                        .zip(work.steps.chunks_exact_mut(width));
                    rows.enumerate()
                        .for_each(|(row, (weights, steps))| work.grid.round(row, weights, steps));
                }
            },
        );
        Strip::of_steps(&work.grid, &work.steps, columns).finish()
    }
}

impl Feedback {
    /// Replaces each channel's importance with what is left of it once later channels have made up for its error.
    fn new(
        mut moments: Mat<f32>,
        typical: f32,
        damping: f32,
        importance: &mut [f32],
    ) -> Option<Self> {
        let size = importance.len();
        for (index, column) in moments.col_iter_mut().enumerate() {
            let mut column = column;
            column.as_mut().iter_mut().for_each(|sum| *sum /= typical);
            column[index] = importance[index] * (1.0 + damping);
        }
        let mut order: Vec<usize> = (0..size).collect();
        order.sort_by(|a, b| importance[*a].total_cmp(&importance[*b]));
        let mut lower = Mat::from_fn(size, size, |row, column| {
            moments[(order[row], order[column])]
        });
        let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(
            size,
            Par::Seq,
            Default::default(),
        ));
        let stack = MemStack::new(&mut scratch);
        cholesky_in_place(
            lower.as_mut(),
            Default::default(),
            Par::Seq,
            stack,
            Default::default(),
        )
        .ok()?;
        for (index, column) in lower.col_iter_mut().enumerate() {
            let root = column[index];
            column.iter_mut().for_each(|value| *value /= root);
            importance[order[index]] = root * root;
        }
        Some(Self {
            moments,
            order,
            lower,
        })
    }

    /// Returns the errors: the weights less what their codes stand for.
    #[inline(always)]
    fn round(&self, work: &mut Work) -> Vec<f32> {
        let (size, width) = (self.order.len(), work.grid.width);
        let (mut ordered, mut targets) = (vec![0.0; size * width], vec![0.0; BATCH * width]);
        for start in (0..size).step_by(BATCH).rev() {
            let end = size.min(start + BATCH);
            let feedback = self.lower.get(end.., start..end).transpose();
            multiply(&mut targets, feedback, &ordered[end * width..], width);
            for position in (start..end).rev() {
                let (row, target) = (
                    self.order[position],
                    &mut targets[(position - start) * width..][..width],
                );
                let weights = &work.weights[row * width..][..width];
                add(target, 1.0, weights);
                for earlier in position + 1..end {
                    add(
                        target,
                        self.lower[(earlier, position)],
                        &ordered[earlier * width..],
                    );
                }
                let steps = &mut work.steps[row * width..][..width];
                work.grid.round(row, target, steps);
                subtract(
                    &mut ordered[position * width..],
                    weights,
                    steps,
                    work.grid.scales_of(row),
                );
            }
        }
        let mut errors = vec![0.0; ordered.len()];
        for (row, error) in self.order.iter().zip(ordered.chunks_exact(width)) {
            errors[row * width..][..width].copy_from_slice(error);
        }
        errors
    }

    /// Gives each block the best scale, and then each weight the best code, with all else held as it is.
    #[inline(always)]
    fn polish(&self, work: &mut Work, errors: &mut [f32]) {
        let (size, width, format) = (self.order.len(), work.grid.width, work.grid.format);
        let (mut slopes, mut curves) = (
            vec![0.0; format.block_size * width],
            vec![0.0; format.block_size * width],
        );
        let (mut target, mut change) = (vec![0.0; width], vec![0.0; width]);
        for start in (0..size).step_by(format.block_size) {
            let rows = start..size.min(start + format.block_size);
            let steps = &mut work.steps[start * width..rows.end * width];
            multiply(
                &mut slopes,
                self.moments.get(.., rows.clone()).transpose(),
                errors,
                width,
            );
            multiply(
                &mut curves,
                self.moments.get(rows.clone(), rows.clone()),
                steps,
                width,
            );

            target.fill(0.0);
            change.fill(0.0);
            for ((steps, slopes), curves) in steps
                .chunks(width)
                .zip(slopes.chunks(width))
                .zip(curves.chunks(width))
            {
                change
                    .iter_mut()
                    .zip(steps)
                    .zip(slopes)
                    .for_each(|((sum, steps), slope)| *sum += steps * slope);
                target
                    .iter_mut()
                    .zip(steps)
                    .zip(curves)
                    .for_each(|((sum, steps), curve)| *sum += steps * curve);
            }
            let scales = &mut work.grid.scales[start / format.block_size * width..][..width];
            for ((scale, change), curvature) in scales.iter_mut().zip(&mut change).zip(&target) {
                let better = Some(format.storable(*scale + *change / curvature))
                    .filter(|scale| scale.is_finite());
                *change = better.map_or(0.0, |better| better - std::mem::replace(scale, better));
            }
            for (slopes, curves) in slopes.chunks_mut(width).zip(curves.chunks(width)) {
                slopes
                    .iter_mut()
                    .zip(curves)
                    .zip(&change)
                    .for_each(|((slope, curve), change)| *slope -= curve * change);
            }

            for (row, steps) in rows.clone().zip(steps.chunks_exact_mut(width)) {
                let scales = work.grid.scales_of(row);
                change
                    .iter_mut()
                    .zip(&*steps)
                    .zip(scales)
                    .for_each(|((value, steps), scale)| *value = steps * scale);
                target.copy_from_slice(&change);
                add(
                    &mut target,
                    1.0 / self.moments[(row, row)],
                    &slopes[(row - start) * width..],
                );
                work.grid.round(row, &target, steps);
                subtract(&mut target, &change, steps, scales);
                for later in row + 1..rows.end {
                    add(
                        &mut slopes[(later - start) * width..],
                        self.moments[(later, row)],
                        &target,
                    );
                }
                subtract(
                    &mut errors[row * width..],
                    &work.weights[row * width..],
                    steps,
                    scales,
                );
            }
        }
    }
}

/// Sets the first rows of `target` to `left × right`.
fn multiply(target: &mut [f32], left: MatRef<f32>, right: &[f32], width: usize) {
    let target =
        MatMut::from_row_major_slice_mut(&mut target[..left.nrows() * width], left.nrows(), width);
    matmul(
        target,
        Accum::Replace,
        left,
        MatRef::from_row_major_slice(right, left.ncols(), width),
        1.0,
        Par::Seq,
    );
}

#[inline(always)]
fn add(target: &mut [f32], factor: f32, values: &[f32]) {
    target
        .iter_mut()
        .zip(values)
        .for_each(|(sum, value)| *sum += factor * value);
}

/// Sets `target` to `values - steps × scales`.
#[inline(always)]
fn subtract(target: &mut [f32], values: &[f32], steps: &[f32], scales: &[f32]) {
    for ((target, value), (steps, scale)) in
        target.iter_mut().zip(values).zip(steps.iter().zip(scales))
    {
        *target = value - steps * scale;
    }
}
