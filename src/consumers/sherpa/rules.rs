//! What must hold between a model's metadata, its inputs and the files beside it.

use anyhow::{Result, bail, ensure};

use super::keys::{self, Keys, Kind, list, number};
use super::tokens::{TOKENS, read_tokens};
use crate::consumers::check::{CheckedFiles, metadata};
use crate::consumers::piper::{CONFIG_ENDING, Voice};
use crate::onnx::{ModelProto, fixed_size};

pub const VOICES: &str = "voices.bin";
/// Each has an entry for each stack of layers.
pub const ZIPFORMER_LISTS: &[&str] = &[
    "encoder_dims",
    "query_head_dims",
    "value_head_dims",
    "num_heads",
    "num_encoder_layers",
    "cnn_module_kernels",
    "left_context_len",
];
const BLANKS: [&str; 3] = ["<blk>", "<eps>", "<blank>"];
/// That of a vocoder which states none.
const VOCODER_RATE: i64 = 22050;

/// It runs once the required keys are known to be there.
pub type Rule = fn(&ModelProto, &CheckedFiles) -> Result<()>;

pub fn one_entry_for_each_stack(model: &ModelProto, _: &CheckedFiles) -> Result<()> {
    same_lengths(model, ZIPFORMER_LISTS)
}

pub fn a_token_for_each_language(encoder: &ModelProto, _: &CheckedFiles) -> Result<()> {
    if number(encoder, "is_multilingual")? == 0 {
        return Ok(());
    }
    let tokens = Keys(Kind::WholeList, &["all_language_tokens"]);
    let codes = Keys(Kind::Text, &["all_language_codes"]);
    keys::require(encoder, "encoder", &[&tokens, &codes])?;
    same_lengths(encoder, &["all_language_tokens", "all_language_codes"])
}

pub fn statistics_for_each_feature(model: &ModelProto, _: &CheckedFiles) -> Result<()> {
    same_lengths(model, &["neg_mean", "inv_stddev"])?;
    let input = model.graph.as_ref().and_then(|graph| graph.input.first());
    if let Some(features) = input.and_then(|input| fixed_size(input, 2)) {
        let count = list(model, "neg_mean").len();
        ensure!(
            count as i64 == features,
            "the metadata `neg_mean` has {count} entries, and the model takes {features} features"
        );
    }
    Ok(())
}

/// Of those that the model has.
fn same_lengths(model: &ModelProto, keys: &[&str]) -> Result<()> {
    let lengths = keys.iter().map(|key| (key, list(model, key).len()));
    let mut lengths = lengths.filter(|(_, length)| *length > 0);
    if let Some((first, expected)) = lengths.next()
        && let Some((key, length)) = lengths.find(|(_, length)| *length != expected)
    {
        bail!("the metadata `{key}` has {length} entries, and `{first}` has {expected}");
    }
    Ok(())
}

pub fn a_line_for_each_token(encoder: &ModelProto, files: &CheckedFiles) -> Result<()> {
    let count = read_tokens(files.file(TOKENS)?)?.len() as i64;
    let stated = number(encoder, "vocab_size")?;
    ensure!(
        count == stated,
        "tokens.txt has {count} symbols, but `vocab_size` is {stated}"
    );
    Ok(())
}

pub fn a_line_for_any_token(decoder: &ModelProto, files: &CheckedFiles) -> Result<()> {
    let count = read_tokens(files.file(TOKENS)?)?.len() as i64;
    let stated = number(decoder, "vocab_size")?;
    ensure!(
        count >= stated,
        "tokens.txt has only {count} symbols, and `vocab_size` is {stated}"
    );
    Ok(())
}

pub fn a_blank_token(_: &ModelProto, files: &CheckedFiles) -> Result<()> {
    let tokens = read_tokens(files.file(TOKENS)?)?;
    ensure!(
        tokens
            .iter()
            .any(|token| BLANKS.contains(&token.symbol.as_str())),
        "tokens.txt has no blank, which is `{}`",
        BLANKS.join("` or `")
    );
    Ok(())
}

pub fn a_style_for_each_speaker(model: &ModelProto, files: &CheckedFiles) -> Result<()> {
    let sizes: Vec<u32> = list(model, "style_dim")
        .iter()
        .flat_map(|size| size.parse())
        .collect();
    let [lengths, 1, width] = sizes[..] else {
        bail!(
            "the metadata `style_dim` must be three numbers with 1 in the middle, such as \"510,1,256\""
        );
    };
    let speakers = number(model, "n_speakers")?;
    let expected =
        i128::from(speakers) * i128::from(lengths) * i128::from(width) * size_of::<f32>() as i128;
    let bytes = files.file(VOICES)?.len();
    ensure!(
        bytes as i128 == expected,
        "{VOICES} has {bytes} bytes, but `n_speakers` and `style_dim` make {expected}"
    );
    Ok(())
}

pub fn the_rate_of_the_acoustic_model(vocoder: &ModelProto, files: &CheckedFiles) -> Result<()> {
    let own = number(vocoder, "sample_rate").unwrap_or(VOCODER_RATE);
    for result in &files.results {
        if let Ok(rate) = number(&result.model.outline, "sample_rate") {
            ensure!(
                rate == own,
                "its `sample_rate` is {own}, and that of {} is {rate}",
                result.label
            );
        }
    }
    Ok(())
}

/// By the comment, sherpa-onnx knows to feed three scales in one input.
pub fn piper_in_the_comment(model: &ModelProto, _: &CheckedFiles) -> Result<()> {
    let mut inputs = model.graph.iter().flat_map(|graph| &graph.input);
    let comment = metadata(model, "comment").unwrap_or_default();
    ensure!(
        !inputs.any(|input| input.name() == "scales")
            || comment.contains("piper")
            || comment.contains("coqui"),
        "the metadata `comment` of a Piper voice must contain `piper`"
    );
    Ok(())
}

pub fn one_character_for_each_phoneme(model: &ModelProto, files: &CheckedFiles) -> Result<()> {
    let is_piper = metadata(model, "comment").is_some_and(|comment| comment.contains("piper"));
    let has_lexicon =
        metadata(model, "has_g2pw") == Some("1") || metadata(model, "has_espeak") == Some("0");
    // Without the file, qbuild writes it.
    let Ok(tokens) = files.file(TOKENS) else {
        return Ok(());
    };
    if !is_piper || has_lexicon {
        return Ok(());
    }
    for token in read_tokens(tokens)? {
        ensure!(
            token.symbol.chars().count() == 1 || token.symbol == "<BLNK>",
            "tokens.txt has `{}`, and a Piper voice's symbols must be single characters; remove that line",
            token.symbol
        );
    }
    Ok(())
}

pub fn the_figures_of_the_voice(model: &ModelProto, files: &CheckedFiles) -> Result<()> {
    ensure!(
        files.sources.len() == 1,
        "a folder has one tokens.txt, so each voice needs a recipe of its own"
    );
    let voice = Voice::read(files.file(CONFIG_ENDING)?, CONFIG_ENDING)?;
    for (key, expected) in [
        ("sample_rate", voice.audio.sample_rate),
        ("n_speakers", voice.num_speakers),
    ] {
        let stated = number(model, key)?;
        ensure!(
            stated == i64::from(expected),
            "the metadata `{key}` is {stated}, and the voice's {CONFIG_ENDING} says {expected}"
        );
    }
    Ok(())
}
