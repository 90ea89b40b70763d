//! A build's variants with their figures, for the terminal and for `--report` files.

mod figures;
mod file;
mod html;
mod markdown;
mod overview;
mod plot;
mod variant;

pub use figures::FIGURE_TITLES;
pub use file::{parse_path, write};
pub use variant::Variant;
