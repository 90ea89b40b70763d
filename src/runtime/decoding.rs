//! The feeds of a decoder's next step. Its inputs are known by the names that exporters give them.

use anyhow::Result;

use super::feed::Feed;
use super::tensor::{Tensor, named};
use crate::kernels::distance::argmax;
use crate::samples::InputSpec;

/// What an input becomes from one step to the next.
enum NextValue {
    /// The output of this name.
    Present(String),
    /// The fp32 model's choice.
    Token,
    LongerMask,
    NextPosition,
    True,
    /// It has something for each new token, so the last token's part is kept.
    LastToken,
    Same,
}

pub struct Decoder {
    inputs: Vec<(InputSpec, NextValue)>,
}

/// Whether an output is only there to be a later step's past.
pub fn is_present(output: &str) -> bool {
    output.starts_with("present")
}

/// The names that the output may have which becomes the input `past` of the next step.
pub fn present_names(past: &str) -> [String; 2] {
    let rest = past.strip_prefix("past").unwrap_or(past);
    let short = rest.strip_prefix("_key_values").unwrap_or(rest);
    [format!("present{short}"), format!("present{rest}")]
}

impl Decoder {
    /// `None` unless one of the outputs of a first step comes back as a past.
    pub fn of(inputs: &[InputSpec], outputs: &[Tensor]) -> Option<Self> {
        let mut decoder = Self { inputs: Vec::new() };
        let mut has_past = false;
        for input in inputs {
            let next = next_value(input, outputs);
            has_past |= matches!(next, NextValue::Present(_));
            decoder.inputs.push((input.clone(), next));
        }
        has_past.then_some(decoder)
    }

    /// The next feeds of the model that made `outputs` from `feeds`. Its tokens are those that the fp32 model's
    /// `reference` outputs choose, so that both read the same text. `None` if an input cannot take its next value.
    pub fn next_feeds(
        &self,
        feeds: &[Tensor],
        outputs: &[Tensor],
        reference: &[Tensor],
    ) -> Result<Option<Vec<Tensor>>> {
        let mut next_feeds = Vec::new();
        for (input, next) in &self.inputs {
            let Some(fed) = named(feeds, &input.name) else {
                return Ok(None);
            };
            let tensor = match next {
                NextValue::Present(output) => match named(outputs, output) {
                    // After its first step, a merged decoder returns nothing for the encoder's keys.
                    Some(present) if present.element_count() == 0 => fed.clone(),
                    Some(present) => present.renamed(&input.name),
                    None => return Ok(None),
                },
                NextValue::Same => fed.clone(),
                _ if fed.element_count() == 0 => return Ok(None),
                NextValue::True => {
                    like(fed, &fed.shape).with_reals(&vec![1.0; fed.element_count()])?
                }
                NextValue::Token => next_tokens(fed, reference)?,
                NextValue::LongerMask => longer_mask(fed)?,
                NextValue::NextPosition => last_along(fed, fed.shape.len().saturating_sub(1), 1.0)?,
                NextValue::LastToken => last_along(fed, 1, 0.0)?,
            };
            if !input.accepts(&tensor.shape) {
                return Ok(None);
            }
            next_feeds.push(tensor);
        }
        Ok(Some(next_feeds))
    }
}

fn next_value(input: &InputSpec, outputs: &[Tensor]) -> NextValue {
    let name = input.name.as_str();
    if name.starts_with("past") {
        let mut presents = present_names(name).into_iter();
        let present = presents.find(|output| named(outputs, output).is_some());
        return present.map_or(NextValue::Same, NextValue::Present);
    }
    let rank = input.shape.len();
    if name.starts_with("encoder") {
        NextValue::Same
    } else if name == "use_cache_branch" {
        NextValue::True
    } else if name.contains("mask") && rank == 2 {
        NextValue::LongerMask
    } else if name.contains("position") {
        NextValue::NextPosition
    } else if rank == 2 && (name.ends_with("input_ids") || matches!(name, "ids" | "tokens")) {
        NextValue::Token
    } else if rank >= 2 && matches!(name, "token_type_ids" | "inputs_embeds") {
        NextValue::LastToken
    } else {
        NextValue::Same
    }
}

fn like<'a>(tensor: &'a Tensor, shape: &'a [usize]) -> Feed<'a> {
    Feed {
        name: &tensor.name,
        element: tensor.element,
        shape,
    }
}

