//! The keys of sample data that name an encoder, and the models that may decode its output.

use super::error::{Result, Span};
use super::item::{Item, TomlTable};
use super::named_source::{NamedSource, model_index};
use crate::decoding::DecodingOptions;

pub const DECODING_KEYS: [&str; 7] = [
    "encoder",
    "parts",
    "start_tokens",
    "end_token",
    "max_tokens",
    "language",
    "blank",
];

/// The model that a step runs for, among those of its recipe.
#[derive(Clone, Copy)]
pub struct StepModel<'a> {
    pub all: &'a [NamedSource],
    pub index: usize,
}

/// The numbers index the recipe's models.
#[derive(Clone)]
pub struct ModelParts {
    /// The model that the samples feed.
    pub encoder: usize,
    /// Which of these decoding needs is known only once they are read.
    pub others: Vec<usize>,
    pub options: DecodingOptions,
    pub span: Span,
}

impl ModelParts {
    /// `None` if the samples feed the step's own model, and nothing is decoded.
    pub(super) fn read(
        table: &TomlTable,
        model: StepModel,
        needs_transcripts: bool,
    ) -> Result<Option<Self>> {
        let stated = table.get("encoder");
        let encoder = match stated {
            Some(name) => model_index(model.all, name)?,
            None => model.index,
        };
        let span = stated
            .map_or(&model.all[encoder].span, |name| &name.span)
            .clone();
        let options = read_options(table, &span)?;
        let listed = match table.get("parts") {
            Some(list) => Some(read_models(list, model.all)?),
            None => None,
        };
        if encoder == model.index && !needs_transcripts {
            return Ok(None);
        }

        let has_decoder = |source: &NamedSource| source.name.to_lowercase().contains("dec");
        let mut others = match listed {
            Some(listed) => listed,
            None if stated.is_some() || model.all.iter().any(has_decoder) => {
                likely_parts(model.all, encoder)
            }
            None => Vec::new(),
        };
        others.push(model.index);
        others.sort_unstable();
        others.dedup();
        others.retain(|index| *index != encoder);
        Ok(Some(Self {
            encoder,
            others,
            options,
            span,
        }))
    }

    /// The encoder comes first.
    pub fn models(&self) -> impl Iterator<Item = usize> {
        [self.encoder]
            .into_iter()
            .chain(self.others.iter().copied())
    }
}

/// A model that another step makes is no part of the encoder's, unless the same step makes that.
fn likely_parts(models: &[NamedSource], encoder: usize) -> Vec<usize> {
    let encoders_step = models[encoder].location.step();
    let is_likely = |index: &usize| {
        models[*index]
            .location
            .step()
            .is_none_or(|step| Some(step) == encoders_step)
    };
    (0..models.len()).filter(is_likely).collect()
}

fn read_models(list: &Item, models: &[NamedSource]) -> Result<Vec<usize>> {
    list.array()?
        .iter()
        .map(|name| model_index(models, name))
        .collect()
}

fn read_options(table: &TomlTable, span: &Span) -> Result<DecodingOptions> {
    let options: DecodingOptions = Item::from_table(table.clone(), span).deserialize()?;
    if let Some(tokens) = table.get("start_tokens")
        && tokens.array()?.is_empty()
    {
        return Err(tokens.error("`start_tokens` needs at least one token"));
    }
    if let Some(count) = table.get("max_tokens")
        && options.max_tokens == Some(0)
    {
        return Err(count.expected("a whole number from 1"));
    }
    Ok(options)
}
