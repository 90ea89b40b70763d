//! Every name in the output folder that a recipe may write, and who writes it.

use std::path::Path;

use super::manifest::MANIFEST_NAME;
use crate::recipe::{NamedSource, Recipe, RecipeError, Span};

pub struct Claims<'a>(pub(super) Vec<Claim<'a>>);

pub(super) struct Claim<'a> {
    pub name: String,
    /// The output that the file belongs to: itself, unless it is a data file.
    output: String,
    /// Who writes it, for messages.
    pub owner: String,
    span: Option<&'a Span>,
    /// Also claims the name with `_1`, `_2` and so on.
    pub has_chunks: bool,
    /// The source that this file merely copies. Where they are one file, there is nothing to write.
    pub copies: Option<&'a Path>,
}

impl<'a> Claims<'a> {
    /// `files` are published as they are, but for the one that the consumer has `edited`.
    pub fn of(recipe: &'a Recipe, files: &'a [NamedSource], edited: Option<&str>) -> Self {
        let mut claims = Vec::new();
        for step in &recipe.steps {
            let Some(output) = &step.output else { continue };
            let owner = recipe.label(step);
            claims.push(Claim::new(&output.name, &owner, Some(&output.span)));
            if output.data.wanted != Some(false) {
                claims.push(Claim {
                    name: output.beside(&output.data.name),
                    has_chunks: output.data.chunk_bytes.is_some(),
                    ..Claim::new(&output.name, &owner, Some(&output.span))
                });
            }
        }
        for file in files {
            let mut claim = Claim::new(&file.name, "the files", Some(&file.span));
            if edited != Some(&file.name) {
                claim.copies = file.location.local();
            }
            claims.push(claim);
        }
        let publish = &recipe.publish;
        if let Some(name) = &publish.checksums {
            claims.push(Claim::new(name, "[publish]", publish.span.as_ref()));
        }
        if publish.manifest {
            claims.push(Claim::new(
                MANIFEST_NAME,
                "[publish]",
                publish.span.as_ref(),
            ));
        }
        for (name, _) in &recipe.generated {
            claims.push(Claim::new(name, "this command", None));
        }
        Self(claims)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|claim| claim.name.as_str())
    }

    /// Whether `name` belongs to anything but the output called `output`.
    pub fn belongs_elsewhere(&self, name: &str, output: &str) -> bool {
        self.0
            .iter()
            .any(|claim| claim.output != output && claim.covers(name))
    }
}

impl<'a> Claim<'a> {
    fn new(name: &str, owner: &str, span: Option<&'a Span>) -> Self {
        Self {
            name: name.to_owned(),
            output: name.to_owned(),
            owner: owner.to_owned(),
            span,
            has_chunks: false,
            copies: None,
        }
    }

    fn covers(&self, name: &str) -> bool {
        match name.strip_prefix(&self.name) {
            Some("") => true,
            Some(suffix) => self.has_chunks && is_chunk_suffix(suffix),
            None => false,
        }
    }

    /// `fault` completes "the file would".
    pub fn error(&self, fault: &str) -> RecipeError {
        let message = format!("`{}` of {} would {fault}", self.name, self.owner);
        let error = match self.span {
            Some(span) => span.error(message),
            None => RecipeError::plain(message),
        };
        error.help(
            "give each output a name of its own, with `{model}` in it, or pick another folder with `--out`",
        )
    }
}

/// Such as `_1`.
pub(super) fn is_chunk_suffix(suffix: &str) -> bool {
    suffix
        .strip_prefix('_')
        .is_some_and(|number| number.parse::<u32>().is_ok())
}
