//! What a step converted, and which large weights it left in float and why.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Coverage {
    /// How many weights were converted.
    pub converted: usize,
    /// The bytes of all float32 tensors that remain from the input, large or small.
    pub float32_bytes: u64,
    /// Largest first.
    pub kept: Vec<Kept>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// What a budget chose, as lines of a recipe that give the same bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub choice: Option<String>,
}

/// A large weight that stays in float.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kept {
    pub name: String,
    pub bytes: u64,
    pub reason: String,
}
