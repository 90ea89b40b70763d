//! How far each action has come, and what it has produced.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::inputs::{Artifact, PublishedSource, SampleGroup};
use crate::digest::Digest;
use crate::reports::{Ranking, StepReport, WrittenSamples};

#[derive(Default)]
pub struct ActionState {
    pub progress: Progress,
    /// Of its last success. It outlasts a failed repair, since what was published from it stays.
    pub last_produced: Option<Arc<Produced>>,
    /// Present for exports and conversions, which are the steps that users see.
    pub report: Option<StepReport>,
    pub errors: Vec<anyhow::Error>,
    /// One of its blobs proved damaged. From then on its cached result counts only if all are sound.
    pub is_suspect: bool,
}

#[derive(Clone, Default)]
pub enum Progress {
    #[default]
    Waiting,
    Done(Arc<Produced>),
    /// It has no result, because this is a dry run or because a source could not be read.
    Unavailable,
    /// It did not run, because of a failure elsewhere.
    Stopped,
    Failed,
    /// It met a damaged blob, and runs again once that blob's producer has.
    NeedsRepair(Digest),
    /// It waits for an action that needs a repair.
    Postponed,
}

pub struct Produced {
    pub product: Product,
    /// The blobs in the cache that the product consists of.
    pub blobs: Vec<Digest>,
}

pub enum Product {
    /// A source model, or a step's result.
    Model(Artifact),
    /// What a command gets or writes. A single file that it gets has an empty name.
    Files(Arc<BTreeMap<String, Artifact>>),
    PublishedSources(Vec<PublishedSource>),
    Samples(Box<SampleGroup>),
    Ranking(Ranking),
    WrittenSamples(WrittenSamples),
    /// A check that passed, or files that are in place.
    Nothing,
}

impl Progress {
    pub fn done(product: Product, blobs: Vec<Digest>) -> Self {
        Self::Done(Arc::new(Produced { product, blobs }))
    }

    pub fn passed() -> Self {
        Self::done(Product::Nothing, Vec::new())
    }

    /// For the product of an action that only reads.
    pub fn read(product: Product) -> Self {
        let artifacts = product.artifacts().into_iter();
        let blobs = artifacts.flat_map(Artifact::index_blobs).copied().collect();
        Self::done(product, blobs)
    }
}

impl Product {
    pub fn artifacts(&self) -> Vec<&Artifact> {
        match self {
            Self::Model(model) => vec![model],
            Self::Files(files) => files.values().collect(),
            Self::PublishedSources(files) => files.iter().map(|file| &file.artifact).collect(),
            Self::Samples(samples) => samples.all_files().chain(samples.models()).collect(),
            Self::Ranking(_) | Self::WrittenSamples(_) | Self::Nothing => Vec::new(),
        }
    }
}
