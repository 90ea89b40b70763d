//! Reads a `tokenizer.json`.

use anyhow::{Context, Result, anyhow};
use tokenizers::{Encoding, Tokenizer};

use crate::samples::source::{SampleFile, SampleFiles, SideFile};

/// What pads a row, by the names that tokenizers give it, if the file itself does not say.
const PAD_TOKENS: [&str; 5] = ["[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>"];

pub struct TokenizerFile {
    /// With its own padding and truncation turned off.
    pub tokenizer: Tokenizer,
    pub pad_id: i64,
}

pub(super) fn tokenizer_of(source: &SampleFiles) -> Result<TokenizerFile> {
    let file = source.side_files.get(&SideFile::Tokenizer);
    read_tokenizer(file.context("the model takes no strings, and no tokenizer.json lies beside it; give the samples a `tokenizer`")?)
}

pub fn read_tokenizer(file: &SampleFile) -> Result<TokenizerFile> {
    let not_a_tokenizer = |error| anyhow!("{} is not a tokenizer.json: {error}", file.shown);
    let mut tokenizer =
        Tokenizer::from_bytes(fs_err::read(&file.path)?).map_err(not_a_tokenizer)?;
    let pad_id = match tokenizer.get_padding() {
        Some(padding) => Some(padding.pad_id),
        None => PAD_TOKENS
            .iter()
            .find_map(|token| tokenizer.token_to_id(token)),
    };
    tokenizer
        .with_padding(None)
        .with_truncation(None)
        .map_err(not_a_tokenizer)?;
    Ok(TokenizerFile {
        tokenizer,
        pad_id: pad_id.unwrap_or(0).into(),
    })
}

pub(super) fn ids_of(encoding: &Encoding) -> Vec<i64> {
    encoding.get_ids().iter().map(|id| i64::from(*id)).collect()
}
