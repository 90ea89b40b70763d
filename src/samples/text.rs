//! Feeds for a language model, made from a text file and a `tokenizer.json`.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use tokenizers::Tokenizer;

use super::array::Array;
use super::input::InputSpec;
use super::text_file;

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
    /// Rows of token ids, spread evenly over the text. A short text gives fewer.
    pub(super) fn read(self, text: &Path, tokenizer: &Path) -> Result<Vec<Vec<i64>>> {
        let tokenizer = read_tokenizer(tokenizer)?;
        let text_bytes = text_file::length(text)?;

        // Tokenizing takes a hundred times a text's size in memory, so of a long one only excerpts
        // are read.
        let stride = text_bytes / self.count;
        let excerpt_bytes = self.length * BYTES_PER_TOKEN;
        let mut rows = Vec::new();
        if stride <= excerpt_bytes {
            text_file::for_each_excerpt(text, std::iter::once(0..text_bytes), |whole| {
                rows = self.cut(&tokenizer, whole)?;
                Ok(())
            })?;
        } else {
            let one_row = Self { count: 1, ..self };
            let ranges = (0..self.count).map(|row| row * stride..row * stride + excerpt_bytes);
            text_file::for_each_excerpt(text, ranges, |excerpt| {
                rows.extend(one_row.cut(&tokenizer, excerpt)?);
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
        let ids: Vec<i64> = encoding.get_ids().iter().map(|id| i64::from(*id)).collect();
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

/// With its own padding and truncation turned off.
fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let not_a_tokenizer = |error| anyhow!("{} is not a tokenizer.json: {error}", path.display());
    let mut tokenizer = Tokenizer::from_bytes(fs_err::read(path)?).map_err(not_a_tokenizer)?;
    tokenizer
        .with_padding(None)
        .with_truncation(None)
        .map_err(not_a_tokenizer)?;
    Ok(tokenizer)
}

/// The row length that the input for token ids demands, if its shape is fixed.
pub fn fixed_length(token_input: &InputSpec) -> Option<usize> {
    let length = *token_input.shape.get(1)?;
    (length > 0).then_some(length as usize)
}

/// What the input that plays `role` gets for the first pass over a row.
pub fn feed(input: &InputSpec, role: &str, ids: &[i64]) -> Result<Array> {
    let length = ids.len();
    let rank = input.shape.len();
    let per_token = if rank == 1 {
        vec![length]
    } else {
        vec![1, length]
    };
    let array = match role.strip_prefix("decoder_").unwrap_or(role) {
        "input_ids" => Array::from_ints(per_token, ids),
        "attention_mask" => Array::from_ints(per_token, &vec![1; length]),
        "token_type_ids" => Array::from_ints(per_token, &vec![0; length]),
        "position_ids" | "cache_position" => {
            let positions: Vec<i64> = (0..length as i64).collect();
            Array::from_ints(per_token, &positions)
        }
        // Zero means no cache, and logits for every position.
        "use_cache_branch" | "num_logits_to_keep" | "logits_to_keep" => {
            Array::from_ints(vec![1; rank], &[0])
        }
        past if past.starts_with("past") && rank > 2 => Array::from_ints(empty_past(input)?, &[]),
        _ => bail!(
            "text cannot feed the input {input}; it gives {ROLES}\n  \
             `inputs = {{ INPUT = \"input_ids\" }}` maps other names, and a .npz file can feed anything"
        ),
    };
    ensure!(
        input.accepts(&array.shape),
        "a row of {length} tokens does not fit the input {input}"
    );
    Ok(array)
}

/// The shape of a past without tokens. The last free axis is its length, and any other is the batch.
fn empty_past(input: &InputSpec) -> Result<Vec<usize>> {
    let Some(length_axis @ 1..) = input.shape.iter().rposition(|size| *size < 0) else {
        bail!("the input {input} cannot be empty, so it needs samples from a .npz file");
    };
    let mut shape: Vec<usize> = input
        .shape
        .iter()
        .map(|size| usize::try_from(*size).unwrap_or(1))
        .collect();
    shape[length_axis] = 0;
    Ok(shape)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fed(role: &str, shape: &[i64]) -> Result<Array> {
        let input = InputSpec {
            name: role.to_owned(),
            shape: shape.to_vec(),
            ..InputSpec::default()
        };
        feed(&input, role, &[7, 8, 9])
    }

    #[test]
    fn each_role_gets_its_values() {
        for (role, expected) in [
            ("decoder_input_ids", [7.0, 8.0, 9.0]),
            ("attention_mask", [1.0, 1.0, 1.0]),
            ("position_ids", [0.0, 1.0, 2.0]),
        ] {
            let array = fed(role, &[-1, -1]).unwrap();
            let values: Vec<f64> = array.numbers().map(|number| number.real()).collect();
            assert_eq!(array.shape, [1, 3]);
            assert_eq!(values, expected);
        }
        assert!(fed("input_ids", &[1, 4]).is_err());
        assert!(fed("pixel_values", &[-1, -1]).is_err());
    }

    #[test]
    fn a_past_is_empty_along_its_last_free_axis() {
        let past = fed("past_key_values.0.key", &[-1, 4, -1, 64]).unwrap();
        assert_eq!(past.shape, [1, 4, 0, 64]);
        assert!(fed("past_key_values.0.key", &[-1, 4, 128, 64]).is_err());
    }
}
