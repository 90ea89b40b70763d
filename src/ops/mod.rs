//! The conversions. Each `op` of a recipe is one module here and one line in the registry.

mod auto;
mod bnb4;
mod command;
mod copy;
mod coverage;
mod fp16;
mod int8_dynamic;
mod int8_static;
mod int8_weights;
mod judge;
mod metadata;
mod nbits;
mod op;
mod optimize;
mod options;
mod printed;
mod program;
mod registry;
mod remarks;
mod runner;
mod shared;
#[cfg(test)]
mod tests;
mod variants;

pub use coverage::Coverage;
pub use judge::{Judge, LARGE_MODEL_BYTES, MIN_SAMPLES_TO_SPLIT, Refusal, SampleFacts};
pub use op::{Advice, Calibration, Context, Converted, Goal, share_if_hardly_smaller};
pub use options::{OptionError, schema_of};
pub use printed::end_of_log;
pub use program::{Command, ProgramEnding};
pub use registry::{ConfiguredOp, OP_KINDS, OpKind};
pub use remarks::{LimitedFigure, PlainStep, Remarks, TrialReport};
pub use runner::{Measure, ModelRunner, SampleRuns, SampleShare, VisitOutputs};
pub use shared::candidates::candidates;
pub use shared::selection::pattern_for;
pub use variants::USUAL_VARIANTS;
