//! Every name in the output folder that a recipe may write, and who writes it.

use std::collections::BTreeMap;
use std::path::Path;

use super::manifest::MANIFEST_NAME;
use super::record::OutputKind;
use crate::recipe::{MODEL_CARD_NAME, NamedSource, Recipe, RecipeError, Span};

pub struct Claims<'a>(pub(super) Vec<Claim<'a>>);

pub(super) struct Claim<'a> {
    pub name: String,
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
        // With data files the consumer's file is certain to be written, also without an original.
        let mut outputs = recipe.steps.iter().filter_map(|step| step.output.as_ref());
        if let Some(name) = edited
            && !files.iter().any(|file| file.name == name)
            && outputs.any(|output| output.data.wanted == Some(true))
        {
            claims.push(Claim::new(name, "the consumer", publish.span.as_ref()));
        }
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
        if publish.card.is_some() {
            claims.push(Claim::new(
                MODEL_CARD_NAME,
                "the model card",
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
}

impl<'a> Claim<'a> {
    fn new(name: &str, owner: &str, span: Option<&'a Span>) -> Self {
        Self {
            name: name.to_owned(),
            owner: owner.to_owned(),
            span,
            has_chunks: false,
            copies: None,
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

/// What each name is that a recipe may write, apart from data files. It includes companions that it may not find.
pub(super) fn expected_outputs(
    recipe: &Recipe,
    edited: Option<&str>,
) -> BTreeMap<String, OutputKind> {
    let publish = &recipe.publish;
    let mut kinds = BTreeMap::new();
    for name in &publish.companions {
        kinds.insert(name.clone(), OutputKind::Companion);
    }
    for file in &recipe.files {
        kinds.insert(file.name.clone(), OutputKind::File);
    }
    for (name, _) in &recipe.generated {
        kinds.insert(name.clone(), OutputKind::File);
    }
    if let Some(name) = edited {
        kinds.insert(name.to_owned(), OutputKind::Config);
    }
    if publish.card.is_some() {
        kinds.insert(MODEL_CARD_NAME.to_owned(), OutputKind::Config);
    }
    for output in recipe.steps.iter().filter_map(|step| step.output.as_ref()) {
        kinds.insert(output.name.clone(), OutputKind::Model);
    }
    if let Some(name) = &publish.checksums {
        kinds.insert(name.clone(), OutputKind::Checksums);
    }
    if publish.manifest {
        kinds.insert(MANIFEST_NAME.to_owned(), OutputKind::Manifest);
    }
    kinds
}

/// Such as `_1`.
pub(super) fn is_chunk_suffix(suffix: &str) -> bool {
    suffix
        .strip_prefix('_')
        .is_some_and(|number| number.parse::<u32>().is_ok())
}
