//! The options of `auto`. The doc comments of serialised types are part of the recipe schema.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ops::shared::selection::Globs;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Auto {
    /// Which of the results that are good enough to take.
    pub(super) prefer: Preference,
    pub(super) exclude: Globs,
    pub(super) only: Globs,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Preference {
    /// The fastest, and the smaller of near equals.
    #[default]
    Speed,
    /// The smallest that is no slower than fp32.
    Size,
}