/// The likeliest token for each row. A model without logits gets its last token again.
fn next_tokens(fed: &Tensor, reference: &[Tensor]) -> Result<Tensor> {
    let batch = fed.shape[0];
    let is_logits = |output: &&Tensor| {
        output.name.ends_with("logits")
            && output.shape.len() > 1
            && output.shape[0] == batch
            && output.element_count() > 0
    };
    let Some(logits) = reference.iter().find(is_logits) else {
        return last_along(fed, 1, 0.0);
    };
    let vocabulary = logits.shape[logits.shape.len() - 1];
    let mut tokens = Vec::new();
    for row in logits.numbers().chunks(logits.element_count() / batch) {
        tokens.push(argmax(&row[row.len() - vocabulary..]) as f64);
    }
    like(fed, &[batch, 1]).with_reals(&tokens)
}

fn longer_mask(mask: &Tensor) -> Result<Tensor> {
    let (batch, length) = (mask.shape[0], mask.shape[1]);
    let mut values = Vec::new();
    for row in mask.numbers().chunks(length) {
        values.extend(row);
        values.push(1.0);
    }
    like(mask, &[batch, length + 1]).with_reals(&values)
}

/// The last entry along an axis, plus `offset`.
fn last_along(tensor: &Tensor, axis: usize, offset: f64) -> Result<Tensor> {
    let entry_size: usize = tensor.shape.iter().skip(axis + 1).product();
    let row_size: usize = tensor.shape.iter().skip(axis).product();
    let mut values = Vec::new();
    for row in tensor.numbers().chunks(row_size) {
        let last = &row[row_size - entry_size..];
        values.extend(last.iter().map(|value| value + offset));
    }
    let mut shape = tensor.shape.clone();
    if let Some(size) = shape.get_mut(axis) {
        *size = 1;
    }
    like(tensor, &shape).with_reals(&values)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::onnx::DataType;

    fn tensor(name: &str, shape: &[usize], values: &[f64]) -> Tensor {
        let element = DataType::Double;
        Tensor::new(name, element, shape.to_vec(), values)
    }

    fn any_size(feed: &Tensor) -> InputSpec {
        InputSpec {
            name: feed.name.clone(),
            shape: vec![-1; feed.shape.len()],
            ..InputSpec::default()
        }
    }

    #[test]
    fn a_step_takes_its_own_past_and_the_fp32_models_token() {
        let feeds = [
            tensor("input_ids", &[1, 2], &[7.0, 8.0]),
            tensor("attention_mask", &[1, 2], &[0.0, 1.0]),
            tensor("position_ids", &[1, 2], &[0.0, 1.0]),
            tensor("encoder_attention_mask", &[1, 1], &[1.0]),
            tensor("use_cache_branch", &[1], &[0.0]),
            tensor("past_key_values.0.key", &[1, 0], &[]),
            tensor("past_key_values.0.encoder.key", &[1, 1], &[4.0]),
        ];
        let outputs = [
            tensor("logits", &[1, 2, 3], &[0.0, 0.0, 0.0, 9.0, 0.0, 0.0]),
            tensor("present.0.key", &[1, 2], &[5.0, 6.0]),
            tensor("present.0.encoder.key", &[0, 1], &[]),
        ];
        let reference = [tensor("logits", &[1, 2, 3], &[9., 0., 0., 0., 0., 1.])];
        let mut inputs: Vec<InputSpec> = feeds.iter().map(any_size).collect();
        let decoder = Decoder::of(&inputs, &outputs).unwrap();
        let next = decoder.next_feeds(&feeds, &outputs, &reference).unwrap();
        let values: Vec<Vec<f64>> = next.unwrap().iter().map(Tensor::numbers).collect();
        let expected: [&[f64]; 7] = [&[2.], &[0., 1., 1.], &[2.], &[1.], &[1.], &[5., 6.], &[4.]];
        assert_eq!(values, expected);

        inputs[0].shape = vec![1, 2];
        let fixed = Decoder::of(&inputs, &outputs).unwrap();
        let next = fixed.next_feeds(&feeds, &outputs, &reference).unwrap();
        assert!(next.is_none());
        assert!(Decoder::of(&inputs, &outputs[..1]).is_none());
    }
}
