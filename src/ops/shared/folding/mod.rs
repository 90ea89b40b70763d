//! Folds the constant expressions that stand where a weight belongs into plain initializers, so that
//! no op needs to know about them.

mod apply;
mod compute;
mod constants;
mod everything;
mod find;
mod plan;
mod rearrange;
mod terms;
#[cfg(test)]
mod tests;
mod trained;
mod translate;
mod translator;
mod vetoes;

pub use apply::{FoldFor, Folding, Refusals};
pub use constants::ConstantValues;
pub use everything::fold_constants;
pub use plan::FoldPlan;
