//! The lowest and highest values of a matrix, of its rows or of its columns.

use super::{Region, Simd, Tile};

/// Which values share a range, and so a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Channels {
    Whole,
    Rows,
    Columns,
}

/// One range for each channel of a region, always including zero. A NaN becomes an end of its range.
pub struct Ranges {
    channels: Channels,
    first: usize,
    low: Vec<i32>,
    high: Vec<i32>,
}

/// Maps float bits to integers of the same order, and back. Integer extremes vectorise and keep NaNs.
#[inline(always)]
fn ordered(bits: i32) -> i32 {
    bits ^ ((bits >> 31) & i32::MAX)
}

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
                Channels::Rows => {
                    for (row, values) in tile.rows() {
                        widen(
                            &mut self.low[row - self.first],
                            &mut self.high[row - self.first],
                            values,
                        );
                    }
                }
                Channels::Columns => {
                    let start = tile.region.columns.start - self.first;
                    for (_, values) in tile.rows() {
                        for ((low, high), value) in self.low[start..]
                            .iter_mut()
                            .zip(&mut self.high[start..])
                            .zip(values)
                        {
                            let key = ordered(value.to_bits() as i32);
                            (*low, *high) = ((*low).min(key), (*high).max(key));
                        }
                    }
                }
            },
        );
    }

    /// Takes in the ranges of a part of this region.
    pub fn merge(&mut self, part: &Self) {
        for (channel, (low, high)) in
            (part.first - self.first..).zip(part.low.iter().zip(&part.high))
        {
            self.low[channel] = self.low[channel].min(*low);
            self.high[channel] = self.high[channel].max(*high);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (f32, f32)> {
        let value = |key: &i32| f32::from_bits(ordered(*key) as u32);
        self.low.iter().map(value).zip(self.high.iter().map(value))
    }
}

/// How large a set of values gets.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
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
                let sizes = values.iter().map(|value| value.abs().to_bits() as i32);
                let infinity = f32::INFINITY.to_bits() as i32;
                let peak = sizes.clone().fold(0, i32::max);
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
