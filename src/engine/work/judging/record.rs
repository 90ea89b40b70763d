//! Runs the fp32 model once on each feed, however many candidates are compared with it.

use std::time::Duration;

use anyhow::Result;
use tempfile::TempDir;

use crate::digest::Digest;
use crate::engine::inputs::ArtifactStorage;
use crate::engine::work::staged::OpenModel;
use crate::runtime::{Purpose, Reference, Tensor};

pub struct RecordedModel<'a> {
    storage: ArtifactStorage<'a>,
    model: Vec<u8>,
    open: Option<OpenModel<'a>>,
    /// Has a file of outputs for each digest of feeds.
    folder: TempDir,
    slowest_run: Duration,
}

impl<'a> RecordedModel<'a> {
    pub fn new(storage: ArtifactStorage<'a>, model: Vec<u8>) -> Result<Self> {
        Ok(Self {
            storage,
            model,
            open: None,
            folder: storage.session.scratch_folder()?,
            slowest_run: Duration::ZERO,
        })
    }

    /// Frees its memory. It is loaded again for a feed that is new.
    pub fn close(&mut self) {
        self.open = None;
    }
}

impl Reference for RecordedModel<'_> {
    fn outputs_for(&mut self, feeds: &[Tensor]) -> Result<Vec<Tensor>> {
        let path = self
            .folder
            .path()
            .join(Digest::of(&Tensor::encode_all(feeds)?).to_string());
        if path.exists() {
            return Ok(Tensor::decode_all(&fs_err::read(path)?)?);
        }
        let open = match &mut self.open {
            Some(open) => open,
            None => {
                let purpose = Purpose::Deploy(self.storage.session.options.jobs);
                self.open
                    .insert(OpenModel::new(self.storage, &self.model, purpose)?)
            }
        };
        let outputs = open.model.run(feeds)?;
        self.slowest_run = self.slowest_run.max(open.model.slowest_run());
        fs_err::write(path, Tensor::encode_all(&outputs)?)?;
        Ok(outputs)
    }

    fn slowest_run(&self) -> Duration {
        self.slowest_run
    }
}
