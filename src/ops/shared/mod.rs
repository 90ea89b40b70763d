//! What several ops have in common: analyses of a graph, calibration, and the account of weights.

mod account;
pub mod candidates;
pub mod codes;
pub mod crushed;
pub mod folding;
pub mod fragile;
pub mod gemm;
pub mod layers;
pub mod observe;
pub mod pass;
pub mod products;
pub mod selection;
pub mod smoothing;
pub mod stages;
pub mod tables;
#[cfg(test)]
pub mod trial;
pub mod views;
mod ways;
