//! Turns the locations that a recipe names into artifacts: on disk, on the hub, or among a step's files.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use glob::{MatchOptions, Pattern};

use super::artifact::Artifact;
use super::sha256::remember_download;
use super::source_files::{ArtifactKind, SourceFiles, data_file_of};
use crate::engine::events::Event;
use crate::engine::options::{BuildRequest, Options};
use crate::engine::session::Session;
use crate::paths::{FileSearch, as_text, is_model_name, model_stem};
use crate::recipe::{LATER_COMPANIONS, NamedSource, Recipe, companion_locations};
use crate::source::{Hub, HubEvent, Location, Network, NotDownloaded, Unconfirmed};

/// The files of the steps that have run, by step and by name.
pub type StepFiles = HashMap<String, Arc<BTreeMap<String, Artifact>>>;

/// What a glob found in a folder, by the paths from it.
#[derive(Default)]
pub(super) struct Listing {
    pub files: BTreeMap<PathBuf, Location>,
    /// Pipes, devices and broken links.
    pub special_files: BTreeSet<PathBuf>,
}

pub(super) const ALL_FILES: &str = "**/*";

/// How a glob matches the names of a step's files.
const IN_FOLDER: MatchOptions = MatchOptions {
    case_sensitive: false,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

pub struct SourceFinder<'a> {
    pub session: &'a Session<'a>,
    pub request: &'a BuildRequest,
    pub hub: &'a Hub<'a>,
    pub step_files: StepFiles,
    /// Whether what earlier builds noted of a source must be checked before it is believed.
    pub check_blobs: bool,
}

/// A file that is published as it is.
#[derive(Clone)]
pub struct PublishedSource {
    pub source: NamedSource,
    pub artifact: Artifact,
}

#[derive(Default)]
pub(super) struct SearchOutcome {
    pub found: Option<(Location, Artifact)>,
    /// Why the hub did not say whether it has the file.
    pub unconfirmed: Option<String>,
}

/// The hub as one recipe sees it, through its lock file.
pub fn recipe_hub<'a>(session: &'a Session<'a>, recipe: &'a Recipe) -> Hub<'a> {
    let network = if session.options.dry_run {
        Network::Offline
    } else {
        session.options.network
    };
    let cancel = session.options.cancel.clone();
    Hub::new(
        network,
        &recipe.lock.pins.hub,
        cancel,
        move |event| match event {
            HubEvent::Progress { file, done, total } => {
                session
                    .observer
                    .notify(Event::Download { file, done, total });
            }
            HubEvent::Downloaded { path, sha256 } => {
                // If this fails, the file is hashed again when its sum is needed.
                let _ = remember_download(session, path, sha256);
            }
            HubEvent::Warning(text) => session.warn(text),
        },
    )
}

