//! Feeds for a language model, made from a text file and a `tokenizer.json`.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use tokenizers::Tokenizer;

use super::npy::Array;
use super::session::InputSpec;

/// Enough text for one token in any language, on average.
const BYTES_PER_TOKEN: usize = 16;
const ROLES: &str =
    "input_ids, attention_mask, token_type_ids, position_ids and empty past key values";

/// How a text is cut into samples.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TextRows {
    /// The tokens of one sample, special ones included.
    pub length: usize,
    pub count: usize,
}

impl TextRows {
    /// TextRows of token ids, spread evenly over the text. A short text gives fewer.
    pub(super) fn read(self, text: &Path, tokenizer: &Path) -> Result<Vec<Vec<i64>>> {
        let not_a_tokenizer =
            |error| anyhow!("{} is not a tokenizer.json: {error}", tokenizer.display());
        let mut tokenizer =
            Tokenizer::from_bytes(fs_err::read(tokenizer)?).map_err(not_a_tokenizer)?;
        tokenizer
            .with_padding(None)
            .with_truncation(None)
            .map_err(not_a_tokenizer)?;
        let text = String::from_utf8(fs_err::read(text)?).context("it is not UTF-8 text")?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        // Tokenizing takes a hundred times a text's size in memory, so of a long one only excerpts are read.
        let (stride, size) = (text.len() / self.count, self.length * BYTES_PER_TOKEN);
        let rows: Vec<Vec<i64>> = if stride <= size {
            self.cut(&tokenizer, &text)?
        } else {
            let excerpt = |start| {
                &text[text.floor_char_boundary(start)..text.floor_char_boundary(start + size)]
            };
            let rows = (0..self.count)
                .map(|row| Self { count: 1, ..self }.cut(&tokenizer, excerpt(row * stride)));
            rows.collect::<Result<Vec<_>>>()?.concat()
        };
        ensure!(!rows.is_empty(), "it has no text");
        // A model with fixed shapes takes no short row.
        let longest = rows.iter().map(Vec::len).max();
        Ok(rows
            .into_iter()
            .filter(|row| Some(row.len()) == longest)
            .collect())
    }

    /// Each row gets the special tokens that the tokenizer puts around the whole text.
    fn cut(self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<Vec<i64>>> {
        let encoding = tokenizer
            .encode(text, true)
            .map_err(|error| anyhow!("cannot tokenize it: {error}"))?;
        let ids: Vec<i64> = encoding.get_ids().iter().map(|id| i64::from(*id)).collect();
        let is_added = encoding.get_special_tokens_mask();
        let Some(start) = is_added.iter().position(|added| *added == 0) else {
            return Ok(Vec::new());
        };
        let end = is_added
            .iter()
            .rposition(|added| *added == 0)
            .map_or(start, |last| last + 1);
        let room = self.length.saturating_sub(ids.len() - (end - start));
        ensure!(
            room > 0,
            "a `length` of {} leaves no room beside the special tokens",
            self.length
        );
        let windows: Vec<&[i64]> = ids[start..end]
            .chunks_exact(room.min(end - start))
            .collect();
        let count = self.count.min(windows.len());
        Ok((0..count)
            .map(|row| {
                [
                    &ids[..start],
                    windows[row * windows.len() / count],
                    &ids[end..],
                ]
                .concat()
            })
            .collect())
    }
}

/// The row length that a model with fixed shapes demands.
pub(super) fn fixed_length(inputs: &[(&InputSpec, &str)]) -> Option<usize> {
    let (ids, _) = inputs.iter().find(|(_, role)| *role == "input_ids")?;
    usize::try_from(*ids.shape.get(1)?)
        .ok()
        .filter(|length| *length > 0)
}

/// What the input that plays `role` gets for the first pass over a row.
pub(super) fn feed(input: &InputSpec, role: &str, ids: &[i64]) -> Result<Array> {
    let length = ids.len();
    let per_token = if input.shape.len() == 1 {
        vec![length]
    } else {
        vec![1, length]
    };
    let (shape, values) = match role.strip_prefix("decoder_").unwrap_or(role) {
        "input_ids" => (per_token, ids.to_vec()),
        "attention_mask" => (per_token, vec![1; length]),
        "token_type_ids" => (per_token, vec![0; length]),
        "position_ids" | "cache_position" => (per_token, (0..length as i64).collect()),
        "use_cache_branch" | "num_logits_to_keep" | "logits_to_keep" => {
            (vec![1; input.shape.len()], vec![0])
        }
        past if past.starts_with("past") && input.shape.len() > 2 => {
            (empty_past(input)?, Vec::new())
        }
        _ => bail!(
            "text cannot feed the input {input}; it gives {ROLES}\n  \
             `inputs = {{ INPUT = \"input_ids\" }}` maps other names, and a .npz file can feed anything"
        ),
    };
    ensure!(
        input.accepts(&shape),
        "a row of {length} tokens does not fit the input {input}"
    );
    Ok(Array::from_ints(shape, &values))
}

/// The last free axis is the past's length, and any other is the batch.
fn empty_past(input: &InputSpec) -> Result<Vec<usize>> {
    let mut shape: Vec<usize> = input
        .shape
        .iter()
        .map(|size| usize::try_from(*size).unwrap_or(1))
        .collect();
    let time = input
        .shape
        .iter()
        .rposition(|size| *size < 0)
        .filter(|axis| *axis > 0);
    shape[time.with_context(|| {
        format!("the input {input} cannot be empty, so it needs samples from a .npz file")
    })?] = 0;
    Ok(shape)
}
