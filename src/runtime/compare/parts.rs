//! The parts of an output that have unlike scales, such as a detector's boxes and its scores. In a figure for
//! the whole, the larger would drown the smaller.

use crate::kernels::distance::Distance;
use crate::kernels::scales::groups_by_scale;

/// A longer axis counts positions or words, and not kinds of value.
const MAX_ENTRIES: usize = 4096;

#[derive(Default)]
pub struct PartSums {
    /// For each axis, the sums of each of its entries. An axis that is too long, or whose size varies, has none.
    axes: Option<Vec<Vec<Distance>>>,
}

pub struct Part {
    /// Such as "in entries 4 to 83 of axis 1".
    pub place: String,
    pub distance: Distance,
}

impl PartSums {
    pub fn add(&mut self, shape: &[usize], old: &[f64], new: &[f64]) {
        if old.is_empty() {
            return;
        }
        let axes = self.axes.get_or_insert_with(|| {
            let counted = |size| {
                if (2..=MAX_ENTRIES).contains(&size) {
                    size
                } else {
                    0
                }
            };
            let sums = |size: &usize| vec![Distance::default(); counted(*size)];
            shape.iter().map(sums).collect()
        });
        for (axis, entries) in axes.iter_mut().enumerate() {
            if shape.get(axis) != Some(&entries.len()) {
                entries.clear();
                continue;
            }
            let entry_size = shape[axis + 1..].iter().product();
            let pairs = old.chunks(entry_size).zip(new.chunks(entry_size));
            for (index, (old, new)) in pairs.enumerate() {
                entries[index % shape[axis]].add(old, new);
            }
        }
    }

    /// Empty for an output of one scale.
    pub fn finish(self) -> Vec<Part> {
        let mut parts = Vec::new();
        for (axis, entries) in self.axes.unwrap_or_default().iter().enumerate() {
            let peaks: Vec<f64> = entries.iter().map(|entry| entry.reference_peak).collect();
            let groups = groups_by_scale(&peaks);
            if groups.len() < 2 {
                continue;
            }
            for group in groups {
                let mut distance = Distance::default();
                for index in &group {
                    distance.merge(&entries[*index]);
                }
                let place = format!("in {} of axis {axis}", describe(&group));
                parts.push(Part { place, distance });
            }
        }
        parts
    }
}

/// `entries` are in order.
fn describe(entries: &[usize]) -> String {
    match entries {
        [only] => format!("entry {only}"),
        [first, .., last] if last - first + 1 == entries.len() => {
            format!("entries {first} to {last}")
        }
        _ => format!("{} of the entries", entries.len()),
    }
}
