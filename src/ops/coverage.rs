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
    /// What a budget or a search chose, as lines of a recipe that give the same bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub choice: Option<String>,
}

impl Coverage {
    /// Of this step and the next together.
    pub fn followed_by(self, mut next: Self) -> Self {
        // What the next step leaves of this one's scales is no weight.
        next.kept
            .retain(|kept| self.kept.iter().any(|earlier| earlier.name == kept.name));
        Self {
            converted: self.converted + next.converted,
            warnings: [self.warnings, next.warnings].concat(),
            ..next
        }
    }
}

/// A large weight that stays in float.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kept {
    pub name: String,
    pub bytes: u64,
    pub reason: String,
}
