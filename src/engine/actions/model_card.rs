//! Gathers what the model card tells of a finished build, and has it written.

use anyhow::{Context, Result};

use super::read::finder;
use crate::consumers::consumer_of;
use crate::engine::context::ActionContext;
use crate::engine::graph::ActionKind;
use crate::engine::reporting::report_so_far;
use crate::paths::PathResolver;
use crate::publish::Inventory;
use crate::recipe::{MODEL_CARD_NAME, NamedSource, Producer, Recipe, companion_locations};
use crate::reports::{CardSource, ModelCard, Offer, Report, Variant};
use crate::source::Location;
use crate::targets::Arithmetic;

pub fn write(action: ActionContext, inventory: &mut Inventory) -> Result<()> {
    let (recipe, session) = (action.recipe, action.session);
    let Some(settings) = &recipe.publish.card else {
        return Ok(());
    };
    let reports = [report_with_converting_ops(action)];
    let mut variants = Variant::all(&reports);
    variants.retain(|variant| variant.path.is_some());
    let outputs = recipe.steps.iter().filter(|step| step.output.is_some());
    if variants.len() < outputs.count() {
        session.warn(&format!(
            "{MODEL_CARD_NAME} is not written, since a model card needs a build of all the recipe's outputs"
        ));
        return Ok(());
    }

    let sources = recipe.models.iter().map(|model| card_source(action, model));
    let files = action.all_published_sources();
    let card = ModelCard {
        settings,
        recipe_name: &recipe.name(),
        sources: &sources.collect::<Result<Vec<_>>>()?,
        other_files: &Vec::from_iter(files.iter().map(|file| file.source.name.as_str())),
        library: consumer_of(recipe).hub_library(),
        variants: &variants,
        offers: &offers(action, &variants)?,
    };
    let missing_keys = card.missing_keys();
    if !inventory.write_model_card(&card.render())? {
        session.warn(&format!(
            "{MODEL_CARD_NAME} is left as it is, since it was written or edited by hand; remove it to get a new model card"
        ));
    } else if !missing_keys.is_empty() {
        session.warn(&format!(
            "the model card has no `{}`, since its sources do not tell, or disagree; set that in [publish.model_card]",
            missing_keys.join("` and no `")
        ));
    }
    Ok(())
}

/// To a reader of the card, a last step that only sets metadata says less than the one that converted the weights.
fn report_with_converting_ops(action: ActionContext) -> Report {
    let mut report = report_so_far(action.run, action.run.graph.action(action.id).recipe);
    for step in &mut report.steps {
        let chain = conversion_of(action, &step.label)
            .into_iter()
            .flat_map(ActionContext::chain);
        let mut reports = chain.filter_map(ActionContext::report);
        if let Some(converting) = reports.find(|earlier| earlier.weights.is_some()) {
            step.op = converting.op;
        }
    }
    report
}

fn conversion_of<'a>(action: ActionContext<'a>, label: &str) -> Option<ActionContext<'a>> {
    let mut conversions = action
        .siblings()
        .filter(|other| matches!(other.kind, ActionKind::Convert(_)));
    conversions.find(|other| {
        other
            .step()
            .is_some_and(|step| action.recipe.label(step) == label)
    })
}

/// The model itself or, if it is exported, the first file that the export reads.
fn original_source<'a>(recipe: &'a Recipe, model: &'a NamedSource) -> Option<&'a Location> {
    let mut location = &model.location;
    while let Some(producer) = recipe.producer_of(location) {
        location = match producer {
            Producer::Export(export) => &recipe.exports[export].setup.inputs.first()?.location,
            Producer::Step(step) => &recipe.models[recipe.steps[step].model].location,
            Producer::Steps(steps) => &recipe.models[recipe.steps[steps[0]].model].location,
        };
    }
    Some(location)
}

/// It is read after the lock file was written, which need not name it: the source's commit is pinned already.
fn card_source<'a>(action: ActionContext<'a>, model: &'a NamedSource) -> Result<CardSource<'a>> {
    let source = original_source(action.recipe, model);
    let mut locations = match source {
        Some(Location::Hub(file)) => {
            vec![Location::Hub(file.with_path(MODEL_CARD_NAME.to_owned()))]
        }
        Some(Location::Local(folder)) if folder.is_dir() => {
            vec![Location::Local(folder.join(MODEL_CARD_NAME))]
        }
        Some(file) => companion_locations(file, MODEL_CARD_NAME),
        None => Vec::new(),
    };
    // Each part of a pipeline has a folder of its own name, below the pipeline's card.
    if let Some(part @ Location::Local(_)) = source.and_then(|file| file.folder_named(&model.name))
    {
        locations.push(part.sibling(MODEL_CARD_NAME));
    }
    // A build into its source's folder must not learn from its own card.
    let mut resolver = PathResolver::default();
    let own_card = resolver.file(&action.recipe_run.folder.path(MODEL_CARD_NAME));
    locations.retain(|location| {
        location
            .local()
            .is_none_or(|path| resolver.file(path) != own_card)
    });
    let card = finder(action).optional_file(&locations)?;
    let card = card.map(|card| card.read(action.session)).transpose()?;
    Ok(CardSource {
        hub_file: source.and_then(Location::in_model_repository),
        card: String::from_utf8_lossy(&card.unwrap_or_default()).into_owned(),
    })
}

fn offers<'a>(action: ActionContext, variants: &'a [Variant]) -> Result<Vec<Offer<'a>>> {
    let mut offers = Vec::new();
    for variant in variants {
        let conversion = conversion_of(action, &variant.step.label);
        let conversion = conversion.context("an output has no step")?;
        let result = conversion
            .model()
            .context("a published step has no result")?;
        // A last step that only sets metadata has no target of its own.
        let target = conversion
            .chain()
            .find_map(|earlier| earlier.step()?.target);
        offers.push(Offer {
            variant,
            made_for: target.map(|target| target.platform),
            arithmetic: Arithmetic::of(&action.session.store.read(result.digest)?)?,
        });
    }
    Ok(offers)
}
