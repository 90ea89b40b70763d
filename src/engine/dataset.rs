//! The files of one piece of sample data, hashed like any source.

use std::path::PathBuf;

use anyhow::Result;

use super::Session;
use super::source::{Kind, Source};
use crate::digest::Digest;
use crate::recipe::{RecipeError, Samples};
use crate::runtime::SampleFiles;
use crate::source::Location;

pub struct Dataset {
    pub sources: Vec<Source>,
    is_stacked: bool,
}

/// A data set as one step or gate reads it.
#[derive(Clone, Copy)]
pub struct Feed<'a> {
    pub dataset: &'a Dataset,
    pub samples: &'a Samples,
    pub labels: Option<&'a str>,
    pub limit: usize,
}

impl Dataset {
    pub fn open(session: &Session, samples: &Samples) -> Result<Self> {
        let blame = |message: String| {
            samples.span.as_ref().map_or_else(|| RecipeError::plain(&message), |span| span.error(&message))
        };
        let Some(folder) = samples.location.local().filter(|path| path.is_dir()) else {
            let path = samples
                .location
                .fetch(&session.hub)?
                .ok_or_else(|| blame(format!("{} does not exist", samples.location)))?;
            return Ok(Self {
                sources: vec![Source::open(session, &samples.location, path, Kind::Plain)?],
                is_stacked: true,
            });
        };
        let mut paths = fs_err::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<PathBuf>>>()?;
        // macOS leaves `._0.npz` beside a file that it copies.
        let is_hidden = |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        paths.retain(|path| {
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npz"))
                && path.is_file()
                && !is_hidden(path)
        });
        paths.sort();
        if paths.is_empty() {
            return Err(blame(format!("the folder {} has no .npz file", folder.display())).into());
        }
        let open = |path: PathBuf| Source::open(session, &Location::Local(path.clone()), path, Kind::Plain);
        Ok(Self { sources: paths.into_iter().map(open).collect::<Result<_>>()?, is_stacked: false })
    }
}

impl Feed<'_> {
    pub fn digest(&self) -> Result<Digest> {
        let files: Vec<Digest> = self.dataset.sources.iter().map(Source::digest).collect();
        Ok(Digest::of_json(&(files, self.dataset.is_stacked, &self.samples.inputs, self.labels, self.limit as u32))?)
    }

    pub fn files(&self) -> SampleFiles {
        SampleFiles {
            paths: self.dataset.sources.iter().map(|source| source.paths[0].clone()).collect(),
            is_stacked: self.dataset.is_stacked,
            renames: self.samples.inputs.clone(),
            labels: self.labels.map(str::to_owned),
            limit: self.limit,
        }
    }

    /// Runs `work` on the files, and fails if any did not stay the same throughout.
    pub fn read<T>(&self, session: &Session, work: impl FnOnce(&SampleFiles) -> Result<T>) -> Result<T> {
        let result = work(&self.files());
        self.dataset.sources.iter().try_for_each(|source| source.while_unchanged(session, || Ok(()))).and(result)
    }
}
