//! The files of one piece of sample data, hashed like any source.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::Inputs;
use super::source::{Kind, Source};
use crate::digest::Digest;
use crate::engine::Session;
use crate::recipe::{RecipeError, Samples};
use crate::runtime::{SampleFiles, SampleForm};
use crate::source::Location;

pub struct Dataset {
    pub sources: Vec<Source>,
    is_folder: bool,
}

/// A data set as one step or gate reads it.
#[derive(Clone, Copy)]
pub struct Feed<'a> {
    pub sources: &'a [Source],
    pub form: SampleForm,
    /// The array for each input that has another name.
    pub renames: &'a BTreeMap<String, String>,
    pub labels: Option<&'a str>,
    pub limit: usize,
}

impl Dataset {
    pub fn open(session: &Session, inputs: &Inputs, samples: &Samples) -> Result<Self> {
        let blame = |message: String| {
            samples
                .span
                .as_ref()
                .map_or_else(|| RecipeError::plain(&message), |span| span.error(&message))
        };
        let open = |location: &Location| {
            Ok(inputs
                .find(session, location, Kind::Plain)?
                .ok_or_else(|| blame(format!("{location} does not exist")))?)
        };
        let listing = if samples.text.is_none() {
            inputs.list(session, &samples.location, "*.npz")?
        } else {
            None
        };
        let is_folder = listing.is_some();
        let files = listing.map_or_else(
            || samples.files(),
            |files| files.into_iter().map(|(_, file)| file).collect(),
        );
        if files.is_empty() {
            return Err(blame(format!("the folder {} has no .npz file", samples.location)).into());
        }
        Ok(Self {
            sources: files.iter().map(open).collect::<Result<_>>()?,
            is_folder,
        })
    }

    pub fn feed<'a>(&'a self, samples: &'a Samples, labels: Option<&'a str>) -> Feed<'a> {
        let form = match samples.text {
            Some((_, rows)) => SampleForm::Text(rows),
            None if self.is_folder => SampleForm::Folder,
            None => SampleForm::Stacked,
        };
        Feed {
            sources: &self.sources,
            form,
            renames: &samples.inputs,
            labels,
            limit: usize::MAX,
        }
    }
}

impl Feed<'_> {
    pub fn digest(&self) -> Result<Digest> {
        let files: Vec<Digest> = self.sources.iter().map(Source::digest).collect();
        Ok(Digest::of_json(&(
            files,
            self.form,
            self.renames,
            self.labels,
            self.limit as u32,
        ))?)
    }

    pub fn files(&self, session: &Session) -> Result<SampleFiles> {
        Ok(SampleFiles {
            paths: self
                .sources
                .iter()
                .map(|source| source.path(session))
                .collect::<Result<_>>()?,
            form: self.form,
            renames: self.renames.clone(),
            labels: self.labels.map(str::to_owned),
            limit: self.limit,
        })
    }

    /// For each file, what tells its samples from others under any name.
    pub fn fingerprints(&self, session: &Session) -> Vec<BTreeSet<String>> {
        match self.form {
            SampleForm::Text(_) => vec![[self.sources[0].digest().to_string()].into()],
            _ => self
                .files(session)
                .map(|files| files.fingerprints())
                .unwrap_or_default(),
        }
    }

    /// Runs `work` on the files, and fails if any did not stay the same throughout.
    pub fn read<T>(
        &self,
        session: &Session,
        work: impl FnOnce(&SampleFiles) -> Result<T>,
    ) -> Result<T> {
        let result = work(&self.files(session)?);
        self.sources
            .iter()
            .try_for_each(|source| source.while_unchanged(session, || Ok(())))
            .and(result)
    }
}
