//! From a recipe's `consumer` to the module that serves it.

use super::consumer::Consumer;
use super::sherpa::SherpaOnnx;
use super::transformers_js::TransformersJs;
use crate::recipe::{ConsumerName, Recipe};

/// Stands in where a recipe names none. It needs nothing.
struct AnyProgram;

impl Consumer for AnyProgram {}

pub fn consumer_of(recipe: &Recipe) -> &'static dyn Consumer {
    match recipe.publish.consumer {
        Some(ConsumerName::SherpaOnnx) => &SherpaOnnx,
        Some(ConsumerName::TransformersJs) => &TransformersJs,
        None => &AnyProgram,
    }
}
