//! Finds the files of sample data, and those that say how to read it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::artifact::Artifact;
use super::finder::{ALL_FILES, Listing, SourceFinder};
use super::sample_group::{SampleArtifact, SampleGroup};
use super::source_files::ArtifactKind;
use crate::paths::{has_extension, with_slashes};
use crate::recipe::{RecipeError, Samples, SideFileSearch, Span};
use crate::samples::{FileKind, SampleForm, subfolder_of};
use crate::source::Location;

impl SourceFinder<'_> {
    pub fn samples(&self, samples: &Samples) -> Result<SampleGroup> {
        let mut group = match &samples.location {
            Some(location) => self.data_files(samples, location)?,
            None => SampleGroup::new(Vec::new(), samples.form.clone()),
        };
        for file in &samples.side_files {
            group.side_files.insert(
                file.kind,
                self.sample_file(&file.location, Some(&file.span))?,
            );
        }
        for search in &samples.side_searches {
            if let Some(file) = self.side_file(search)? {
                group.side_files.insert(search.kind, file);
            }
        }
        Ok(group)
    }

    fn data_files(&self, samples: &Samples, location: &Location) -> Result<SampleGroup> {
        let span = samples.span.as_ref();
        let kind = samples.form.file_kind();
        let listing = match kind.glob() {
            Some(glob) => self.list(location, glob)?,
            None => None,
        };
        let is_folder = listing.is_some();
        let mut named = match listing {
            Some(listing) => self.files_of_folder(samples, location, listing)?,
            None => vec![(file_name(location), location.clone())],
        };
        let subfolders: BTreeSet<&str> = named
            .iter()
            .filter_map(|(name, _)| subfolder_of(name))
            .collect();
        let subfolders = subfolders.into_iter().map(str::to_owned).collect();

        // A folder may be huge, so only the files that are picked are hashed.
        if kind.is_media() {
            let positions = samples.picking.positions(named.len());
            named = positions.map(|position| named[position].clone()).collect();
            let message = format!("{location} has only one sample, which this `split` leaves out");
            ensure!(!named.is_empty(), error_at(span, message));
        }
        let form = match (kind, is_folder, has_extension(&named[0].0, ".npy")) {
            (FileKind::Arrays, false, true) => SampleForm::StackedNpy,
            (FileKind::Arrays, true, true) => SampleForm::NpyFolder,
            (FileKind::Arrays, true, false) => SampleForm::Folder,
            _ => samples.form.clone(),
        };
        let mut files = Vec::new();
        for (name, location) in named {
            let file = self.sample_file(&location, span)?;
            files.push(SampleArtifact { name, ..file });
        }

        Ok(SampleGroup {
            subfolders,
            ..SampleGroup::new(files, form)
        })
    }

    pub(super) fn side_file(&self, search: &SideFileSearch) -> Result<Option<SampleArtifact>> {
        let outcome = self.first_present(&search.locations)?;
        if let Some(reason) = outcome.unconfirmed {
            let name = file_name(&search.locations[0]);
            self.warn_of_unconfirmed(&name, &reason);
        }
        Ok(outcome
            .found
            .map(|(location, artifact)| named_by(&location, artifact)))
    }

    /// Each with its name from the folder. Fails if there is none.
    fn files_of_folder(
        &self,
        samples: &Samples,
        folder: &Location,
        listing: Listing,
    ) -> Result<Vec<(String, Location)>> {
        let kind = samples.form.file_kind();
        if let Some(folder) = folder.local()
            && kind.is_media()
        {
            refuse_broken_links(samples, folder, listing.special_files)?;
        }
        let all_names = listing.files.keys().map(|name| with_slashes(name));
        let unread = Vec::from_iter(all_names.filter(|name| kind.cannot_read(name)));
        let names = sample_names(kind, listing.files.keys().cloned().collect());
        let formats = kind.formats();
        if names.is_empty() {
            let error = |message| error_at(samples.span.as_ref(), message);
            if kind == FileKind::Arrays {
                let error = error(format!(
                    "the folder {folder} has no .npz file, and no .npy file"
                ));
                bail!(self.with_hint_of_media(folder, error)?);
            }
            let error = error(format!("the folder {folder} has no {formats} file"));
            bail!(match unread.first() {
                Some(name) => error.help(format!(
                    "convert files such as {name} to one of those formats"
                )),
                None => error,
            });
        }
        if let Some(name) = unread.first() {
            self.session.warn(&format!(
                "{folder} has files that are left out because they are not {formats}: {} in all, such as {name}",
                unread.len()
            ));
        }
        Ok(names
            .iter()
            .map(|name| (with_slashes(name), listing.files[name].clone()))
            .collect())
    }

    fn with_hint_of_media(&self, folder: &Location, error: RecipeError) -> Result<RecipeError> {
        let listing = self.list(folder, ALL_FILES)?.unwrap_or_default();
        let has = |kind: FileKind| {
            listing
                .files
                .keys()
                .any(|name| kind.reads(&with_slashes(name)))
        };
        Ok(if has(FileKind::Images) {
            error.help("for its images, write `{ images = FOLDER, preprocessor = \"preprocessor_config.json\" }`")
        } else if has(FileKind::Audio) {
            error.help("for its clips, write `{ audio = FOLDER, preprocessor = \"preprocessor_config.json\" }`")
        } else {
            error
        })
    }

    fn sample_file(&self, location: &Location, span: Option<&Span>) -> Result<SampleArtifact> {
        match self.find(location, ArtifactKind::Plain)? {
            Some(artifact) => Ok(named_by(location, artifact)),
            None => bail!(error_at(span, format!("{location} does not exist"))),
        }
    }
}

/// Those of the names that a kind's glob has found which are samples.
pub(super) fn sample_names(kind: FileKind, mut names: BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
    names.retain(|name| kind.reads(&with_slashes(name)));
    // Beside `.npz` files, a `.npy` file holds something else, such as means.
    if kind == FileKind::Arrays && names.iter().any(|name| has_extension(name, ".npz")) {
        names.retain(|name| has_extension(name, ".npz"));
    }
    names
}

/// Tools that version data leave such links for what was never fetched.
fn refuse_broken_links(
    samples: &Samples,
    folder: &Path,
    special_files: BTreeSet<PathBuf>,
) -> Result<()> {
    for name in sample_names(samples.form.file_kind(), special_files) {
        let path = folder.join(name);
        let message = format!("{} is a link that leads nowhere", path.display());
        ensure!(path.exists(), error_at(samples.span.as_ref(), message));
    }
    Ok(())
}

fn named_by(location: &Location, artifact: Artifact) -> SampleArtifact {
    SampleArtifact {
        name: file_name(location),
        shown: location.to_string(),
        artifact,
    }
}

fn file_name(location: &Location) -> String {
    let path = location.to_string();
    let name = Path::new(&path).file_name().unwrap_or_default();
    name.display().to_string()
}

/// Data from the command line has no place in the recipe.
fn error_at(span: Option<&Span>, message: String) -> RecipeError {
    match span {
        Some(span) => span.error(message),
        None => RecipeError::plain(message),
    }
}
