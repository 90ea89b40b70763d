//! What each input of a language model gets for some tokens.

use anyhow::{Result, bail, ensure};

use super::past::{empty_past, is_state};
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

/// The tokens of one run of a model: the same number for each row.
pub struct TokenStep<'a> {
    /// Row by row.
    pub ids: &'a [i64],
    pub rows: usize,
    /// How many tokens of each row the model has in its past.
    pub cached: usize,
    /// How many of each row's last ids are padding.
    pub padding: usize,
}

impl TokenRow {
    /// For the first pass over the row.
    pub fn feeds(&self, source: &SampleFiles, inputs: &[InputSpec]) -> Result<Vec<Array>> {
        let step = TokenStep {
            ids: &self.ids,
            rows: 1,
            cached: 0,
            padding: self.padding,
        };
        let feeds = inputs.iter().map(|input| step.feed(source, input));
        feeds.collect()
    }
}

impl TokenStep<'_> {
    /// A past is always empty. Once there is one, it comes from the model itself.
    pub fn feed(&self, source: &SampleFiles, input: &InputSpec) -> Result<Array> {
        match source.values.get(&input.name) {
            Some(value) => value.array_for(input),
            None => self.feed_as(input, source.role_of(input)),
        }
    }

    fn feed_as(&self, input: &InputSpec, role: &str) -> Result<Array> {
        let length = self.ids.len() / self.rows;
        let total = self.cached + length;
        let rank = input.shape.len();
        let for_each_row = |row: Vec<i64>| match rank {
            1 => Array::from_ints(vec![row.len()], &row),
            _ => Array::from_ints(vec![self.rows, row.len()], &row.repeat(self.rows)),
        };
        let array = match role.strip_prefix("decoder_").unwrap_or(role) {
            "input_ids" if rank == 1 => Array::from_ints(vec![length], self.ids),
            "input_ids" => Array::from_ints(vec![self.rows, length], self.ids),
            "attention_mask" => {
                let mut mask = vec![1; total - self.padding];
                mask.resize(total, 0);
                for_each_row(mask)
            }
            "token_type_ids" => for_each_row(vec![0; length]),
            "position_ids" | "cache_position" => {
                for_each_row((self.cached as i64..total as i64).collect())
            }
            "use_cache_branch" => Array::from_ints(vec![1; rank], &[i64::from(self.cached > 0)]),
            // Zero means logits for every position.
            "num_logits_to_keep" | "logits_to_keep" => Array::from_ints(vec![1; rank], &[0]),
            state if is_state(state, input) => {
                let mut shape = input.smallest_shape();
                shape[0] = self.rows;
                let zeros = vec![0; shape.iter().product()];
                Array::from_ints(shape, &zeros)
            }
            past if past.starts_with("past") && rank > 2 => {
                let mut shape = empty_past(input)?;
                // GPT-2's own export stacks keys and values before the batch.
                if let Some(axis) = input.shape.iter().position(|size| *size < 0) {
                    shape[axis] *= self.rows;
                }
                Array::from_ints(shape, &[])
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

#[cfg(test)]
mod tests {
    use super::*;

    fn fed(role: &str, shape: &[i64]) -> Result<Array> {
        let input = InputSpec {
            name: role.to_owned(),
            shape: shape.to_vec(),
            ..InputSpec::default()
        };
        let step = TokenStep {
            ids: &[7, 8, 9],
            rows: 1,
            cached: 0,
            padding: 1,
        };
        step.feed_as(&input, role)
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
