//! Tests that go through several files of this folder, on models from the builder.

mod editing;
mod opsets;
mod reading;
mod scopes;
mod types;
mod writing;
