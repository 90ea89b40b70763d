//! The keys of a recipe that say how text becomes samples.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a text is cut into samples.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TextRows {
    /// The tokens of one sample, special ones included.
    pub length: usize,
    pub count: usize,
}

/// How much text a model writes.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct GeneratedRows {
    pub length: usize,
    pub count: usize,
    pub seed: u64,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LineOptions {
    /// The column of a CSV, TSV or JSON Lines file that holds the text.
    pub column: Option<String>,
    /// Every row is cut or padded to this many tokens.
    pub length: Option<usize>,
}
