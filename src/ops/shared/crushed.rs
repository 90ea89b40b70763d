//! Warns of weights whose one scale, set by a few large channels, leaves the others next to no codes.

use anyhow::Result;

use super::codes::{Granularity, Int8Form, ScaleAndZeroPoint};
use super::pass::Pass;
use super::views::first_axis_as_rows;
use crate::kernels::Region;
use crate::kernels::range::Channels;

/// A channel that stays within this many steps of zero keeps about two bits.
const FEW_STEPS: f32 = 2.0;
/// A channel that stays within this many was pruned, and loses nothing.
const DEAD_STEPS: f32 = 1e-3;
/// The corner of a weight that is looked at first. Nearly always it shows that the rest need not be read.
const CORNER_SIDE: usize = 64;

/// Each of `weights` has the axis of its output channels, which is 0 or 1.
pub fn warn(pass: &mut Pass, mut weights: Vec<(Int8Form, usize)>, cure: &str) -> Result<()> {
    weights.retain(|(form, _)| form.granularity == Granularity::WholeTensor);
    let verdicts = pass.inspect_each(weights, |(form, axis)| is_crushed(pass, *form, *axis))?;
    let mut crushed = verdicts.into_iter().filter(|(_, is_crushed)| *is_crushed);
    let Some(((first, _), _)) = crushed.next() else {
        return Ok(());
    };
    let others = match crushed.count() {
        0 => String::new(),
        count => format!(" and of {count} more"),
    };
    pass.warn(format!(
        "one scale crushes most channels of the weight `{}`{others} to about 2 bits; {cure}",
        pass.weight_name(first.weight.source)
    ));
    Ok(())
}

fn is_crushed(pass: &Pass, form: Int8Form, axis: usize) -> Result<bool> {
    let tensor = form.weight.tensor(&pass.graph);
    let view = first_axis_as_rows(&pass.graph, form.weight);
    let channels = if axis == 0 {
        Channels::Rows
    } else {
        Channels::Columns
    };
    let step = ScaleAndZeroPoint::fit(form.scheme, pass.tensors.range(tensor)?).scale;

    let whole = view.whole();
    let (height, width) = (
        whole.rows.len().min(CORNER_SIDE),
        whole.columns.len().min(CORNER_SIDE),
    );
    let corner = pass
        .tensors
        .read_region(tensor, view, &Region::whole(height, width))?;
    let mut reaches = vec![0.0_f32; if axis == 0 { height } else { width }];
    for (index, value) in corner.iter().enumerate() {
        let channel = if axis == 0 {
            index / width
        } else {
            index % width
        };
        reaches[channel] = reaches[channel].max(value.abs());
    }
    let looking_crushed = reaches.iter().filter(|reach| **reach < FEW_STEPS * step);
    if 4 * looking_crushed.count() < reaches.len() {
        return Ok(false);
    }

    let ranges = pass.tensors.channel_ranges(tensor, view, channels)?;
    let mut steps: Vec<f32> = ranges.iter().map(|range| range.reach() / step).collect();
    steps.retain(|steps| *steps >= DEAD_STEPS);
    Ok(2 * steps.iter().filter(|steps| **steps < FEW_STEPS).count() > steps.len())
}
