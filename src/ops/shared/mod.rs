//! What several ops have in common: analyses of a graph, calibration, and the account of weights.

pub mod candidates;
pub mod codes;
pub mod coverage;
pub mod forecast;
pub mod gemm;
pub mod hazards;
pub mod lab;
pub mod observe;
pub mod products;
pub mod rewrite;
pub mod roles;
pub mod selection;
pub mod tables;
