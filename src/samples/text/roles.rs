//! What each input of a language model gets for one row of tokens.

use anyhow::{Result, bail, ensure};

use crate::samples::array::Array;
use crate::samples::input::InputSpec;
use crate::samples::source::SampleFiles;

const ROLES: &str =
    "input_ids, attention_mask, token_type_ids, position_ids and empty past key values";

pub struct TokenRow {
    pub ids: Vec<i64>,
    /// How many of the last ids are padding.
    pub padding: usize,
}

/// The row length that the input for token ids demands, if its shape is fixed.
pub fn fixed_length(source: &SampleFiles, inputs: &[InputSpec]) -> Option<usize> {
    let token_input = inputs
        .iter()
        .find(|input| source.role_of(input) == "input_ids")?;
    token_input.fixed_size(1)
}

impl TokenRow {
    pub fn feeds(&self, source: &SampleFiles, inputs: &[InputSpec]) -> Result<Vec<Array>> {
        let feeds = inputs
            .iter()
            .map(|input| self.feed(input, source.role_of(input)));
        feeds.collect()
    }

    /// What the input that plays `role` gets for the first pass over the row.
    fn feed(&self, input: &InputSpec, role: &str) -> Result<Array> {
        let length = self.ids.len();
        let rank = input.shape.len();
        let per_token = if rank == 1 {
            vec![length]
        } else {
            vec![1, length]
        };
        let array = match role.strip_prefix("decoder_").unwrap_or(role) {
            "input_ids" => Array::from_ints(per_token, &self.ids),
            "attention_mask" => {
                let mut mask = vec![1; length - self.padding];
                mask.resize(length, 0);
                Array::from_ints(per_token, &mask)
            }
            "token_type_ids" => Array::from_ints(per_token, &vec![0; length]),
            "position_ids" | "cache_position" => {
                let positions: Vec<i64> = (0..length as i64).collect();
                Array::from_ints(per_token, &positions)
            }
            // Zero means no cache, and logits for every position.
            "use_cache_branch" | "num_logits_to_keep" | "logits_to_keep" => {
                Array::from_ints(vec![1; rank], &[0])
            }
            past if past.starts_with("past") && rank > 2 => {
                Array::from_ints(empty_past(input)?, &[])
            }
            encoded if encoded.starts_with("encoder") => bail!(
                "text cannot feed the input {input}; add `encoder = \"MODEL\"` to run the encoder on it first"
            ),
            _ => bail!(
                "text cannot feed the input {input}; it gives {ROLES}\n  \
                 `inputs = {{ INPUT = \"input_ids\" }}` maps other names, and a .npz file can feed anything"
            ),
        };
        ensure!(
            input.accepts_row(&array.shape),
            "a row of {length} tokens does not fit the input {input}"
        );
        Ok(array)
    }
}

pub fn is_past(input: &InputSpec) -> bool {
    // The past values of a time series model are its data, and have three axes at most.
    let is_cache = input.shape.len() > 3 || input.name.starts_with("past_key");
    input.name.starts_with("past") && is_cache
}

/// The shape of a past without tokens. The last free axis is its length, and any other is the batch.
pub fn empty_past(input: &InputSpec) -> Result<Vec<usize>> {
    let Some(length_axis @ 1..) = input.shape.iter().rposition(|size| *size < 0) else {
        bail!("the input {input} cannot be empty, so it needs samples from a .npz file");
    };
    let mut shape = input.smallest_shape();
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
        let row = TokenRow {
            ids: vec![7, 8, 9],
            padding: 1,
        };
        row.feed(&input, role)
    }

    #[test]
    fn each_role_gets_its_values() {
        for (role, expected) in [
            ("decoder_input_ids", [7.0, 8.0, 9.0]),
            ("attention_mask", [1.0, 1.0, 0.0]),
            ("position_ids", [0.0, 1.0, 2.0]),
        ] {
            let array = fed(role, &[-1, -1]).unwrap();
            assert_eq!(array.shape, [1, 3]);
            assert_eq!(array.reals(), expected);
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
