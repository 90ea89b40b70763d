//! Greedy decoding with a transducer: NeMo's, with states and perhaps durations (TDT), or icefall's, without states.

use anyhow::{Context, Result, ensure};

use super::parts::PartRole;
use super::steps::{Encoded, PartRunner, last_scores};
use crate::kernels::distance::argmax;
use crate::runtime::{Feed, Tensor};
use crate::samples::InputSpec;

/// NeMo's bound. icefall's models are decoded with one.
const MAX_TOKENS_PER_FRAME: usize = 10;
/// Of a predictor without states whose input does not fix it.
const DEFAULT_CONTEXT: usize = 2;
/// NeMo's models have 5. More scores than that after the blank mean that it is not the blank.
const MAX_DURATIONS: usize = 16;

struct Transducer<'a, 'b> {
    parts: &'a mut PartRunner<'b>,
    /// The part that reads tokens, and the one that reads frames. They may be the same.
    predictor: PartRole,
    joiner: PartRole,
    has_states: bool,
    /// The last tokens, as many as the predictor reads.
    context: Vec<i64>,
    /// What the predictor's states were before those. Empty for zeros.
    states: Vec<Tensor>,
    /// All of the predictor's outputs for `context` and `states`, once it has run on them.
    prediction: Option<Vec<Tensor>>,
}

pub fn decode(
    parts: &mut PartRunner,
    encoded: &Encoded,
    blank: Option<usize>,
) -> Result<Vec<usize>> {
    let (mut transducer, blank) = Transducer::start(parts, blank)?;
    let frames = transducer.frames(encoded)?;
    let max_per_frame = if transducer.has_states {
        MAX_TOKENS_PER_FRAME
    } else {
        1
    };

    let mut tokens = Vec::new();
    let mut time = 0;
    let mut tokens_in_frame = 0;
    while time < frames.len() {
        let scores = transducer.scores(&frames[time])?;
        // NeMo's blank is its last token. A TDT model goes on with a score for each number of frames to skip.
        let token_count = if transducer.has_states {
            blank + 1
        } else {
            scores.len()
        };
        ensure!(
            blank < scores.len() && scores.len() - token_count <= MAX_DURATIONS,
            "the joiner has {} scores, which does not fit a blank of {blank}; check the vocabulary, or set `blank`",
            scores.len()
        );
        let (token_scores, duration_scores) = scores.split_at(token_count);
        let token = argmax(token_scores);
        let mut skip = argmax(duration_scores);
        if token != blank {
            tokens.push(token);
            transducer.advance(token);
            tokens_in_frame += 1;
        }
        if token == blank || tokens_in_frame >= max_per_frame {
            skip = skip.max(1);
        }
        if skip > 0 {
            time += skip;
            tokens_in_frame = 0;
        }
    }
    Ok(tokens)
}

impl<'a, 'b> Transducer<'a, 'b> {
    /// Also returns the blank.
    fn start(parts: &'a mut PartRunner<'b>, blank: Option<usize>) -> Result<(Self, usize)> {
        let (predictor, joiner) = if parts.has(PartRole::PredictorAndJoiner) {
            (PartRole::PredictorAndJoiner, PartRole::PredictorAndJoiner)
        } else {
            (PartRole::Predictor, PartRole::Joiner)
        };
        let inputs = parts.inputs(predictor);
        let has_states = inputs.len() > 1;
        let blank = match blank {
            None if !has_states => 0,
            blank => blank.context(
                "nothing says which token is the blank; put tokens.txt beside the encoder, or give the samples `blank`",
            )?,
        };
        let mut context = Vec::new();
        if !has_states {
            context.resize(inputs[0].fixed_size(1).unwrap_or(DEFAULT_CONTEXT) - 1, -1);
        }
        context.push(blank as i64);
        let transducer = Self {
            parts,
            predictor,
            joiner,
            has_states,
            context,
            states: Vec::new(),
            prediction: None,
        };
        Ok((transducer, blank))
    }

    /// Each as the joiner's first input. NeMo's time axis is the last, and icefall's the one before.
    fn frames(&self, encoded: &Encoded) -> Result<Vec<Tensor>> {
        let states = encoded.states()?;
        let input = &self.parts.inputs(self.joiner)[0];
        let values = states.numbers();
        let (rows, columns) = (states.shape[1], states.shape[2]);
        let mut frames = Vec::new();
        if input.shape.len() == 3 {
            for time in 0..encoded.frame_count(columns) {
                let frame = Vec::from_iter(values.iter().copied().skip(time).step_by(columns));
                frames.push(Feed::of(input, &[1, rows, 1]).with_computed(&frame));
            }
        } else {
            for time in 0..encoded.frame_count(rows) {
                frames.push(
                    Feed::of(input, &[1, columns])
                        .with_computed(&values[time * columns..][..columns]),
                );
            }
        }
        Ok(frames)
    }

    fn scores(&mut self, frame: &Tensor) -> Result<Vec<f64>> {
        if self.predictor == self.joiner {
            let mut feeds = vec![frame.clone()];
            feeds.extend(self.predictor_feeds(&self.parts.inputs(self.predictor)[1..])?);
            let outputs = self
                .prediction
                .insert(self.parts.run(self.predictor, &feeds)?);
            return last_scores(outputs.first().context("the joiner has no output")?);
        }
        if self.prediction.is_none() {
            let feeds = self.predictor_feeds(self.parts.inputs(self.predictor))?;
            self.prediction = Some(self.parts.run(self.predictor, &feeds)?);
        }
        let predicted = self
            .prediction
            .iter()
            .flatten()
            .next()
            .context("the decoder has no output")?;
        let feeds = [
            frame.clone(),
            predicted.renamed(&self.parts.inputs(self.joiner)[1].name),
        ];
        let outputs = self.parts.run(self.joiner, &feeds)?;
        last_scores(outputs.first().context("the joiner has no output")?)
    }

    /// `inputs` are the tokens, then perhaps their number, then the states.
    fn predictor_feeds(&self, inputs: &[InputSpec]) -> Result<Vec<Tensor>> {
        let tokens =
            Feed::of(&inputs[0], &[1, self.context.len()]).with_ints(self.context.clone())?;
        let mut feeds = vec![tokens];
        let mut states = self.states.iter();
        for input in &inputs[1..] {
            let shape = input.smallest_shape();
            let feed = if !input.is_real() {
                Feed::of(input, &shape).filled_with(1)?
            } else if let Some(state) = states.next() {
                state.renamed(&input.name)
            } else {
                Feed::of(input, &shape).filled_with(0)?
            };
            feeds.push(feed);
        }
        Ok(feeds)
    }

    fn advance(&mut self, token: usize) {
        self.context.remove(0);
        self.context.push(token as i64);
        let outputs = self.prediction.take().unwrap_or_default();
        self.states = outputs
            .into_iter()
            .skip(1)
            .filter(Tensor::is_real)
            .collect();
    }
}
