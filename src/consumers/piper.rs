//! Piper reads `MODEL.onnx.json` beside a voice. What sherpa-onnx needs of such a voice follows from that file too.

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::check::{Binding, Check, CheckedFiles};
use super::consumer::{Consumer, without_mark};

pub const CONFIG_ENDING: &str = ".onnx.json";
/// The padding, and the start and end of a sentence.
const MARKS: [&str; 3] = ["_", "^", "$"];

pub fn config_of(model_file: &str) -> String {
    format!("{model_file}.json")
}

#[derive(Deserialize)]
pub struct Voice {
    pub audio: Audio,
    pub num_speakers: u32,
    phoneme_id_map: IndexMap<String, PhonemeIds>,
    phoneme_type: Option<String>,
    #[serde(default)]
    espeak: Value,
    #[serde(default)]
    language: Value,
}

#[derive(Deserialize)]
pub struct Audio {
    pub sample_rate: u32,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum PhonemeIds {
    One(u32),
    Several(Vec<u32>),
}

impl Voice {
    pub fn read(config: &[u8], name: &str) -> Result<Self> {
        let voice: Self = serde_json::from_slice(without_mark(config))
            .with_context(|| format!("{name} is not the config of a Piper voice"))?;
        for mark in MARKS {
            ensure!(
                voice.phoneme_id_map.contains_key(mark),
                "`phoneme_id_map` in {name} lacks `{mark}`"
            );
        }
        Ok(voice)
    }

    /// Others need a lexicon in sherpa-onnx, which the config does not have.
    pub fn uses_espeak(&self) -> bool {
        matches!(
            self.phoneme_type.as_deref(),
            None | Some("espeak" | "PhonemeType.ESPEAK")
        )
    }

    pub fn sherpa_metadata(&self) -> Map<String, Value> {
        let espeak_voice = self.espeak["voice"].as_str().unwrap_or("en");
        let entries = [
            ("model_type", json!("vits")),
            ("comment", json!("piper")),
            (
                "language",
                json!(
                    self.language["name_english"]
                        .as_str()
                        .unwrap_or(espeak_voice)
                ),
            ),
            ("voice", json!(espeak_voice)),
            ("has_espeak", json!(u8::from(self.uses_espeak()))),
            ("n_speakers", json!(self.num_speakers)),
            ("sample_rate", json!(self.audio.sample_rate)),
        ];
        entries
            .into_iter()
            .map(|(key, value)| (key.to_owned(), value))
            .collect()
    }

    /// sherpa-onnx exits on a symbol of several code points, and takes any white space for a second space.
    pub fn sherpa_tokens(&self) -> String {
        let mut text = String::new();
        for (symbol, ids) in &self.phoneme_id_map {
            let id = match ids {
                PhonemeIds::One(id) => Some(id),
                PhonemeIds::Several(ids) => ids.first(),
            };
            if let (Ok(character), Some(id)) = (symbol.parse::<char>(), id)
                && (character == ' ' || !character.is_ascii_whitespace())
            {
                text += &format!("{character} {id}\n");
            }
        }
        text
    }
}

pub struct Piper;

impl Consumer for Piper {
    fn check(&self) -> Option<&dyn Check> {
        Some(self)
    }
}

impl Check for Piper {
    fn identity(&self) -> String {
        "Piper".to_owned()
    }

    fn reads(&self, file: &str) -> bool {
        file.ends_with(".json")
    }

    fn run(&self, files: &CheckedFiles) -> Result<Vec<String>> {
        files.require_same_ports("Piper", Binding::Name)?;
        for result in &files.results {
            let name = config_of(&result.output);
            let config = files.files.get(&name).with_context(|| {
                format!("Piper would not load {} without {name}; set `sidecar = \".json\"` in [publish]", result.label)
            })?;
            Voice::read(config, &name)
                .with_context(|| format!("Piper would not load {}", result.label))?;
        }
        Ok(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_have_the_space_and_only_single_characters() {
        let config = r#"{"audio": {"sample_rate": 16000}, "num_speakers": 1,
            "phoneme_id_map": {"_": [0], "^": 1, "$": [2, 9], " ": [3], "\n": [4], "ai": [5], "é": [6], "x": []}}"#;
        let voice = Voice::read(config.as_bytes(), "config").unwrap();
        assert_eq!(voice.sherpa_tokens(), "_ 0\n^ 1\n$ 2\n  3\né 6\n");
    }
}
