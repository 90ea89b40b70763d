//! Recipes that qbuild writes itself: for Optimum's command line, and as a first one for a model.

mod checkpoint;
mod diffusers;
mod exporters;
pub mod model_folder;
mod onnx_asr;
pub mod optimum;
mod piper;
mod sherpa;
pub mod starter;
mod starter_steps;
mod usefulness;
mod variant_names;
