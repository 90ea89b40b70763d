//! Recipes that qbuild writes itself: for Optimum's command line, and as a first one for a model.

mod checkpoint;
mod exporters;
pub mod model_folder;
pub mod optimum;
mod pipeline;
mod speech;
pub mod starter;
mod starter_steps;
mod usefulness;
mod variant_names;
