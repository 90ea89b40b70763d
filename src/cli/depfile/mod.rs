//! `--depfile`: tells Make and Ninja what a build depends on.

mod file;
mod prerequisites;
mod syntax;

pub use file::Depfile;
