//! Recipes that qbuild writes itself: for Optimum's command line, and as a first one for a model.

mod checkpoint;
mod exporters;
pub mod optimum;
pub mod starter;
mod starter_steps;
mod usefulness;
