//! Tells from their inputs and outputs which models of a recipe decode an encoder's output.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use crate::onnx::{Interface, Port};
use crate::runtime::{is_present, present_names};
use crate::samples::InputSpec;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PartRole {
    /// Alone, it is a CTC model.
    Encoder,
    /// A transformer's decoder that can take the first step. It may have a past for the later ones.
    Decoder,
    /// One that only takes the later steps.
    CachedDecoder,
    /// A transducer's decoder.
    Predictor,
    Joiner,
    PredictorAndJoiner,
}

pub struct PartCandidate {
    name: String,
    /// `None` for a model that is no kind of decoder.
    role: Option<PartRole>,
    has_past: bool,
    has_presents: bool,
    gives_scores: bool,
}

impl PartCandidate {
    /// `model` is encoded and canonical.
    pub fn new(name: &str, model: &[u8]) -> Result<Self> {
        let inputs = InputSpec::all_of(model)?;
        let outputs = Interface::of(model)?.outputs;
        let is_scores = |port: &Port| port.name.contains("logit") || port.name.contains("prob");
        Ok(Self {
            name: name.to_owned(),
            role: role_of(&inputs, &outputs),
            has_past: inputs.iter().any(|input| input.name.starts_with("past")),
            has_presents: outputs.iter().any(|output| is_present(&output.name)),
            gives_scores: outputs.first().is_some_and(is_scores),
        })
    }
}

impl PartRole {
    fn description(self) -> &'static str {
        match self {
            Self::Encoder => "encoder",
            Self::Decoder => "decoder for the first step",
            Self::CachedDecoder => "decoder with a past",
            Self::Predictor => "transducer's decoder",
            Self::Joiner | Self::PredictorAndJoiner => "joiner",
        }
    }
}

/// The position among `candidates` of each model that decoding needs. The first candidate is the encoder, and the one
/// at `own` is the step's model, which always takes part.
pub fn choose_parts(candidates: &[PartCandidate], own: usize) -> Result<BTreeMap<PartRole, usize>> {
    use PartRole::*;
    let is_there = |role: &PartRole| {
        candidates[1..]
            .iter()
            .any(|candidate| candidate.role == Some(*role))
    };
    let lead = match candidates[own].role {
        _ if own == 0 && candidates[0].gives_scores => None,
        _ if own == 0 => [Decoder, Joiner, PredictorAndJoiner]
            .into_iter()
            .find(is_there),
        Some(role) => Some(role),
        None => bail!(
            "`{}` is no decoder that qbuild knows, so `encoder` cannot feed it; it knows Optimum's, and the \
             transducers of NeMo and icefall",
            candidates[own].name
        ),
    };
    let needed: &[PartRole] = match lead {
        None | Some(Encoder) => &[],
        Some(Decoder) => &[Decoder],
        Some(CachedDecoder) => &[Decoder, CachedDecoder],
        Some(Predictor | Joiner) => &[Predictor, Joiner],
        Some(PredictorAndJoiner) => &[PredictorAndJoiner],
    };
    let mut parts = BTreeMap::from([(Encoder, 0)]);
    for role in needed {
        parts.insert(*role, choose(candidates, own, *role)?);
    }
    // A decoder that leaves its presents to another takes only the first step.
    let first = parts.get(&Decoder).map(|position| &candidates[*position]);
    if first.is_some_and(|first| first.has_presents && !first.has_past) && is_there(&CachedDecoder)
    {
        parts.insert(CachedDecoder, choose(candidates, own, CachedDecoder)?);
    }
    Ok(parts)
}

fn choose(candidates: &[PartCandidate], own: usize, role: PartRole) -> Result<usize> {
    let mut fitting =
        Vec::from_iter((1..candidates.len()).filter(|index| candidates[*index].role == Some(role)));
    if fitting.contains(&own) {
        return Ok(own);
    }
    // Optimum writes a merged decoder beside the plain one, and the merged one is what ships.
    if fitting.iter().any(|index| candidates[*index].has_past) {
        fitting.retain(|index| candidates[*index].has_past);
    }
    let wanted = role.description();
    match fitting[..] {
        [only] => Ok(only),
        [] => bail!("decoding needs a {wanted}, and the recipe's [models] have none"),
        [first, second, ..] => bail!(
            "both `{}` and `{}` could be the {wanted}; list the models that go with the encoder in `parts`",
            candidates[first].name,
            candidates[second].name
        ),
    }
}

/// A transformer's inputs have names that exporters agree on. A transducer's are bound by position.
fn role_of(inputs: &[InputSpec], outputs: &[Port]) -> Option<PartRole> {
    let has_tokens = inputs.iter().any(|input| input.name.ends_with("input_ids"));
    if has_tokens && inputs.iter().any(|input| input.name.contains("encoder")) {
        let comes_back = |past: &InputSpec| {
            outputs
                .iter()
                .any(|output| present_names(&past.name).contains(&output.name))
        };
        let mut pasts = inputs.iter().filter(|input| input.name.starts_with("past"));
        return Some(if pasts.all(comes_back) {
            PartRole::Decoder
        } else {
            PartRole::CachedDecoder
        });
    }
    let is_tokens = |input: &InputSpec| input.data_type().is_integer() && input.shape.len() == 2;
    let is_state = |input: &InputSpec| input.is_real() && input.shape.len() == 3;
    let is_length = |input: &InputSpec| input.data_type().is_integer() && input.shape.len() == 1;
    let are_states = |rest: &[InputSpec]| {
        rest.iter().any(is_state) && rest.iter().all(|input| is_state(input) || is_length(input))
    };
    match inputs {
        [encoded, predicted] if encoded.is_real() && predicted.is_real() => Some(PartRole::Joiner),
        [tokens] if is_tokens(tokens) => Some(PartRole::Predictor),
        [tokens, rest @ ..] if is_tokens(tokens) && are_states(rest) => Some(PartRole::Predictor),
        [encoded, tokens, rest @ ..]
            if is_state(encoded) && is_tokens(tokens) && are_states(rest) =>
        {
            Some(PartRole::PredictorAndJoiner)
        }
        _ => None,
    }
}
