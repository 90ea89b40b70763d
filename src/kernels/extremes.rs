//! The range that an activation was seen to have.

use serde::{Deserialize, Serialize};

use super::range::{Channels, Ranges};
use super::simd::Simd;
use super::tile::{Region, Tile};

/// The extremes of the finite values, widened to include zero. Caches hold it as JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extremes {
    pub low: f32,
    pub high: f32,
    pub has_non_finite: bool,
}

impl Extremes {
    /// The largest magnitude.
    pub fn reach(self) -> f32 {
        self.high.max(-self.low)
    }

    /// Values that have these extremes.
    pub fn as_values(self) -> [f32; 3] {
        let stray = if self.has_non_finite { f32::NAN } else { 0.0 };
        [self.low, self.high, stray]
    }

    pub fn add(&mut self, values: &[f32]) {
        let tile = Tile {
            region: Region::whole(1, values.len()),
            values,
        };
        let mut ranges = Ranges::new(Channels::Whole, &tile.region);
        ranges.add(Simd::best(), &tile);
        for (low, high) in ranges.iter() {
            if low.is_finite() && high.is_finite() {
                self.low = self.low.min(low);
                self.high = self.high.max(high);
            } else {
                // This is rare, so the quick kernel does not pass over such values itself.
                self.has_non_finite = true;
                let finite: Vec<f32> = values
                    .iter()
                    .copied()
                    .filter(|value| value.is_finite())
                    .collect();
                self.add(&finite);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_range_includes_zero_and_grows() {
        let mut extremes = Extremes::default();
        extremes.add(&[2.0, 3.0]);
        assert_eq!((extremes.low, extremes.high), (0.0, 3.0));
        extremes.add(&[]);
        extremes.add(&[-5.0, 1.0]);
        assert_eq!((extremes.low, extremes.high), (-5.0, 3.0));
        assert_eq!(extremes.reach(), 5.0);
        assert!(!extremes.has_non_finite);
    }

    #[test]
    fn values_that_are_not_finite_are_noted_and_left_out() {
        let mut extremes = Extremes::default();
        extremes.add(&[f32::NAN]);
        extremes.add(&[f32::NEG_INFINITY, -1.5, f32::NAN, 2.0]);
        let cached = r#"{"low":-1.5,"high":2.0,"has_non_finite":true}"#;
        assert_eq!(serde_json::to_string(&extremes).unwrap(), cached);
    }
}
