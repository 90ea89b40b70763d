//! Writes a model that exists only in the cache to where ONNX Runtime can open it.

use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;

use crate::digest::Digest;
use crate::engine::inputs::ArtifactStorage;
use crate::onnx::{DataFiles, Interface};
use crate::runtime::{LoadedModel, Purpose, Runtime};
use crate::samples::fill_in_head_sizes;

/// The files go when this does.
pub struct StagedModel<'a> {
    _folder: TempDir,
    path: PathBuf,
    pub bytes: u64,
    runtime: Runtime,
    storage: ArtifactStorage<'a>,
}

impl<'a> StagedModel<'a> {
    pub fn new(storage: ArtifactStorage<'a>, model: &[u8]) -> Result<Self> {
        let runtime = storage.session.runtime()?;
        let folder = storage.session.scratch_folder()?;
        let path = folder.path().join("model.onnx");
        let layout = DataFiles {
            wanted: Some(true),
            name: "data".to_owned(),
            chunk_bytes: None,
        };
        let bytes = storage.write_model(model, &layout, &path)?;
        Ok(Self {
            _folder: folder,
            path,
            bytes,
            runtime,
            storage,
        })
    }

    pub fn load(&self, purpose: Purpose) -> Result<LoadedModel> {
        let ArtifactStorage {
            session, artifact, ..
        } = self.storage;
        let options = session.options;
        let mut model = LoadedModel::load(
            &self.runtime,
            &self.path,
            purpose,
            &options.workers,
            &options.cancel,
        )?;
        // A part of a model may lack the nodes that show those sizes.
        fill_in_head_sizes(&mut model.inputs, || session.store.read(artifact.digest))?;
        Ok(model)
    }
}

/// A loaded model, with the files that it may still read.
pub struct OpenModel<'a> {
    pub model: LoadedModel,
    pub interface: Interface,
    _files: StagedModel<'a>,
}

impl<'a> OpenModel<'a> {
    pub fn new(storage: ArtifactStorage<'a>, model: &[u8], purpose: Purpose) -> Result<Self> {
        let files = StagedModel::new(storage, model)?;
        Ok(Self {
            model: files.load(purpose)?,
            interface: Interface::of(model)?,
            _files: files,
        })
    }

    /// Loaded as users load it.
    pub fn deployed(storage: ArtifactStorage<'a>, graph: Digest, threads: usize) -> Result<Self> {
        let model = storage.session.store.read(graph)?;
        Self::new(storage, &model, Purpose::Deploy(threads))
    }
}
