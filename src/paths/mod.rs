//! Paths: where they lead, what their names say, and the files that a glob finds.

mod names;
mod resolve;
mod search;

pub use names::{
    as_text, has_any_extension, has_extension, is_model_name, is_recipe_name, model_stem,
    with_slashes,
};
pub use resolve::{PathResolver, real_folder};
pub use search::{FileSearch, SearchResult, files_matching, has_wildcard};
