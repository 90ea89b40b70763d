//! Writes a model that exists only in the cache to where ONNX Runtime can open it.

use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;

use crate::digest::Digest;
use crate::engine::inputs::ArtifactStorage;
use crate::onnx::DataFiles;
use crate::runtime::{LoadedModel, Purpose, Runtime};

/// The files go when this does.
pub struct StagedModel {
    _folder: TempDir,
    path: PathBuf,
    pub bytes: u64,
    runtime: Runtime,
}

impl StagedModel {
    pub fn new(storage: ArtifactStorage, model: &[u8]) -> Result<Self> {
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
        })
    }

    pub fn load(&self, purpose: Purpose) -> Result<LoadedModel> {
        self.runtime.open_model(&self.path, purpose)
    }
}

/// A model loaded as users load it.
pub struct DeployedModel {
    pub model: LoadedModel,
    _files: StagedModel,
}

impl DeployedModel {
    pub fn new(storage: ArtifactStorage, graph: Digest) -> Result<Self> {
        let session = storage.session;
        let files = StagedModel::new(storage, &session.store.read(graph)?)?;
        let model = files.load(Purpose::Deploy(session.options.jobs))?;
        Ok(Self {
            model,
            _files: files,
        })
    }
}

/// What tells one runtime's results from another's.
pub fn runtime_digest(runtime: &Runtime) -> Digest {
    Digest::of(format!("{} {}", runtime.version, runtime.build).as_bytes())
}
