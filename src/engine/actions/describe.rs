//! The action that writes the files which describe the others: a consumer's config, the sums and the
//! manifest. They cover all of the recipe's outputs that are in the folder, also those that this run's
//! targets left out.

use std::collections::BTreeMap;

use anyhow::Result;

use super::provenance::ProvenanceWriter;
use super::publish::write_bytes;
use crate::consumers::{PublishedModel, consumer_of};
use crate::engine::context::ActionContext;
use crate::engine::graph::ActionKind;
use crate::engine::state::Progress;
use crate::onnx::data_locations;
use crate::publish::{self, MANIFEST_NAME, OutputFolder, Receipt};
use crate::recipe::StepOutput;

/// Files by name, each with its SHA-256 if that is known.
type Sums = BTreeMap<String, Option<String>>;

/// A model as it lies in the folder now.
struct PresentModel<'a> {
    name: &'a str,
    /// Its own file and its data files.
    files: Sums,
}

pub fn folder(action: ActionContext) -> Result<Progress> {
    let settings = &action.recipe.publish;
    let folder = &action.recipe_run.folder;
    let edited_file = consumer_of(action.recipe).edited_file();
    let has_work = edited_file.is_some() || settings.needs_sums();
    if action.session.options.dry_run || !has_work || folder.published().is_empty() {
        return Ok(Progress::passed());
    }
    let outputs = action
        .recipe
        .steps
        .iter()
        .filter_map(|step| step.output.as_ref());
    let models: Vec<PresentModel> = outputs
        .filter_map(|output| present_model(folder, output))
        .collect();
    if let Some(name) = edited_file
        && is_original_known(action, name)
    {
        write_edited_file(action, name, &models)?;
    }
    if let Some(name) = &settings.checksums {
        write_checksums(action, name, models)?;
    }
    if settings.manifest {
        write_manifest(action)?;
    }
    Ok(Progress::passed())
}

fn present_model<'a>(folder: &OutputFolder, output: &'a StepOutput) -> Option<PresentModel<'a>> {
    let name = &output.name;
    if let Some(receipt) = folder.intact(name) {
        return Some(PresentModel {
            name,
            files: sums(&receipt),
        });
    }
    if !folder.path(name).is_file() {
        return None;
    }
    let mut files = Sums::from([(name.clone(), None)]);
    for location in data_locations(&folder.path(name)) {
        let data_file = output.beside(&location);
        if folder.path(&data_file).is_file() {
            files.insert(data_file, None);
        }
    }
    Some(PresentModel { name, files })
}

fn sums(receipt: &Receipt) -> Sums {
    receipt
        .files
        .iter()
        .map(|file| (file.name.clone(), file.sha256.clone()))
        .collect()
}

/// Written without its original, an edited file would lose all that the original says.
fn is_original_known(action: ActionContext, name: &str) -> bool {
    let mut readers = action.siblings().filter(|other| match other.kind {
        ActionKind::ReadCompanions => true,
        ActionKind::ReadFile(index) => action.recipe.files[*index].name == name,
        _ => false,
    });
    readers.all(|reader| reader.last_produced().is_some())
}

fn write_edited_file(action: ActionContext, name: &str, models: &[PresentModel]) -> Result<()> {
    let original = match action
        .all_published_sources()
        .iter()
        .find(|file| file.source.name == name)
    {
        Some(file) => Some(file.artifact.read(action.session)?),
        None => None,
    };
    let models: Vec<PublishedModel> = models
        .iter()
        .map(|model| PublishedModel {
            name: model.name,
            data_files: model.files.len() - 1,
        })
        .collect();
    match consumer_of(action.recipe).edit(original, &models)? {
        Some(edited) => write_bytes(action, name, &edited),
        None => Ok(()),
    }
}

fn write_checksums(action: ActionContext, name: &str, models: Vec<PresentModel>) -> Result<()> {
    let mut files: Sums = models.into_iter().flat_map(|model| model.files).collect();
    files.extend(action.recipe_run.folder.published().values().flat_map(sums));
    // After a repair these two may have been written already.
    files.remove(name);
    if action.recipe.publish.manifest {
        files.remove(MANIFEST_NAME);
    }
    let text = publish::checksum_list(&action.recipe_run.request.out, files)?;
    write_bytes(action, name, text.as_bytes())
}

fn write_manifest(action: ActionContext) -> Result<()> {
    let folder = &action.recipe_run.folder;
    let mut published = folder.published();
    published.remove(MANIFEST_NAME);
    let writer = ProvenanceWriter::new(action)?;
    let mut entries = Vec::new();
    for receipt in published.values() {
        entries.push((receipt, writer.of_output(receipt.name())?));
    }
    let outputs = action
        .recipe
        .steps
        .iter()
        .filter_map(|step| step.output.as_ref());
    let left_out: Vec<Receipt> = outputs
        .filter(|output| !published.contains_key(&output.name))
        .filter_map(|output| folder.intact(&output.name))
        .collect();
    let text = publish::manifest(&action.recipe_run.request.out, entries, &left_out)?;
    write_bytes(action, MANIFEST_NAME, text.as_bytes())
}
