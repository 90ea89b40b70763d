//! Reading an op's options, with errors that lead back to the key in the recipe.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct OptionError {
    /// The keys and indices that lead to the bad value.
    pub path: Vec<String>,
    pub message: String,
}

impl OptionError {
    pub fn deserialize<T: DeserializeOwned>(value: Value) -> Result<T, Self> {
        serde_path_to_error::deserialize(value).map_err(|error| Self {
            path: error.path().iter().map(spell_segment).collect(),
            message: error.inner().to_string(),
        })
    }

    pub(super) fn at(key: &str, message: &str) -> Self {
        Self {
            path: vec![key.to_owned()],
            message: message.to_owned(),
        }
    }

    /// The same error, of an entry in the list at `key`.
    pub(super) fn inside(mut self, key: &str, index: usize) -> Self {
        self.path.splice(..0, [key.to_owned(), index.to_string()]);
        self
    }

    pub(super) fn unless(holds: bool, key: &str, message: &str) -> Result<(), Self> {
        if holds {
            Ok(())
        } else {
            Err(Self::at(key, message))
        }
    }
}

// A key that was added to an op stays out of its JSON while it has its default, so that caches keep their hits.
pub(super) fn is_false(flag: &bool) -> bool {
    !flag
}

pub(super) fn is_true(flag: &bool) -> bool {
    *flag
}

fn spell_segment(segment: &Segment) -> String {
    match segment {
        Segment::Seq { index } => index.to_string(),
        other => other.to_string(),
    }
}

/// A JSON schema in the draft that editors know best, and with nothing that refers elsewhere.
pub fn schema_of<T: JsonSchema>() -> Value {
    let mut settings = SchemaSettings::draft07();
    settings.inline_subschemas = true;
    settings.meta_schema = None;
    settings.into_generator().into_root_schema_for::<T>().into()
}

/// The sizes that both MatMulNBits and MatMulBnb4 take.
pub(super) fn check_block_size(size: usize) -> Result<(), OptionError> {
    OptionError::unless(
        matches!(size, 16 | 32 | 64 | 128 | 256),
        "block_size",
        "expected 16, 32, 64, 128 or 256",
    )
}
