//! A build's variants with their figures, for the terminal and for `--report` files.

mod file;
mod html;
mod markdown;
mod overview;
mod plot;
mod variant;

pub use file::{parse_path, write};
pub use variant::{FIGURE_TITLES, Variant};
