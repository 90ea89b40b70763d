//! Loads recipes from text and from files, and reads the results and the errors.

mod includes;
mod references;
mod steps;
mod support;
mod variables;
