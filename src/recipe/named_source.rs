//! What the entries of `[models]`, `[files]` and a command's `inputs` have in common.

use super::error::{Result, Span};
use super::item::Item;
use crate::source::Location;
use crate::suggest;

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

/// The position of the model that `item` names.
pub(super) fn model_index(models: &[NamedSource], item: &Item) -> Result<usize> {
    let name = item.text()?;
    let Some(index) = models.iter().position(|model| model.name == name) else {
        let known = models.iter().map(|model| model.name.as_str());
        let error = item.error(format!("unknown model `{name}`"));
        return Err(error.help(suggest::hint(name, known)));
    };
    Ok(index)
}