impl SourceFinder<'_> {
    /// Fails, pointing into the recipe, if there is no such file.
    pub fn require(&self, source: &NamedSource, kind: ArtifactKind) -> Result<Artifact> {
        self.note(&source.location);
        let help = match &source.location {
            Location::Local(_) => {
                // A folder or a device in a file's place is the recipe's fault.
                source
                    .location
                    .fetch(self.hub)
                    .map_err(|error| source.span.error(error.to_string()))?;
                "a relative path starts at the recipe's folder or, after `--set`, at the working directory"
            }
            Location::Hub(_) => {
                "check the repository and the path; if the file is new, pass `--refresh`"
            }
            Location::Made { .. } => "add it to that step's `outputs`",
        };
        match self.find(&source.location, kind)? {
            Some(artifact) => Ok(artifact),
            None => bail!(
                source
                    .span
                    .error(format!("{} does not exist", source.location))
                    .help(help)
            ),
        }
    }

    /// The recipe's companions that lie beside its first model, or above that model's `onnx` folder.
    pub fn companions(&self) -> Result<Vec<PublishedSource>> {
        let recipe = &self.request.recipe;
        let mut found = Vec::new();
        let Some(model) = recipe.models.first() else {
            return Ok(found);
        };
        let mut left_out: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for name in &recipe.publish.companions {
            if recipe.files.iter().any(|file| file.name == *name) {
                continue;
            }
            let mut locations = companion_locations(&model.location, name);
            if self.session.options.is_locked && LATER_COMPANIONS.contains(&name.as_str()) {
                locations.retain(|file| !matches!(file, Location::Hub(_)) || recipe.lock.has(file));
            }
            let outcome = self.first_present(&locations)?;
            if let Some((location, artifact)) = outcome.found {
                let source = NamedSource {
                    name: name.to_owned(),
                    location,
                    span: recipe.publish.span.as_ref().unwrap_or(&model.span).clone(),
                };
                found.push(PublishedSource { source, artifact });
            } else if let Some(reason) = outcome.unconfirmed {
                left_out.entry(reason).or_default().push(name);
            }
        }
        for (reason, names) in left_out {
            self.warn_of_unconfirmed(&names.join(", "), &reason);
        }
        Ok(found)
    }

    /// The first of these that exists.
    pub fn optional_file(&self, locations: &[Location]) -> Result<Option<Artifact>> {
        let outcome = self.first_present(locations)?;
        if let (Some(reason), Some(first)) = (&outcome.unconfirmed, locations.first()) {
            self.warn_of_unconfirmed(&first.to_string(), reason);
        }
        Ok(outcome.found.map(|(_, artifact)| artifact))
    }

    pub(super) fn warn_of_unconfirmed(&self, names: &str, reason: &str) {
        self.session.warn(&format!(
            "this build takes {names} to be absent, and the next asks again: {reason}"
        ));
    }

    /// Looks for a file that the recipe does not name, and that need not exist.
    pub(super) fn first_present(&self, locations: &[Location]) -> Result<SearchOutcome> {
        let mut outcome = SearchOutcome::default();
        for location in locations {
            // Offline, a file that was never downloaded counts as absent, unless the lock file has it.
            let may_be_absent =
                self.session.options.dry_run || !self.request.recipe.lock.has(location);
            let found = match self.find(location, ArtifactKind::Plain) {
                Err(error) if error.is::<NotDownloaded>() && may_be_absent => None,
                Err(error) if may_be_absent => {
                    let Unconfirmed { reason, .. } = error.downcast()?;
                    outcome.unconfirmed = Some(reason);
                    None
                }
                found => found?,
            };
            if let Some(artifact) = found {
                outcome.found = Some((location.clone(), artifact));
                break;
            }
        }
        Ok(outcome)
    }

    /// The files of a folder by name, or one file with an empty name.
    pub fn command_input(&self, source: &NamedSource) -> Result<BTreeMap<String, Artifact>> {
        let single_file = || BTreeMap::from([(PathBuf::new(), source.location.clone())]);
        let mut files = BTreeMap::new();
        for (name, location) in self
            .list(&source.location, ALL_FILES)?
            .map_or_else(single_file, |listing| listing.files)
        {
            let name = as_text(&name).map_err(|error| source.span.error(error.to_string()))?;
            // A folder on disk has its models' data files in it. Any other model is laid out anew.
            let is_in_local_folder = !name.is_empty() && location.step().is_none();
            let kind = if is_model_name(location.to_string()) && !is_in_local_folder {
                ArtifactKind::Model
            } else {
                ArtifactKind::Plain
            };
            files.insert(
                name,
                self.require(
                    &NamedSource {
                        location,
                        ..source.clone()
                    },
                    kind,
                )?,
            );
        }
        Ok(files)
    }

    /// Only what is on disk is noted. The lock file stands for the hub, and a step's own inputs for what it makes.
    fn note(&self, location: &Location) {
        if let Some(path) = location.local() {
            self.session.options.lookups.note(path);
        }
    }

    /// `None` if there is no such file.
    pub(super) fn find(&self, location: &Location, kind: ArtifactKind) -> Result<Option<Artifact>> {
        let found = match location {
            Location::Made { step, path } => self.find_made(location, step, path, kind)?,
            _ => self.find_outside(location, kind)?,
        };
        Ok(found.map(|artifact| Artifact {
            location: Some(location.clone()),
            ..artifact
        }))
    }

    fn find_outside(&self, location: &Location, kind: ArtifactKind) -> Result<Option<Artifact>> {
        self.note(location);
        let Some(path) = location.fetch(self.hub)? else {
            return Ok(None);
        };
        let find_data_file = |name: &str| {
            self.note(&location.sibling(name));
            data_file_of(self.hub, location, name)
        };
        let source =
            SourceFiles::open(self.session, &path, kind, &find_data_file, self.check_blobs)
                .with_context(|| format!("cannot read {location}"))?;
        Ok(Some(Artifact::of_source(kind, source)))
    }

    fn find_made(
        &self,
        location: &Location,
        step: &str,
        path: &str,
        kind: ArtifactKind,
    ) -> Result<Option<Artifact>> {
        let Some(files) = self.step_files.get(step) else {
            return Ok(None);
        };
        // A conversion's result is no file with a spelling of its own, so `.ONNX` names it too.
        let result = model_stem(path).and_then(|model| files.get(&format!("{model}.onnx")));
        let result = result.filter(|artifact| artifact.is_step_result);
        let Some(artifact) = files.get(path).or(result) else {
            return Ok(None);
        };
        match (kind, artifact.kind) {
            (ArtifactKind::Plain, ArtifactKind::Model) => {
                bail!(
                    "{location} is a model; name it in [models], and publish it with a `copy` step"
                )
            }
            (ArtifactKind::Model, ArtifactKind::Plain) => {
                bail!("{location} is no model: its name must end in .onnx")
            }
            _ => Ok(Some(artifact.clone())),
        }
    }

    /// The files that match a glob, without hidden ones. `None` if this is not a folder.
    pub(super) fn list(&self, location: &Location, pattern: &str) -> Result<Option<Listing>> {
        self.note(location);
        match location {
            Location::Local(folder) if folder.is_dir() => {
                self.list_local(folder, pattern).map(Some)
            }
            Location::Made { step, path } => self.list_made(step, path, pattern),
            _ => Ok(None),
        }
    }

    fn list_local(&self, folder: &Path, pattern: &str) -> Result<Listing> {
        let search = folder_search(self.request, self.session.options, folder, pattern)?;
        let found = self.session.options.lookups.search(search)?;
        let mut files = BTreeMap::new();
        for name in found.files {
            let location = Location::Local(folder.join(&name));
            files.insert(name, location);
        }
        Ok(Listing {
            files,
            special_files: found.special_files,
        })
    }

    fn list_made(&self, step: &str, folder: &str, pattern: &str) -> Result<Option<Listing>> {
        let prefix = if folder.is_empty() {
            String::new()
        } else {
            format!("{folder}/")
        };
        let mut listing = Listing::default();
        for path in self
            .step_files
            .get(step)
            .into_iter()
            .flat_map(|files| files.keys())
        {
            if let Some(name) = path.strip_prefix(&prefix) {
                listing.files.insert(
                    name.into(),
                    Location::Made {
                        step: step.to_owned(),
                        path: path.clone(),
                    },
                );
            }
        }
        if listing.files.is_empty() {
            return Ok(None);
        }
        let pattern = Pattern::new(pattern)?;
        listing
            .files
            .retain(|name, _| pattern.matches_path_with(name, IN_FOLDER));
        Ok(Some(listing))
    }
}

/// Leaves out the build's own outputs, cache and depfile, unless the folder lies inside them.
pub(super) fn folder_search(
    request: &BuildRequest,
    options: &Options,
    folder: &Path,
    pattern: &str,
) -> Result<FileSearch> {
    let mut search = FileSearch::new(folder, pattern)?;
    search.leave_out(&request.out);
    search.leave_out(&options.cache);
    if let Some(depfile) = &options.depfile {
        search.leave_out(depfile);
    }
    Ok(search)
}
