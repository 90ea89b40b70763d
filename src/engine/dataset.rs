//! The files of one piece of sample data, hashed like any source.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;

use super::Session;
use super::source::{Kind, Source};
use crate::digest::Digest;
use crate::recipe::{RecipeError, Samples};
use crate::runtime::{Form, SampleFiles};
use crate::source::Location;

pub struct Dataset {
    pub sources: Vec<Source>,
    is_folder: bool,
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
        let Some(folder) = samples.location.local().filter(|path| path.is_dir() && samples.text.is_none()) else {
            let open = |location: &Location| {
                let path = location.fetch(&session.hub)?.ok_or_else(|| blame(format!("{location} does not exist")))?;
                Source::open(session, location, path, Kind::Plain)
            };
            return Ok(Self { sources: samples.files().iter().map(open).collect::<Result<_>>()?, is_folder: false });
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
        Ok(Self { sources: paths.into_iter().map(open).collect::<Result<_>>()?, is_folder: true })
    }
}

impl Feed<'_> {
    pub fn digest(&self) -> Result<Digest> {
        let files: Vec<Digest> = self.dataset.sources.iter().map(Source::digest).collect();
        Ok(Digest::of_json(&(files, self.form(), &self.samples.inputs, self.labels, self.limit as u32))?)
    }

    pub fn files(&self) -> SampleFiles {
        SampleFiles {
            paths: self.dataset.sources.iter().map(|source| source.paths[0].clone()).collect(),
            form: self.form(),
            renames: self.samples.inputs.clone(),
            labels: self.labels.map(str::to_owned),
            limit: self.limit,
        }
    }

    /// For each file, what tells its samples from others under any name.
    pub fn fingerprints(&self) -> Vec<BTreeSet<String>> {
        match self.form() {
            Form::Text(_) => vec![[self.dataset.sources[0].digest().to_string()].into()],
            _ => self.files().fingerprints(),
        }
    }

    fn form(&self) -> Form {
        match self.samples.text {
            Some((_, rows)) => Form::Text(rows),
            None if self.dataset.is_folder => Form::Folder,
            None => Form::Stacked,
        }
    }

    /// Runs `work` on the files, and fails if any did not stay the same throughout.
    pub fn read<T>(&self, session: &Session, work: impl FnOnce(&SampleFiles) -> Result<T>) -> Result<T> {
        let result = work(&self.files());
        self.dataset.sources.iter().try_for_each(|source| source.while_unchanged(session, || Ok(()))).and(result)
    }
}
