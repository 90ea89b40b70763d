//! The samples of one form, as a step or a gate reads them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::artifact::Artifact;
use crate::decoding::{DecodingOptions, PartRole};
use crate::digest::Digest;
use crate::engine::session::Session;
use crate::recipe::Samples;
use crate::samples::{
    ConstantValue, FileKind, Picking, SampleFile, SampleFiles, SampleForm, SideFile, Split,
    fingerprint,
};

/// Raise this when the same images, clips or lines would give other feeds.
const PREPARATION_VERSION: u32 = 1;
/// Raise this when decoding would take other steps.
const DECODING_VERSION: u32 = 1;
/// Raise this when a model would write other text.
const WRITING_VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub struct SampleGroup {
    pub files: Vec<SampleArtifact>,
    pub side_files: BTreeMap<SideFile, SampleArtifact>,
    pub form: SampleForm,
    /// The array or the role for each input that has another name.
    pub renames: BTreeMap<String, String>,
    pub values: BTreeMap<String, ConstantValue>,
    pub labels: Option<String>,
    pub subfolders: Vec<String>,
    pub picking: Picking,
    pub decoding: Option<Decoding>,
    /// The fp32 model, if it writes the samples.
    pub author: Option<Artifact>,
}

/// Which of a group's samples are read.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct GroupShare {
    /// At most so many.
    pub limit: usize,
    /// Only every other one, of those that `picking` leaves.
    pub half: Option<Split>,
}

impl GroupShare {
    pub const ALL: Self = Self {
        limit: usize::MAX,
        half: None,
    };

