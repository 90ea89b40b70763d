//! Rows of tokens that are cut from a running text.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use tokenizers::Tokenizer;

use super::file as text_file;
use super::options::TextRows;
use super::roles::{TokenRow, fixed_length};
use super::tokenizer::{ids_of, tokenizer_of};
use crate::samples::input::InputSpec;
use crate::samples::sample::{Sample, VisitSample};
use crate::samples::source::SampleFiles;

/// Enough text for one token in any language, on average.
const BYTES_PER_TOKEN: usize = 16;

pub fn for_each_excerpt(
    source: &SampleFiles,
    mut rows: TextRows,
    inputs: &[InputSpec],
    visit: VisitSample,
) -> Result<()> {
    if let Some(length) = fixed_length(source, inputs) {
        rows.length = length;
    }
    let file = &source.files[0];
    let excerpts = rows.read(&file.path, &tokenizer_of(source)?.tokenizer)?;
    for (index, ids) in excerpts.into_iter().enumerate() {
        let row = TokenRow { ids, padding: 0 };
        visit(Sample {
            inputs: row.feeds(source, inputs)?,
            labels: None,
            batch_share: 1.0,
            origin: format!("{}, row {index}", file.shown),
        })?;
    }
    Ok(())
}

impl TextRows {
    /// Rows of token ids, spread evenly over the text. A short text gives fewer.
    fn read(self, text: &Path, tokenizer: &Tokenizer) -> Result<Vec<Vec<i64>>> {
        let text_bytes = text_file::length(text)?;

        // Tokenizing takes a hundred times a text's size in memory, so of a long one only excerpts
        // are read.
        let stride = text_bytes / self.count;
        let excerpt_bytes = self.length * BYTES_PER_TOKEN;
        let mut rows = Vec::new();
        if stride <= excerpt_bytes {
            text_file::for_each_excerpt(text, std::iter::once(0..text_bytes), |whole| {
                rows = self.cut(tokenizer, whole)?;
                Ok(())
            })?;
        } else {
            let one_row = Self { count: 1, ..self };
            let ranges = (0..self.count).map(|row| row * stride..row * stride + excerpt_bytes);
            text_file::for_each_excerpt(text, ranges, |excerpt| {
                rows.extend(one_row.cut(tokenizer, excerpt)?);
                Ok(())
            })?;
        }

        // A model with fixed shapes takes no short row.
        let longest = rows.iter().map(Vec::len).max().context("it has no text")?;
        rows.retain(|row| row.len() == longest);
        Ok(rows)
    }

    /// Each row gets the special tokens that the tokenizer puts around the whole text.
    fn cut(self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<Vec<i64>>> {
        let encoding = tokenizer
            .encode(text, true)
            .map_err(|error| anyhow!("cannot tokenize it: {error}"))?;
        let ids = ids_of(&encoding);
        let special = encoding.get_special_tokens_mask();
        let Some(first) = special.iter().position(|flag| *flag == 0) else {
            return Ok(Vec::new());
        };
        let last = special.iter().rposition(|flag| *flag == 0).unwrap_or(first);
        let opening = &ids[..first];
        let body = &ids[first..=last];
        let closing = &ids[last + 1..];

        let room = self.length.saturating_sub(opening.len() + closing.len());
        ensure!(
            room > 0,
            "a `length` of {} leaves no room beside the special tokens",
            self.length
        );
        let windows: Vec<&[i64]> = body.chunks_exact(room.min(body.len())).collect();
        let count = self.count.min(windows.len());
        Ok((0..count)
            .map(|row| [opening, windows[row * windows.len() / count], closing].concat())
            .collect())
    }
}
