//! What sherpa-onnx would abort on when it loads a NeMo transducer.

use anyhow::{Context, Result, bail, ensure};

use crate::onnx::{ModelProto, fixed_size};

pub const ENCODER: &str = "encoder";
pub const DECODER: &str = "decoder";
pub const JOINER: &str = "joiner";
pub const TOKENS: &str = "tokens.txt";

const NUMBERS: [&str; 4] = [
    "vocab_size",
    "subsampling_factor",
    "pred_rnn_layers",
    "pred_hidden",
];
const MODEL_TYPES: [&str; 2] = ["EncDecRNNTBPEModel", "EncDecHybridRNNTCTCBPEModel"];

/// Returns warnings.
pub fn check(encoder: &ModelProto, joiner: &ModelProto, tokens: &[u8]) -> Result<Vec<String>> {
    let entry = |key: &str| {
        encoder
            .metadata_props
            .iter()
            .find(|entry| entry.key() == key)
            .map(|entry| entry.value())
    };
    let missing: Vec<&str> = NUMBERS
        .into_iter()
        .chain(["model_type"])
        .filter(|key| entry(key).is_none())
        .collect();
    ensure!(
        missing.is_empty(),
        "the encoder's metadata lacks `{}`; set it in [vars.metadata]",
        missing.join("`, `")
    );
    let number = |key: &str| {
        let text = entry(key).unwrap_or_default();
        let number = text.parse::<u32>().ok().filter(|number| *number > 0);
        number.with_context(|| {
            format!("the metadata `{key}` is `{text}`, not a positive whole number")
        })
    };
    NUMBERS
        .into_iter()
        .try_for_each(|key| number(key).map(drop))?;
    let model_type = entry("model_type").unwrap_or_default();
    ensure!(
        MODEL_TYPES.contains(&model_type),
        "the metadata `model_type` is `{model_type}`, not {}",
        MODEL_TYPES.join(" or ")
    );

    let vocabulary = i64::from(number("vocab_size")?);
    check_tokens(tokens, vocabulary)?;
    let width = output_width(joiner)
        .context("the last dimension of the joiner's output must be a fixed number")?;
    match (
        entry("url").is_some_and(|url| url.contains("tdt")),
        width - vocabulary - 1,
    ) {
        (true, 1..) | (false, 0) => {}
        (false, durations @ 1..) => bail!(
            "the joiner has {width} outputs, {durations} more than `vocab_size` and the blank; \
             a TDT model needs `tdt` in the metadata `url`"
        ),
        (true, 0) => bail!(
            "the metadata `url` says `tdt`, but the joiner's {width} outputs leave none for durations"
        ),
        _ => bail!(
            "the joiner has {width} outputs, too few for `vocab_size` {vocabulary} and the blank"
        ),
    }
    let unstated = ["feat_dim", "normalize_type"]
        .into_iter()
        .filter(|key| entry(key).is_none());
    Ok(unstated
        .map(|key| format!("the encoder's metadata has no `{key}`, so sherpa-onnx computes features with its default"))
        .collect())
}

fn check_tokens(tokens: &[u8], vocabulary: i64) -> Result<()> {
    let text = str::from_utf8(tokens).context("tokens.txt is not UTF-8 text")?;
    let (mut ids, mut last) = (Vec::new(), None);
    for (index, line) in text
        .lines()
        .enumerate()
        .filter(|(_, line)| !line.trim_ascii().is_empty())
    {
        // The symbol for a space leaves only its id.
        let words: Vec<&str> = line.split_ascii_whitespace().collect();
        let id = words
            .last()
            .and_then(|id| id.parse::<i64>().ok())
            .filter(|_| words.len() <= 2);
        ids.push(id.with_context(|| {
            format!(
                "line {} of tokens.txt is `{line}`, not a symbol and its id",
                index + 1
            )
        })?);
        last = ids.last().map(|id| (words[0], *id));
    }
    let lines = ids.len() as i64;
    ensure!(
        lines == vocabulary + 1,
        "tokens.txt has {lines} symbols, but `vocab_size` {vocabulary} and the blank make {}",
        vocabulary + 1
    );
    ensure!(
        last == Some(("<blk>", vocabulary)),
        "the last line of tokens.txt must be `<blk> {vocabulary}`"
    );
    ids.sort_unstable();
    ensure!(
        ids.into_iter().eq(0..lines),
        "tokens.txt must use each id from 0 to {vocabulary} once"
    );
    Ok(())
}

fn output_width(model: &ModelProto) -> Option<i64> {
    fixed_size(model.graph.as_ref()?.output.first()?, -1)
}

/// The metadata that a NeMo transducer's encoder lacks, as lines of TOML, worked out from the three graphs.
/// `None` for any other kind of model.
pub fn missing_metadata(
    [encoder, decoder, joiner]: [&ModelProto; 3],
    tokens: &str,
) -> Option<Vec<String>> {
    let (graph, states) = (
        encoder.graph.as_ref()?,
        decoder.graph.as_ref()?.input.get(2)?,
    );
    let vocabulary = tokens
        .lines()
        .filter(|line| !line.trim_ascii().is_empty())
        .count() as i64
        - 1;
    let convolutions = graph
        .node
        .iter()
        .filter(|node| node.op_type() == "Conv")
        .flat_map(|node| &node.attribute);
    let strides = convolutions
        .filter(|attribute| attribute.name() == "strides")
        .filter_map(|strides| strides.ints.first());
    let subsampling = strides.fold(1i64, |factor, stride| factor.saturating_mul(*stride));
    let entries = [
        Some(("vocab_size", vocabulary.to_string())),
        Some(("pred_rnn_layers", fixed_size(states, 0)?.to_string())),
        Some(("pred_hidden", fixed_size(states, 2)?.to_string())),
        Some(("subsampling_factor", subsampling.to_string())),
        fixed_size(graph.input.first()?, 1).map(|size| ("feat_dim", size.to_string())),
        Some(("model_type", format!("{:?}", MODEL_TYPES[0]))),
        Some((
            "normalize_type",
            "\"per_feature\"  # A guess: see `preprocessor.normalize` in the NeMo config."
                .to_owned(),
        )),
        (output_width(joiner)? > vocabulary + 1).then(|| {
            (
                "url",
                "\"tdt\"  # sherpa-onnx knows a TDT model by this word.".to_owned(),
            )
        }),
    ];
    let is_missing = |(key, _): &(&str, String)| {
        encoder
            .metadata_props
            .iter()
            .all(|entry| entry.key() != *key)
    };
    Some(
        entries
            .into_iter()
            .flatten()
            .filter(is_missing)
            .map(|(key, value)| format!("{key} = {value}"))
            .collect(),
    )
}