    /// How many of the first samples hold the share.
    pub fn reach(self) -> usize {
        match self.half {
            Some(_) => self.limit.saturating_mul(2),
            None => self.limit,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SampleArtifact {
    /// From its folder, with `/`.
    pub name: String,
    /// As messages name it.
    pub shown: String,
    pub artifact: Artifact,
}

/// The fp32 models that turn samples into tokens.
#[derive(Clone, Serialize, Deserialize)]
pub struct Decoding {
    pub options: DecodingOptions,
    pub parts: BTreeMap<PartRole, ModelPart>,
    /// The part that the step converts.
    pub own: PartRole,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ModelPart {
    /// In the recipe.
    pub name: String,
    pub model: Artifact,
}

impl SampleGroup {
    pub fn new(files: Vec<SampleArtifact>, form: SampleForm) -> Self {
        Self {
            files,
            side_files: BTreeMap::new(),
            form,
            renames: BTreeMap::new(),
            values: BTreeMap::new(),
            labels: None,
            subfolders: Vec::new(),
            picking: Picking::default(),
            decoding: None,
            author: None,
        }
    }

    /// The same files with one step's settings. Steps that name the same files share their reading.
    pub fn read_as(mut self, samples: &Samples, labels: Option<String>) -> Self {
        if self.form.file_kind() != FileKind::Arrays {
            self.form = samples.form.clone();
        }
        Self {
            renames: samples.inputs.clone(),
            values: samples.values.clone(),
            picking: samples.picking,
            labels,
            ..self
        }
    }

    /// Has the samples decoded to words as `other` is, if they are of its kind.
    pub(super) fn decode_like(&mut self, other: &Self) {
        if self.decoding.is_none() && self.form.file_kind() == other.form.file_kind() {
            self.decoding.clone_from(&other.decoding);
            for (kind, file) in &other.side_files {
                if matches!(kind, SideFile::Generation | SideFile::Vocabulary) {
                    self.side_files.entry(*kind).or_insert_with(|| file.clone());
                }
            }
        }
    }

    /// Present if the step's model is fed by decoding, and not straight from the files.
    pub fn fed_by_decoding(&self) -> Option<&Decoding> {
        let decoding = self.decoding.as_ref();
        decoding.filter(|decoding| decoding.own != PartRole::Encoder)
    }

    /// The samples of the model that the files feed.
    pub fn for_encoder(&self) -> Self {
        Self {
            decoding: None,
            labels: None,
            ..self.clone()
        }
    }

    /// The data, then the files that say how to read it.
    pub fn all_files(&self) -> impl Iterator<Item = &Artifact> {
        let files = self.files.iter().chain(self.side_files.values());
        files.map(|file| &file.artifact)
    }

    /// The models that decode the samples, or write them.
    pub fn models(&self) -> impl Iterator<Item = &Artifact> {
        let parts = self
            .decoding
            .iter()
            .flat_map(|decoding| decoding.parts.values());
        parts.map(|part| &part.model).chain(&self.author)
    }

    pub fn digest(&self, share: GroupShare) -> Result<Digest> {
        let files: Vec<Digest> = self.all_files().map(|file| file.digest).collect();
        let basics = (
            files,
            &self.form,
            &self.renames,
            &self.labels,
            share.limit as u32,
        );
        // Plain arrays and running text have none, so that caches keep their results.
        let details = self.details(share.half);
        if details.is_empty() {
            return Ok(Digest::of_json(&basics)?);
        }
        Ok(Digest::of_json(&(basics, details))?)
    }

    /// What else decides the feeds. A file's name counts only where it is read.
    fn details(&self, half: Option<Split>) -> Map<String, Value> {
        let mut details = Map::new();
        let mut add = |key: &str, value: Value| details.insert(key.to_owned(), value);
        let has_folder_labels = self.labels.is_some() && self.form.file_kind().is_media();
        if self.form == SampleForm::NpyFolder || has_folder_labels {
            let names = Vec::from_iter(self.files.iter().map(|file| &file.name));
            add("names", json!([names, self.subfolders]));
        }
        if let SampleForm::Lines(_) = self.form {
            add("lines", json!([self.files[0].extension(), self.picking]));
        }
        if let SampleForm::Lines(_) | SampleForm::Images(_) | SampleForm::Audio(_) = self.form {
            add("preparation", json!(PREPARATION_VERSION));
        }
        for (kind, file) in &self.side_files {
            if *kind != SideFile::Tokenizer {
                add(&format!("{kind:?}"), json!(file.extension()));
            }
        }
        if let Some(half) = half {
            add("half", json!(half));
        }
        if !self.values.is_empty() {
            add("values", json!(self.values));
        }
        if let Some(author) = &self.author {
            add("author", json!([WRITING_VERSION, author.digest]));
        }
        if let Some(decoding) = &self.decoding {
            let models = Vec::from_iter(self.models().map(|model| model.digest));
            add(
                "decoding",
                json!([DECODING_VERSION, decoding.options, models, decoding.own]),
            );
        }
        details
    }

    /// Runs `work` on the files, and fails if any did not stay the same throughout.
    pub fn read<T>(
        &self,
        session: &Session,
        work: impl FnOnce(SampleFiles) -> Result<T>,
    ) -> Result<T> {
        let result = work(self.sample_files(session)?);
        for file in self.all_files() {
            file.require_unchanged(session)?;
        }
        result
    }

    /// Whether the two have a file's samples in common, under any name.
    pub(super) fn overlaps(&self, other: &Self, session: &Session) -> bool {
        let kind = self.form.file_kind();
        if kind != other.form.file_kind() {
            return false;
        }
        if let (SampleForm::Generated(ours), SampleForm::Generated(theirs)) =
            (&self.form, &other.form)
        {
            return ours.seed == theirs.seed;
        }
        if kind == FileKind::Arrays {
            let theirs = other.fingerprints(session);
            // Either may have more arrays, such as labels.
            return self.fingerprints(session).iter().any(|ours| {
                theirs
                    .iter()
                    .any(|theirs| ours.is_subset(theirs) || theirs.is_subset(ours))
            });
        }
        let theirs: HashSet<Digest> = other
            .files
            .iter()
            .map(|file| file.artifact.digest)
            .collect();
        let share_a_file = self
            .files
            .iter()
            .any(|file| theirs.contains(&file.artifact.digest));
        share_a_file && (kind.is_media() || self.picking.may_overlap(other.picking))
    }

    /// The arrays of each `.npz` file. All `.npy` files count as one.
    fn fingerprints(&self, session: &Session) -> Vec<BTreeSet<String>> {
        if let SampleForm::StackedNpy | SampleForm::NpyFolder = self.form {
            let digests = self
                .files
                .iter()
                .map(|file| file.artifact.digest.to_string());
            return vec![digests.collect()];
        }
        let is_input = |name: &str| {
            self.renames.is_empty() || self.renames.values().any(|array| array == name)
        };
        let paths = self
            .files
            .iter()
            .flat_map(|file| file.artifact.path(session));
        paths
            .filter_map(|path| fingerprint(&path, is_input))
            .collect()
    }

    fn sample_files(&self, session: &Session) -> Result<SampleFiles> {
        let mut side_files = BTreeMap::new();
        for (kind, file) in &self.side_files {
            side_files.insert(*kind, file.on_disk(session)?);
        }
        let files = self.files.iter().map(|file| file.on_disk(session));
        Ok(SampleFiles {
            files: files.collect::<Result<_>>()?,
            form: self.form.clone(),
            side_files,
            renames: self.renames.clone(),
            values: self.values.clone(),
            labels: self.labels.clone(),
            subfolders: self.subfolders.clone(),
            picking: self.picking,
            limit: usize::MAX,
            generated_rows: Vec::new(),
        })
    }
}

impl SampleArtifact {
    fn extension(&self) -> String {
        let extension = Path::new(&self.name).extension().unwrap_or_default();
        extension.to_string_lossy().to_lowercase()
    }

    fn on_disk(&self, session: &Session) -> Result<SampleFile> {
        Ok(SampleFile {
            path: self.artifact.path(session)?,
            name: self.name.clone(),
            shown: self.shown.clone(),
        })
    }
}
