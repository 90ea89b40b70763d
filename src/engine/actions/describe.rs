//! The action that ends a recipe's build. It removes what the recipe no longer builds, says what is stale, and
//! writes the files that describe the others: a consumer's config, the model card, the sums and the manifest.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::{Result, anyhow};

use super::guarding::guard_of_run;
use super::origins::Origins;
use super::provenance::ProvenanceWriter;
use super::publish::read_published;
use super::{genai_config, model_card};
use crate::consumers::{PublishedModel, consumer_of};
use crate::engine::context::ActionContext;
use crate::engine::graph::ActionKind;
use crate::engine::inputs::file_sha256;
use crate::engine::state::Progress;
use crate::onnx::Interface;
use crate::publish::{Inventory, MANIFEST_NAME, OutputKind, PresentModel, Removal};
use crate::recipe::NamedSource;

pub fn folder(action: ActionContext) -> Result<Progress> {
    let folder = &action.recipe_run.folder;
    if folder.published().is_empty() && !action.session.options.dry_run {
        return Ok(Progress::passed());
    }
    let sha256_of = |path: &Path| file_sha256(action.session, path);
    let is_source = |path: &Path| guard_of_run(action.run).is_source(path);
    let mut inventory = Inventory::take(folder, &sha256_of, &is_source)?;
    let removal = removal(action);
    let mut built = built_names(action);
    inventory.tidy_models(&built, removal)?;
    if action.session.options.dry_run {
        inventory.tidy_companions(&built, removal)?;
        return Ok(Progress::passed());
    }

    if let Some(name) = consumer_of(action.recipe).edited_file()
        && is_original_known(action, name)
        && !write_config(action, &mut inventory, name)?
    {
        built.remove(name);
    }
    genai_config::write(action, &mut inventory)?;
    model_card::write(action, &mut inventory)?;
    inventory.tidy_companions(&built, removal)?;
    write_listings(action, &mut inventory, &built, removal)?;
    compare_origins(action, &mut inventory)?;
    if let Err(error) = inventory.save() {
        let warning = format!("cannot update the output folder's record: {error:#}");
        action.session.warn(&warning);
    }
    Ok(Progress::passed())
}

fn removal(action: ActionContext) -> Removal {
    let mut all_actions = action.run.graph.ids().map(|id| action.run.at(id));
    if all_actions.any(ActionContext::has_errors) {
        Removal::DataOnly
    } else if action.session.options.prune {
        Removal::Prune
    } else {
        Removal::Usual
    }
}

/// The names that a build of all targets would write, apart from data files.
fn built_names(action: ActionContext) -> BTreeSet<String> {
    let is_local = |model: &NamedSource| model.location.local().is_some();
    // A dry run downloads no companion, so it cannot tell that one is absent.
    let may_miss_some =
        action.session.options.dry_run && !action.recipe.models.iter().all(is_local);
    let knows_companions =
        !may_miss_some && have_succeeded(action, |kind| matches!(kind, ActionKind::ReadCompanions));
    let found = action.all_published_sources().into_iter();
    let mut names = BTreeSet::from_iter(found.map(|file| file.source.name));
    for (name, kind) in action.recipe_run.folder.expected() {
        if kind != OutputKind::Companion || !knows_companions {
            names.insert(name.to_owned());
        }
    }
    names
}

/// Written without its original, an edited file would lose all that the original says.
fn is_original_known(action: ActionContext, name: &str) -> bool {
    have_succeeded(action, |kind| match kind {
        ActionKind::ReadCompanions => true,
        ActionKind::ReadFile(index) => action.recipe.files[*index].name == name,
        _ => false,
    })
}

fn have_succeeded(action: ActionContext, is_wanted: impl Fn(&ActionKind) -> bool) -> bool {
    let mut wanted = action.siblings().filter(|other| is_wanted(other.kind));
    wanted.all(|other| other.last_produced().is_some())
}

/// Returns whether the file is this recipe's.
fn write_config(action: ActionContext, inventory: &mut Inventory, name: &str) -> Result<bool> {
    let sources = action.all_published_sources();
    let read = |name: &str| read_published(action, &sources, name);
    let models = models_for_consumer(action, inventory.models());
    let consumer = consumer_of(action.recipe);
    inventory.write_config(name, read(name)?, &|original| {
        consumer.edit(original, &models, &read)
    })
}

/// In the recipe's order. Recipes that share a folder must agree on one, so they go by name.
fn models_for_consumer(
    action: ActionContext,
    mut models: Vec<PresentModel>,
) -> Vec<PublishedModel> {
    let steps = steps_by_output(action);
    if models.iter().all(|model| steps.contains_key(&*model.name)) {
        models.sort_by_key(|model| steps[&*model.name]);
    }
    let mut interfaces = HashMap::new();
    for other in action.siblings() {
        if let (Some(step), Some(report)) = (other.step_index(), other.report()) {
            interfaces.insert(step, report.interface);
        }
    }
    let mut described = Vec::new();
    for model in models {
        let known = match steps.get(&*model.name) {
            Some(step) if model.is_published => interfaces.remove(step).flatten(),
            _ => None,
        };
        let path = action.recipe_run.folder.path(&model.name);
        described.push(PublishedModel {
            // A file that is no model has no inputs to describe.
            interface: known.unwrap_or_else(|| Interface::of_file(&path).unwrap_or_default()),
            path,
            name: model.name,
            data_files: model.data_files,
        });
    }
    described
}

/// The manifest lists the sums, so it comes last.
fn write_listings(
    action: ActionContext,
    inventory: &mut Inventory,
    built: &BTreeSet<String>,
    removal: Removal,
) -> Result<()> {
    let settings = &action.recipe.publish;
    inventory.tidy_listings(OutputKind::Checksums, built, removal)?;
    inventory.write_checksums(settings.checksums.as_deref())?;
    inventory.tidy_listings(OutputKind::Manifest, built, removal)?;
    let writer = LazyCell::new(|| ProvenanceWriter::new(action));
    let provenance_of = |name: &str| match &*writer {
        Ok(writer) => writer.of_output(name),
        Err(error) => Err(anyhow!("{error:#}")),
    };
    inventory.write_manifests(settings.manifest.then_some(MANIFEST_NAME), &provenance_of)
}

fn compare_origins(action: ActionContext, inventory: &mut Inventory) -> Result<()> {
    let steps = steps_by_output(action);
    let mut origins = Origins::new(action)?;
    inventory.compare_origins(&mut |name| {
        let step = *steps.get(name)?;
        let output = action.recipe.steps[step].output.as_ref()?;
        origins.of_output(step, output).ok()
    });
    Ok(())
}

fn steps_by_output(action: ActionContext<'_>) -> HashMap<&str, usize> {
    let steps = action.recipe.steps.iter().enumerate();
    steps
        .filter_map(|(index, step)| Some((step.output.as_ref()?.name.as_str(), index)))
        .collect()
}
