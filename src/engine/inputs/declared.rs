//! The files on disk that a recipe's inputs stand for, found without reading them. A build of one target
//! needs this of the inputs that it leaves out.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::finder::{ALL_FILES, folder_search};
use super::sample_search::sample_names;
use super::source_files::ArtifactKind;
use crate::engine::options::{BuildRequest, Options};
use crate::paths::is_model_name;
use crate::recipe::{CommandSetup, Recipe, Samples};
use crate::samples::FileKind;
use crate::source::Location;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct DeclaredInput<'a> {
    pub location: &'a Location,
    purpose: InputPurpose,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum InputPurpose {
    Model,
    Samples(FileKind),
    SideFile,
    Command,
}

pub struct LocalFile {
    /// From the input's folder, and empty if the input is this file.
    pub name: PathBuf,
    pub path: PathBuf,
    pub kind: ArtifactKind,
}

impl<'a> DeclaredInput<'a> {
    /// The models, the samples and the inputs of commands. Some come more than once.
    pub fn all(recipe: &'a Recipe) -> Vec<Self> {
        let models = recipe.models.iter();
        let mut inputs = Vec::from_iter(models.map(|model| Self::model(&model.location)));
        for export in &recipe.exports {
            inputs.extend(Self::of_command(&export.setup));
        }
        for step in &recipe.steps {
            inputs.extend(step.setups().flat_map(Self::of_command));
            inputs.extend(step.samples().flat_map(Self::of_samples));
        }
        inputs
    }

    pub fn model(location: &'a Location) -> Self {
        let purpose = InputPurpose::Model;
        Self { location, purpose }
    }

    /// The data, the files that the recipe names with it, and those on disk that it need not name.
    pub fn of_samples(samples: &'a Samples) -> Vec<Self> {
        let side_file = |location| Self {
            location,
            purpose: InputPurpose::SideFile,
        };
        let mut inputs = Vec::from_iter(samples.location.iter().map(|location| Self {
            location,
            purpose: InputPurpose::Samples(samples.form.file_kind()),
        }));
        inputs.extend(
            samples
                .side_files
                .iter()
                .map(|file| side_file(&file.location)),
        );
        for search in &samples.side_searches {
            inputs.extend(first_on_disk(&search.locations).map(side_file));
        }
        inputs
    }

    pub fn of_command(setup: &'a CommandSetup) -> impl Iterator<Item = Self> {
        setup.inputs.iter().map(|input| Self {
            location: &input.location,
            purpose: InputPurpose::Command,
        })
    }

    /// None, if the input is on the hub or is made by a step.
    pub fn local_files(self, request: &BuildRequest, options: &Options) -> Result<Vec<LocalFile>> {
        let Some(path) = self.location.local() else {
            return Ok(Vec::new());
        };
        let (pattern, is_model) = match self.purpose {
            InputPurpose::Model => (None, true),
            InputPurpose::Samples(kind) => (kind.glob(), false),
            InputPurpose::SideFile => (None, false),
            InputPurpose::Command => (Some(ALL_FILES), is_model_name(path)),
        };
        if let Some(pattern) = pattern
            && path.is_dir()
        {
            let mut names = folder_search(request, options, path, pattern)?.run()?.files;
            if let InputPurpose::Samples(kind) = self.purpose {
                names = sample_names(kind, names);
            }
            let in_folder = |name: PathBuf| LocalFile {
                path: path.join(&name),
                name,
                kind: ArtifactKind::Plain,
            };
            return Ok(names.into_iter().map(in_folder).collect());
        }
        Ok(vec![LocalFile {
            name: PathBuf::new(),
            path: path.to_owned(),
            kind: if is_model {
                ArtifactKind::Model
            } else {
                ArtifactKind::Plain
            },
        }])
    }
}

/// The one that a build reads, of the places where it looks for a file.
pub fn first_on_disk(locations: &[Location]) -> Option<&Location> {
    locations
        .iter()
        .find(|location| location.local().is_some_and(Path::is_file))
}
