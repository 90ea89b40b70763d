//! Greedy decoding with a transformer's decoder, as Optimum exports it for Whisper, T5 and their like.

use anyhow::{Context, Result, bail};

use super::generation::Generation;
use super::parts::PartRole;
use super::steps::{Encoded, PartRunner, last_scores};
use crate::kernels::distance::argmax;
use crate::runtime::{Feed, Tensor, is_present, named, present_names};
use crate::samples::{InputSpec, empty_past};

/// What a step's feeds are made of.
struct DecoderState<'a> {
    encoded: &'a Encoded,
    tokens: Vec<usize>,
    /// How many of the tokens the presents cover.
    cached: usize,
    presents: Vec<Tensor>,
}

/// The tokens after the prompt, without the last one that ends them.
pub fn decode(
    parts: &mut PartRunner,
    encoded: &Encoded,
    generation: &Generation,
) -> Result<Vec<usize>> {
    let mut state = DecoderState::new(encoded, generation.prompt.clone());
    if !generation.languages.is_empty() {
        let language = detect_language(parts, encoded, generation)?;
        state.tokens.insert(1, language);
    }
    let prompt_length = state.tokens.len();
    let later_part = if parts.has(PartRole::CachedDecoder) {
        PartRole::CachedDecoder
    } else {
        PartRole::Decoder
    };
    let has_past = parts
        .inputs(later_part)
        .iter()
        .any(|input| input.name.starts_with("past"));

    for step in 0..generation.max_tokens {
        let part = if step == 0 {
            PartRole::Decoder
        } else {
            later_part
        };
        let outputs = parts.run(part, &state.feeds(parts.inputs(part))?)?;
        let mut scores = scores_in(&outputs)?;
        suppress(&mut scores, &generation.suppressed);
        if step == 0 {
            suppress(&mut scores, &generation.suppressed_at_first);
        }
        let token = argmax(&scores);
        if generation.end_tokens.contains(&token) {
            break;
        }
        if has_past {
            state.keep_presents(outputs);
        }
        state.tokens.push(token);
    }
    Ok(state.tokens.split_off(prompt_length))
}

fn detect_language(
    parts: &mut PartRunner,
    encoded: &Encoded,
    generation: &Generation,
) -> Result<usize> {
    let state = DecoderState::new(encoded, vec![generation.prompt[0]]);
    let feeds = state.feeds(parts.inputs(PartRole::Decoder))?;
    let scores = scores_in(&parts.run_unobserved(PartRole::Decoder, &feeds)?)?;
    let score_of = |token: &usize| scores.get(*token).copied().unwrap_or(f64::NEG_INFINITY);
    let languages = &generation.languages;
    Ok(languages[argmax(&Vec::from_iter(languages.iter().map(score_of)))])
}

fn scores_in(outputs: &[Tensor]) -> Result<Vec<f64>> {
    let logits = named(outputs, "logits").or(outputs.first());
    last_scores(logits.context("the decoder has no output")?)
}

fn suppress(scores: &mut [f64], tokens: &[usize]) {
    for token in tokens {
        if let Some(score) = scores.get_mut(*token) {
            *score = f64::NEG_INFINITY;
        }
    }
}

impl<'a> DecoderState<'a> {
    fn new(encoded: &'a Encoded, tokens: Vec<usize>) -> Self {
        Self {
            encoded,
            tokens,
            cached: 0,
            presents: Vec::new(),
        }
    }

    fn keep_presents(&mut self, outputs: Vec<Tensor>) {
        for output in outputs {
            // The keys of the encoder's states are made once. Later steps return nothing for them, or a stand-in.
            let is_settled = self.cached > 0 && output.name.contains("encoder");
            if is_present(&output.name) && !is_settled {
                self.presents.retain(|present| present.name != output.name);
                self.presents.push(output);
            }
        }
        self.cached = self.tokens.len();
    }

    fn feeds(&self, inputs: &[InputSpec]) -> Result<Vec<Tensor>> {
        // Beside `decoder_input_ids`, a plain `attention_mask` is the encoder's.
        let has_prefixes = inputs.iter().any(|input| input.name == "decoder_input_ids");
        let mut feeds = Vec::new();
        for input in inputs {
            let role = match input.name.as_str() {
                "attention_mask" if has_prefixes => "encoder_attention_mask",
                name => name.strip_prefix("decoder_").unwrap_or(name),
            };
            feeds.push(self.feed(input, role)?);
        }
        Ok(feeds)
    }

    fn feed(&self, input: &InputSpec, role: &str) -> Result<Tensor> {
        let new_tokens = &self.tokens[self.cached..];
        let states = self.encoded.states()?;
        let per_token = match input.shape.len() {
            1 => vec![new_tokens.len()],
            _ => vec![1, new_tokens.len()],
        };
        match role {
            "input_ids" => {
                Feed::of(input, &per_token).with_ints(new_tokens.iter().map(|token| *token as i64))
            }
            "position_ids" | "cache_position" => {
                Feed::of(input, &per_token).with_ints(self.cached as i64..self.tokens.len() as i64)
            }
            "attention_mask" => Feed::of(input, &[1, self.tokens.len()]).filled_with(1),
            "use_cache_branch" => {
                Feed::of(input, &input.smallest_shape()).filled_with(i64::from(self.cached > 0))
            }
            "encoder_hidden_states" | "encoder_outputs" => Ok(states.renamed(&input.name)),
            "encoder_attention_mask" => {
                let shape = [1, states.shape[1]];
                match named(&self.encoded.feeds, "attention_mask") {
                    Some(mask) if mask.shape == shape => {
                        Feed::of(input, &shape).with_reals(&mask.numbers())
                    }
                    _ => Feed::of(input, &shape).filled_with(1),
                }
            }
            past if past.starts_with("past") && self.cached == 0 => {
                Feed::of(input, &empty_past(input)?).filled_with(0)
            }
            past if past.starts_with("past") => {
                let present = present_names(past)
                    .iter()
                    .find_map(|name| named(&self.presents, name));
                let present = present
                    .with_context(|| format!("no step of the decoder returns its `{past}`"))?;
                Ok(present.renamed(&input.name))
            }
            _ => match named(&self.encoded.outputs, &input.name) {
                Some(output) => Ok(output.clone()),
                None => bail!("decoding has nothing for the decoder's input {input}"),
            },
        }
    }
}
