//! From TOML to a checked description of what to build.
//!
//! `load` is the place to start. It has `includes` merge the files into one table, reads each part of that table with
//! the module of its name, and has `references` check what the parts say of each other.

mod access;
mod built_in;
mod commands;
mod companions;
mod conditions;
mod cycles;
mod description;
mod error;
mod file_names;
mod gate;
mod git_include;
mod includes;
mod item;
mod load;
mod model_parts;
mod models;
mod named_source;
mod output;
mod plain_steps;
mod public_copy;
mod publish;
mod references;
mod samples;
mod schema;
mod step;
mod step_order;
mod steps;
#[cfg(test)]
mod tests;
mod variables;

pub use commands::{
    CommandSetup, Export, GATE_RESULT, GATE_SOURCE, GateProgram, MODEL_IN, MODEL_OUT,
};
pub use companions::{LATER_COMPANIONS, companion_locations};
pub use description::{Producer, Recipe};
pub use error::{RecipeError, Span};
pub use file_names::fault as file_name_fault;
pub use gate::Gate;
pub use includes::LoadOptions;
pub use load::RecipePath;
pub use named_source::NamedSource;
pub use output::StepOutput;
pub use public_copy::PublicCopy;
pub use publish::{CardSettings, ConsumerName, MODEL_CARD_NAME, SherpaFamily};
pub use samples::{Samples, SideFileSearch};
pub use schema::schema;
pub use step::{RecipeStep, SamplePurpose};
