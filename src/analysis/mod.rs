//! What a graph's operators do, and what its values are for. It knows nothing of any op.

pub mod attention;
pub mod hazards;
pub mod operators;
pub mod outputs;
mod property;
pub mod roles;
#[cfg(test)]
mod tests;
