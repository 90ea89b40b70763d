//! A git include that a recipe has read, and the errors about the files that it names.

use std::fmt::Display;
use std::path::Path;

use super::error::{RecipeError, Result, Span};
use crate::source::Checkout;

pub struct GitInclude {
    /// `REPOSITORY@REVISION`
    pub name: String,
    pub checkout: Checkout,
    /// The names of the git includes that it came through.
    pub included_by: Vec<String>,
}

impl GitInclude {
    /// As `Checkout::provide`, with errors that point at `span`.
    pub(super) fn provide(&self, path: &Path, below: &[&str], span: &Span) -> Result<bool> {
        self.checkout
            .provide(path, below)
            .map_err(|cause| span.error(format!("in {}, {cause:#}", self.name)))
    }
}

/// Says that a git include may not read `source` without the user's consent.
pub fn needs_consent(include: &str, source: impl Display, span: &Span) -> RecipeError {
    span.error(format!(
        "{include} would have the build read {source}, which is outside its repository"
    ))
    .help("if you trust that repository, pass `--allow-commands`; or state this in your own recipe")
}
