//! The lowest and highest values of a matrix, of its rows or of its columns.

use serde::{Deserialize, Serialize};

use super::simd::Simd;
use super::tile::{Region, Tile};

/// Which values share a range, and so a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Channels {
    Whole,
    Rows,
    Columns,
}

/// One range for each channel of a region, always including zero. A NaN becomes an end of its range.
pub struct Ranges {
    channels: Channels,
    /// The index, in the whole matrix, of the region's first channel.
    first: usize,
    /// Both ends are in the form that `ordered` gives.
    low: Vec<i32>,
    high: Vec<i32>,
}

/// Maps float bits to integers of the same order, and back, by flipping all but the sign bit of a
/// negative one. Integer extremes vectorise and keep NaNs.
#[inline(always)]
fn ordered(bits: i32) -> i32 {
    bits ^ ((bits >> 31) & i32::MAX)
}

/// Widens one range to include all `values`.
#[inline(always)]
fn widen(low: &mut i32, high: &mut i32, values: &[f32]) {
    let keys = values.iter().map(|value| ordered(value.to_bits() as i32));
    (*low, *high) = keys.fold((*low, *high), |(low, high), key| {
        (low.min(key), high.max(key))
    });
}

impl Ranges {
    pub fn new(channels: Channels, region: &Region) -> Self {
        let span = match channels {
            Channels::Whole => 0..1,
            Channels::Rows => region.rows.clone(),
            Channels::Columns => region.columns.clone(),
        };
        Self {
            channels,
            first: span.start,
            low: vec![0; span.len()],
            high: vec![0; span.len()],
        }
    }

    pub fn add(&mut self, simd: Simd, tile: &Tile) {
        simd.run(
            #[inline(always)]
            || match self.channels {
                Channels::Whole => widen(&mut self.low[0], &mut self.high[0], tile.values),
                Channels::Rows => self.add_by_rows(tile),
                Channels::Columns => self.add_by_columns(tile),
            },
        );
    }

    #[inline(always)]
    fn add_by_rows(&mut self, tile: &Tile) {
        for (row, values) in tile.rows() {
            let channel = row - self.first;
            widen(&mut self.low[channel], &mut self.high[channel], values);
        }
    }

    #[inline(always)]
    fn add_by_columns(&mut self, tile: &Tile) {
        let start = tile.region.columns.start - self.first;
        for (_, values) in tile.rows() {
            let ranges = self.low[start..].iter_mut().zip(&mut self.high[start..]);
            for ((low, high), value) in ranges.zip(values) {
                let key = ordered(value.to_bits() as i32);
                *low = (*low).min(key);
                *high = (*high).max(key);
            }
        }
    }

    /// Takes in the ranges of a part of this region.
    pub fn merge(&mut self, part: &Self) {
        let offset = part.first - self.first;
        for (index, (low, high)) in part.low.iter().zip(&part.high).enumerate() {
            let channel = offset + index;
            self.low[channel] = self.low[channel].min(*low);
            self.high[channel] = self.high[channel].max(*high);
        }
    }

    /// The lowest and the highest value of each channel.
    pub fn iter(&self) -> impl Iterator<Item = (f32, f32)> {
        let value = |key: &i32| f32::from_bits(ordered(*key) as u32);
        self.low.iter().map(value).zip(self.high.iter().map(value))
    }
}

/// How large a set of values gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Magnitude {
    /// The largest absolute value among the finite ones.
    pub largest: f32,
    pub has_non_finite: bool,
    pub has_nan: bool,
}

impl Magnitude {
    pub fn of(simd: Simd, values: &[f32]) -> Self {
        simd.run(
            #[inline(always)]
            || {
                // As integers, magnitudes keep their order, and every NaN is above infinity.
                let sizes = values.iter().map(|value| value.abs().to_bits() as i32);
                let infinity = f32::INFINITY.to_bits() as i32;
                let peak = sizes.clone().fold(0, i32::max);
                // Only the rare tensor with such a value needs a second pass.
                let finite = if peak < infinity {
                    peak
                } else {
                    sizes.filter(|size| *size < infinity).fold(0, i32::max)
                };
                Self {
                    largest: f32::from_bits(finite as u32),
                    has_non_finite: peak >= infinity,
                    has_nan: peak > infinity,
                }
            },
        )
    }

    pub fn merge(self, other: Self) -> Self {
        Self {
            largest: self.largest.max(other.largest),
            has_non_finite: self.has_non_finite || other.has_non_finite,
            has_nan: self.has_nan || other.has_nan,
        }
    }
}
