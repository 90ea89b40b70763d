//! Sample data as one step or gate reads it: one form, or a list of them.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::artifact::Artifact;
use super::sample_group::{Decoding, GroupShare, SampleGroup};
use crate::digest::Digest;
use crate::engine::session::Session;
use crate::samples::Split;

#[derive(Clone, Serialize, Deserialize)]
pub struct SampleSet {
    /// One for each form, and never none.
    groups: Vec<SampleGroup>,
    /// The groups divide its limit among them.
    pub share: GroupShare,
}

impl SampleSet {
    /// `None` if there is no group.
    pub fn of(groups: Vec<SampleGroup>) -> Option<Self> {
        if groups.is_empty() {
            return None;
        }
        Some(Self {
            groups,
            share: GroupShare::ALL,
        })
    }

    pub fn groups(&self) -> &[SampleGroup] {
        &self.groups
    }

    /// Its settings say how all groups are decoded to words.
    pub fn leading_group(&self) -> &SampleGroup {
        &self.groups[0]
    }

    pub fn decoding(&self) -> Option<&Decoding> {
        self.leading_group().decoding.as_ref()
    }

    /// At most `limit` samples, without their labels.
    pub fn first(&self, limit: usize) -> Self {
        let mut first = self.clone();
        first.share.limit = limit;
        for group in &mut first.groups {
            group.labels = None;
        }
        first
    }

    pub fn half(&self, half: Split) -> Self {
        let mut samples = self.clone();
        samples.share.half = Some(half);
        samples
    }

    /// The same samples, decoded to words as `other` is, where they are of its kind.
    pub fn decoded_like(mut self, other: &Self) -> Self {
        for group in &mut self.groups {
            group.decode_like(other.leading_group());
        }
        self
    }

    /// The samples of the model that the files feed.
    pub fn for_encoder(&self) -> Self {
        Self {
            groups: self.groups.iter().map(SampleGroup::for_encoder).collect(),
            share: self.share,
        }
    }

    pub fn all_files(&self) -> impl Iterator<Item = &Artifact> {
        self.groups.iter().flat_map(SampleGroup::all_files)
    }

    pub fn models(&self) -> impl Iterator<Item = &Artifact> {
        self.groups.iter().flat_map(SampleGroup::models)
    }

    /// A list of one form has that form's digest.
    pub fn digest(&self) -> Result<Digest> {
        let digests = self.groups.iter().map(|group| group.digest(self.share));
        match digests.collect::<Result<Vec<Digest>>>()?.as_slice() {
            [only] => Ok(*only),
            several => Ok(Digest::of_json(&several)?),
        }
    }

    /// Whether the two have samples in common.
    pub fn overlaps(&self, other: &Self, session: &Session) -> bool {
        self.groups.iter().any(|ours| {
            let mut theirs = other.groups.iter();
            theirs.any(|theirs| ours.overlaps(theirs, session))
        })
    }
}
