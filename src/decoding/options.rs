//! The keys of sample data that steer decoding.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DecodingOptions {
    /// What a decoder starts from. The default comes from the `generation_config.json` beside the encoder.
    pub start_tokens: Option<Vec<u32>>,
    /// The token at which it stops. The default comes from the same file.
    pub end_token: Option<u32>,
    /// The most tokens that it writes for one sample. The default is 224.
    pub max_tokens: Option<u32>,
    /// Whisper's language, such as "en". By default the model detects it.
    pub language: Option<String>,
    /// The blank of a CTC model or a transducer. The default comes from its vocabulary.
    pub blank: Option<u32>,
}
