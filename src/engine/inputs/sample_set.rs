//! Sample data as one step or gate reads it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::artifact::Artifact;
use crate::digest::Digest;
use crate::engine::session::Session;
use crate::recipe::Samples;
use crate::samples::{SampleFiles, SampleForm};

#[derive(Clone, Serialize, Deserialize)]
pub struct SampleSet {
    pub files: Vec<Artifact>,
    pub form: SampleForm,
    /// The array for each input that has another name.
    pub renames: BTreeMap<String, String>,
    pub labels: Option<String>,
    /// How many samples are read at most.
    limit: usize,
}

impl SampleSet {
    pub fn new(files: Vec<Artifact>, form: SampleForm) -> Self {
        Self {
            files,
            form,
            renames: BTreeMap::new(),
            labels: None,
            limit: usize::MAX,
        }
    }

    /// The same files with one step's settings. Steps that name the same files share their reading.
    pub fn read_as(mut self, samples: &Samples, labels: Option<String>) -> Self {
        if let Some((_, rows)) = samples.text {
            self.form = SampleForm::Text(rows);
        }
        Self {
            renames: samples.inputs.clone(),
            labels,
            ..self
        }
    }

    /// At most `limit` samples, without their labels.
    pub fn first(&self, limit: usize) -> Self {
        Self {
            labels: None,
            limit,
            ..self.clone()
        }
    }

    pub fn digest(&self) -> Result<Digest> {
        let files: Vec<Digest> = self.files.iter().map(|file| file.digest).collect();
        Ok(Digest::of_json(&(
            files,
            self.form,
            &self.renames,
            &self.labels,
            self.limit as u32,
        ))?)
    }

    /// Runs `work` on the files, and fails if any did not stay the same throughout.
    pub fn read<T>(
        &self,
        session: &Session,
        work: impl FnOnce(&SampleFiles) -> Result<T>,
    ) -> Result<T> {
        let result = work(&self.sample_files(session)?);
        for file in &self.files {
            file.require_unchanged(session)?;
        }
        result
    }

    /// Whether the two have a file's samples in common, under any name.
    pub fn overlaps(&self, other: &Self, session: &Session) -> bool {
        let theirs = other.fingerprints(session);
        // Either file may have more arrays, such as labels.
        self.fingerprints(session).iter().any(|ours| {
            theirs
                .iter()
                .any(|theirs| ours.is_subset(theirs) || theirs.is_subset(ours))
        })
    }

    fn fingerprints(&self, session: &Session) -> Vec<BTreeSet<String>> {
        if let SampleForm::Text(_) = self.form {
            return vec![[self.files[0].digest.to_string()].into()];
        }
        self.sample_files(session)
            .map(|files| files.fingerprints())
            .unwrap_or_default()
    }

    fn sample_files(&self, session: &Session) -> Result<SampleFiles> {
        Ok(SampleFiles {
            paths: self
                .files
                .iter()
                .map(|file| file.path(session))
                .collect::<Result<_>>()?,
            form: self.form,
            renames: self.renames.clone(),
            labels: self.labels.clone(),
            limit: self.limit,
        })
    }
}
