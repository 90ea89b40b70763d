//! From a recipe's `consumer` to the module that serves it.

use super::consumer::Consumer;
use super::diffusers::Diffusers;
use super::onnx_asr::OnnxAsr;
use super::piper::Piper;
use super::sherpa::nemo_transducer::NemoTransducer;
use super::transformers_js::TransformersJs;
use crate::recipe::{ConsumerName, Recipe, SherpaFamily};

/// Stands in where a recipe names none. It needs nothing.
struct AnyProgram;

impl Consumer for AnyProgram {}

pub fn consumer_of(recipe: &Recipe) -> &dyn Consumer {
    match recipe.publish.consumer {
        Some(ConsumerName::SherpaOnnx) => match &recipe.publish.family {
            None | Some(SherpaFamily::NemoTransducer) => &NemoTransducer,
            Some(family) => family,
        },
        Some(ConsumerName::TransformersJs) => &TransformersJs,
        Some(ConsumerName::OnnxAsr) => &OnnxAsr,
        Some(ConsumerName::Piper) => &Piper,
        Some(ConsumerName::Diffusers) => &Diffusers,
        None => &AnyProgram,
    }
}
