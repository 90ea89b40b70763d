//! The value of a step's `smooth`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ops::options::OptionError;

/// The paper takes 0.5, for weights with one scale. With a scale for each channel, weights can take on more.
const DEFAULT_STRENGTH: f64 = 0.85;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false or a number from 0 to 1")]
pub enum Smoothing {
    Switch(bool),
    Strength(f64),
}

impl Default for Smoothing {
    fn default() -> Self {
        Self::Switch(false)
    }
}

impl Smoothing {
    pub fn is_off(&self) -> bool {
        self.strength().is_none()
    }

    /// At 1 the channels of the input get equal ranges, and at 0 those of the weights.
    pub fn strength(self) -> Option<f64> {
        match self {
            Self::Switch(is_on) => is_on.then_some(DEFAULT_STRENGTH),
            Self::Strength(strength) => Some(strength),
        }
    }

    pub fn normalize(&mut self) -> Result<(), OptionError> {
        let Some(strength) = self.strength() else {
            return Ok(());
        };
        *self = Self::Strength(strength);
        OptionError::unless(
            (0.0..=1.0).contains(&strength),
            "smooth",
            "expected true, false or a number from 0 to 1",
        )
    }
}
