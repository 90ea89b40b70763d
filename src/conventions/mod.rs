//! What the programs that load qbuild's files expect of them.

pub mod optimum;
pub mod sherpa;
pub mod starter;
pub mod transformers_js;
