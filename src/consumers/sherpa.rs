//! What sherpa-onnx would abort on when it loads a NeMo transducer.

use anyhow::{Context, Result, bail, ensure};

use super::consumer::{CheckedFiles, CheckedModel, Consumer, Requirements};
use crate::onnx::{ModelProto, fixed_size};

pub const ENCODER: &str = "encoder";
pub const DECODER: &str = "decoder";
pub const JOINER: &str = "joiner";
pub const TOKENS: &str = "tokens.txt";

const NUMBER_KEYS: [&str; 4] = [
    "vocab_size",
    "subsampling_factor",
    "pred_rnn_layers",
    "pred_hidden",
];
const FEATURE_KEYS: [&str; 2] = ["feat_dim", "normalize_type"];
const MODEL_TYPES: [&str; 2] = ["EncDecRNNTBPEModel", "EncDecHybridRNNTCTCBPEModel"];

pub struct SherpaOnnx;

impl Consumer for SherpaOnnx {
    fn requirements(&self) -> Option<Requirements> {
        Some(Requirements {
            program: "sherpa-onnx",
            models: &[ENCODER, DECODER, JOINER],
            optional_models: &[DECODER],
            files: &[TOKENS],
        })
    }

    fn check(&self, files: &CheckedFiles) -> Result<Vec<String>> {
        for result in &files.results {
            check_ports(&result.model, &files.sources[&result.source])
                .with_context(|| format!("sherpa-onnx would not run {}", result.label))?;
        }
        let mut warnings = Vec::new();
        for encoder in files
            .results
            .iter()
            .filter(|result| result.source == ENCODER)
        {
            let tokens = files.files.get(TOKENS).context(
                "sherpa-onnx would not load the models: there is no tokens.txt beside the encoder or in [files]",
            )?;
            // Each published joiner has just been found to have its source's width.
            let found = check(
                &encoder.model.outline,
                &files.sources[JOINER].outline,
                tokens,
            )
            .with_context(|| format!("sherpa-onnx would not load {}", encoder.label))?;
            warnings.extend(found);
        }
        Ok(warnings)
    }
}

/// sherpa-onnx knows inputs and outputs by their positions, and has fixed types for them.
fn check_ports(result: &CheckedModel, source: &CheckedModel) -> Result<()> {
    let (found, expected) = (&result.interface, &source.interface);
    let sides = [
        ("inputs", &found.inputs, &expected.inputs),
        ("outputs", &found.outputs, &expected.outputs),
    ];
    for (side, found, expected) in sides {
        ensure!(
            found.len() == expected.len(),
            "it has {} {side}, and its source has {}",
            found.len(),
            expected.len()
        );
        for (port, original) in found.iter().zip(expected) {
            let has_moved =
                port.name != original.name && expected.iter().any(|other| other.name == port.name);
            ensure!(
                !has_moved,
                "its {side} are in another order: `{}` stands in the place of `{}`",
                port.name,
                original.name
            );
            ensure!(
                port.element_type() == original.element_type(),
                "`{}` is {}, and must stay {}; `fp16` needs `keep_io_types = true`",
                port.name,
                port.element_type(),
                original.element_type()
            );
        }
    }
    if let Some(width) = output_width(&source.outline) {
        ensure!(
            output_width(&result.outline) == Some(width),
            "the last dimension of its first output must stay {width}"
        );
    }
    Ok(())
}

/// Returns warnings.
pub fn check(encoder: &ModelProto, joiner: &ModelProto, tokens: &[u8]) -> Result<Vec<String>> {
    let mut required = Vec::from(NUMBER_KEYS);
    required.push("model_type");
    required.retain(|key| metadata(encoder, key).is_none());
    ensure!(
        required.is_empty(),
        "the encoder's metadata lacks `{}`; set it in [vars.metadata]",
        required.join("`, `")
    );
    for key in NUMBER_KEYS {
        positive_number(encoder, key)?;
    }
    let model_type = metadata(encoder, "model_type").unwrap_or_default();
    ensure!(
        MODEL_TYPES.contains(&model_type),
        "the metadata `model_type` is `{model_type}`, not {}",
        MODEL_TYPES.join(" or ")
    );
    let vocabulary = positive_number(encoder, "vocab_size")?;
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

fn metadata<'a>(model: &'a ModelProto, key: &str) -> Option<&'a str> {
    let entry = model
        .metadata_props
        .iter()
        .find(|entry| entry.key() == key)?;
    Some(entry.value())
}

fn positive_number(encoder: &ModelProto, key: &str) -> Result<i64> {
    let text = metadata(encoder, key).unwrap_or_default();
    match text.parse::<u32>() {
        Ok(number @ 1..) => Ok(number.into()),
        _ => bail!("the metadata `{key}` is `{text}`, not a positive whole number"),
    }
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

fn check_tokens(tokens: &[u8], vocabulary: i64) -> Result<()> {
    let text = str::from_utf8(tokens).context("tokens.txt is not UTF-8 text")?;
    let mut ids = Vec::new();
    let mut last_symbol = "";
    for (index, line) in text.lines().enumerate() {
        let words: Vec<&str> = line.split_ascii_whitespace().collect();
        let id = match words[..] {
            [] => continue,
            // The symbol for a space leaves only its id.
            [id] | [_, id] => id.parse::<i64>().ok(),
            _ => None,
        };
        let Some(id) = id else {
            bail!(
                "line {} of tokens.txt is `{line}`, not a symbol and its id",
                index + 1
            );
        };
        ids.push(id);
        last_symbol = words[0];
    }
    let count = ids.len() as i64;
    ensure!(
        count == vocabulary + 1,
        "tokens.txt has {count} symbols, but `vocab_size` {vocabulary} and the blank make {}",
        vocabulary + 1
    );
    ensure!(
        last_symbol == "<blk>" && ids.last() == Some(&vocabulary),
        "the last line of tokens.txt must be `<blk> {vocabulary}`"
    );
    ids.sort_unstable();
    ensure!(
        ids.into_iter().eq(0..count),
        "tokens.txt must use each id from 0 to {vocabulary} once"
    );
    Ok(())
}

fn output_width(model: &ModelProto) -> Option<i64> {
    fixed_size(model.graph.as_ref()?.output.first()?, -1)
}

/// The metadata that a NeMo transducer's encoder lacks, as lines of TOML, worked out from the three
/// graphs. `None` for any other kind of model.
pub fn missing_metadata(
    [encoder, decoder, joiner]: [&ModelProto; 3],
    tokens: &str,
) -> Option<Vec<String>> {
    let features = encoder.graph.as_ref()?.input.first()?;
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
    if let Some(size) = fixed_size(features, 1) {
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

/// The product of all convolutions' strides along time.
fn subsampling_factor(encoder: &ModelProto) -> i64 {
    let nodes = encoder.graph.iter().flat_map(|graph| &graph.node);
    nodes
        .filter(|node| node.op_type() == "Conv")
        .flat_map(|node| &node.attribute)
        .filter(|attribute| attribute.name() == "strides")
        .filter_map(|strides| strides.ints.first())
        .fold(1, |factor, stride| factor.saturating_mul(*stride))
}
