//! What the entries of `[models]`, `[files]` and a command's `inputs` have in common.

use super::error::{Result, Span};
use super::item::Item;
use crate::source::Location;

#[derive(Clone)]
pub struct NamedSource {
    pub name: String,
    pub location: Location,
    /// The place of the location in the recipe.
    pub span: Span,
}

impl NamedSource {
    pub(super) fn read(name: String, source: &Item) -> Result<Self> {
        Ok(Self {
            name,
            location: source.location()?,
            span: source.span.clone(),
        })
    }
}
