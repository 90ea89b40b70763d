//! A NeMo transducer, whose parts have fixed names, and whose metadata can be worked out from its graphs.

use anyhow::{Context, Result, ensure};

use super::family::is_streaming;
use super::keys::{self, Keys, Kind};
use super::layouts::{NEMO_STREAMING, PROGRAM};
use super::tokens::{TOKENS, read_tokens};
use crate::consumers::check::{Binding, Check, CheckedFiles, metadata, output_width};
use crate::consumers::consumer::Consumer;
use crate::consumers::nemo::{feature_count, subsampling_factor};
use crate::onnx::{ModelProto, fixed_size};

pub const ENCODER: &str = "encoder";
pub const DECODER: &str = "decoder";
pub const JOINER: &str = "joiner";

const MODEL_TYPES: [&str; 3] = [
    "EncDecRNNTBPEModel",
    "EncDecHybridRNNTCTCBPEModel",
    "EncDecRNNTBPEModelWithPrompt",
];
const REQUIRED_KEYS: [Keys; 2] = [
    Keys(
        Kind::Positive,
        &[
            "vocab_size",
            "subsampling_factor",
            "pred_rnn_layers",
            "pred_hidden",
        ],
    ),
    Keys(Kind::OneOf(&MODEL_TYPES), &["model_type"]),
];
const FEATURE_KEYS: [&str; 2] = ["feat_dim", "normalize_type"];

pub struct NemoTransducer;

impl Consumer for NemoTransducer {
    fn hub_library(&self) -> &'static str {
        PROGRAM
    }

    fn check(&self) -> Option<&dyn Check> {
        Some(self)
    }
}

impl Check for NemoTransducer {
    fn identity(&self) -> String {
        format!("{PROGRAM} NemoTransducer")
    }

    fn models(&self, names: &[&str]) -> Result<Vec<usize>> {
        for needed in [ENCODER, JOINER] {
            ensure!(
                names.contains(&needed),
                "{PROGRAM} needs a model named `{needed}`"
            );
        }
        let position = |part: &str| names.iter().position(|name| *name == part);
        Ok([ENCODER, DECODER, JOINER]
            .into_iter()
            .filter_map(position)
            .collect())
    }

    fn reads(&self, file: &str) -> bool {
        file == TOKENS
    }

    fn run(&self, files: &CheckedFiles) -> Result<Vec<String>> {
        files.require_same_ports(PROGRAM, Binding::Position)?;
        let mut warnings = Vec::new();
        for result in &files.results {
            if let Some(width) = output_width(&files.sources[&result.source].outline) {
                ensure!(
                    output_width(&result.model.outline) == Some(width),
                    "{PROGRAM} would not run {}: the last dimension of its first output must stay {width}",
                    result.label
                );
            }
        }
        for encoder in files
            .results
            .iter()
            .filter(|result| result.source == ENCODER)
        {
            let tokens = files
                .file(TOKENS)
                .with_context(|| format!("{PROGRAM} would not load the models"))?;
            // Each published joiner has just been found to have its source's width.
            let found = check(
                &encoder.model.outline,
                &files.sources[JOINER].outline,
                tokens,
            )
            .with_context(|| format!("{PROGRAM} would not load {}", encoder.label))?;
            warnings.extend(found);
        }
        Ok(warnings)
    }
}

/// Returns warnings.
pub fn check(encoder: &ModelProto, joiner: &ModelProto, tokens: &[u8]) -> Result<Vec<String>> {
    let mut required = Vec::from_iter(&REQUIRED_KEYS);
    if is_streaming(encoder) {
        required.extend(NEMO_STREAMING);
    }
    keys::require(encoder, ENCODER, &required)?;
    let vocabulary = keys::number(encoder, "vocab_size")?;
    check_tokens(tokens, vocabulary)?;
    let is_tdt = metadata(encoder, "url").is_some_and(|url| url.contains("tdt"));
    check_joiner(joiner, vocabulary, is_tdt)?;

    let mut warnings = Vec::new();
    for key in FEATURE_KEYS {
        if metadata(encoder, key).is_none() {
            warnings.push(format!(
                "the encoder's metadata has no `{key}`, so sherpa-onnx computes features with its default"
            ));
        }
    }
    Ok(warnings)
}

/// The joiner scores each token and the blank, and in a TDT model also each duration.
fn check_joiner(joiner: &ModelProto, vocabulary: i64, is_tdt: bool) -> Result<()> {
    let width = output_width(joiner)
        .context("the last dimension of the joiner's output must be a fixed number")?;
    let durations = width - vocabulary - 1;
    ensure!(
        durations >= 0,
        "the joiner has {width} outputs, too few for `vocab_size` {vocabulary} and the blank"
    );
    ensure!(
        is_tdt || durations == 0,
        "the joiner has {width} outputs, {durations} more than `vocab_size` and the blank; \
         a TDT model needs `tdt` in the metadata `url`"
    );
    ensure!(
        !is_tdt || durations > 0,
        "the metadata `url` says `tdt`, but the joiner's {width} outputs leave none for durations"
    );
    Ok(())
}

fn check_tokens(file: &[u8], vocabulary: i64) -> Result<()> {
    let tokens = read_tokens(file)?;
    let count = tokens.len() as i64;
    ensure!(
        count == vocabulary + 1,
        "tokens.txt has {count} symbols, but `vocab_size` {vocabulary} and the blank make {}",
        vocabulary + 1
    );
    ensure!(
        tokens
            .last()
            .is_some_and(|last| last.symbol == "<blk>" && last.id == vocabulary),
        "the last line of tokens.txt must be `<blk> {vocabulary}`"
    );
    let mut ids = Vec::from_iter(tokens.iter().map(|token| token.id));
    ids.sort_unstable();
    ensure!(
        ids.into_iter().eq(0..count),
        "tokens.txt must use each id from 0 to {vocabulary} once"
    );
    Ok(())
}

/// The metadata that a NeMo transducer's encoder lacks, as lines of TOML, worked out from the three
/// graphs. `None` for any other kind of model.
pub fn missing_metadata(
    [encoder, decoder, joiner]: [&ModelProto; 3],
    tokens: &str,
) -> Option<Vec<String>> {
    let states = decoder.graph.as_ref()?.input.get(2)?;
    let symbols = tokens.lines().filter(|line| !line.trim_ascii().is_empty());
    let vocabulary = symbols.count() as i64 - 1;

    let mut lines = Vec::new();
    let mut add = |key: &str, value: &dyn std::fmt::Display| {
        if metadata(encoder, key).is_none() {
            lines.push(format!("{key} = {value}"));
        }
    };
    add("vocab_size", &vocabulary);
    add("pred_rnn_layers", &fixed_size(states, 0)?);
    add("pred_hidden", &fixed_size(states, 2)?);
    add("subsampling_factor", &subsampling_factor(encoder));
    if let Some(size) = feature_count(encoder) {
        add("feat_dim", &size);
    }
    add("model_type", &format!("{:?}", MODEL_TYPES[0]));
    add(
        "normalize_type",
        &"\"per_feature\"  # A guess: see `preprocessor.normalize` in the NeMo config.",
    );
    if output_width(joiner)? > vocabulary + 1 {
        add(
            "url",
            &"\"tdt\"  # sherpa-onnx knows a TDT model by this word.",
        );
    }
    Some(lines)
}
