//! What each channel of an activation was seen to hold.

use serde::{Deserialize, Serialize};

/// Of the finite values. The extremes are widened to include zero. Caches hold it as JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChannelSummary {
    pub low: f32,
    pub high: f32,
    sum: f64,
    count: f64,
}

impl ChannelSummary {
    /// One for each of `count` channels. `run` neighbouring values belong to one channel, and the channels repeat.
    pub fn of(values: &[f32], count: usize, run: usize) -> Vec<Self> {
        let mut channels = vec![Self::default(); count];
        for row in values.chunks(count * run) {
            for (channel, values) in channels.iter_mut().zip(row.chunks(run)) {
                for &value in values.iter().filter(|value| value.is_finite()) {
                    channel.low = channel.low.min(value);
                    channel.high = channel.high.max(value);
                    channel.sum += f64::from(value);
                    channel.count += 1.0;
                }
            }
        }
        channels
    }

    pub fn merge(&mut self, other: Self) {
        self.low = self.low.min(other.low);
        self.high = self.high.max(other.high);
        self.sum += other.sum;
        self.count += other.count;
    }

    pub fn reach(self) -> f32 {
        self.high.max(-self.low)
    }

    pub fn mean(self) -> f64 {
        self.sum / self.count.max(1.0)
    }

    /// `factor` is positive.
    pub fn times(self, factor: f32) -> Self {
        Self {
            low: self.low * factor,
            high: self.high * factor,
            sum: self.sum * f64::from(factor),
            count: self.count,
        }
    }

    pub fn to_numbers(self) -> [f64; 4] {
        [self.low.into(), self.high.into(), self.sum, self.count]
    }

    pub fn from_numbers([low, high, sum, count]: [f64; 4]) -> Self {
        Self {
            low: low as f32,
            high: high as f32,
            sum,
            count,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ChannelSummary;

    #[test]
    fn runs_of_values_go_to_their_channels() {
        let values = [1.0, 3.0, -4.0, f32::NAN, 5.0, 3.0, -2.0, 0.0];
        let channels = ChannelSummary::of(&values, 2, 2);
        assert_eq!(channels[0].to_numbers(), [0.0, 5.0, 12.0, 4.0]);
        assert_eq!((channels[1].reach(), channels[1].mean()), (4.0, -2.0));
    }
}
