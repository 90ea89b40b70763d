//! A result's time as a ratio to its fp32 model's. The two take turns, so that both meet the same machine.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::model::LoadedModel;

const MIN_ROUNDS: usize = 5;
const MAX_ROUNDS: usize = 31;
/// A quicker model runs several times in one turn.
const MIN_TURN_SECONDS: f64 = 0.002;
const MAX_RUNS_IN_A_TURN: usize = 200;

/// The times are medians of CPU time on one thread.
#[derive(Clone, Serialize, Deserialize)]
pub struct Latency {
    pub source_ms: f64,
    pub ms: f64,
    /// The median of the rounds' ratios, and their quartiles.
    pub ratio: f64,
    pub ratio_low: f64,
    pub ratio_high: f64,
    pub rounds: usize,
}

impl Latency {
    /// Both models must have one thread, and have run once on the feeds to time. After `patience`, no more
    /// than the fewest rounds are run.
    pub fn measure(
        reference: &mut LoadedModel,
        candidate: &mut LoadedModel,
        patience: Duration,
    ) -> Result<Self> {
        // The second run still allocates.
        let slower = reference.time(1)?.max(candidate.time(1)?);
        let runs = ((MIN_TURN_SECONDS / slower).ceil() as usize).clamp(1, MAX_RUNS_IN_A_TURN);

        let started = Instant::now();
        let mut source_times = Vec::new();
        let mut ratios = Vec::new();
        while ratios.len() < MIN_ROUNDS
            || (ratios.len() < MAX_ROUNDS && started.elapsed() < patience)
        {
            let source_time = reference.time(runs)?.max(f64::MIN_POSITIVE);
            source_times.push(source_time);
            ratios.push(candidate.time(runs)? / source_time);
        }
        Ok(Self::of_rounds(source_times, ratios))
    }

    fn of_rounds(mut source_seconds: Vec<f64>, mut ratios: Vec<f64>) -> Self {
        source_seconds.sort_by(f64::total_cmp);
        ratios.sort_by(f64::total_cmp);
        let rounds = ratios.len();
        let source_ms = 1e3 * source_seconds[rounds / 2];
        let ratio = ratios[rounds / 2];
        Self {
            source_ms,
            ms: source_ms * ratio,
            ratio,
            ratio_low: ratios[rounds / 4],
            ratio_high: ratios[rounds - 1 - rounds / 4],
            rounds,
        }
    }

    /// The same ratio, beside another estimate of the fp32 model's time.
    pub fn with_source_ms(self, source_ms: f64) -> Self {
        Self {
            source_ms,
            ms: source_ms * self.ratio,
            ..self
        }
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:.2} times as long as fp32 ({:.2} to {:.2} in the middle half of {} rounds)",
            self.ratio, self.ratio_low, self.ratio_high, self.rounds
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_disturbed_round_moves_neither_the_ratio_nor_its_spread() {
        let latency = Latency::of_rounds(
            vec![0.5, 0.25, 9.0, 0.25, 0.25],
            vec![0.75, 0.5, 0.01, 0.25, 40.0],
        );
        assert_eq!((latency.source_ms, latency.ms), (250.0, 125.0));
        let ratios = [latency.ratio_low, latency.ratio, latency.ratio_high];
        assert_eq!(ratios, [0.25, 0.5, 0.75]);
    }
}
