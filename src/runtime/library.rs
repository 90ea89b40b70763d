//! Loads ONNX Runtime's library, once for the process.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, bail};
use ort::environment::Environment;
use ort::logging::LogLevel;
use parking_lot::Mutex;

use super::install::{NotInstalled, PINNED_VERSION, install_library, pinned_folder};
use super::search::{installed_libraries, library_in};
use crate::digest::Digest;

#[derive(Clone)]
pub struct Runtime {
    pub(super) environment: Environment,
    /// The version, where the library's file name has it.
    pub version: String,
    /// The commit that it was built from.
    build: String,
    /// Empty where the system's loader found it.
    pub path: PathBuf,
    /// The path or the bare name by which a worker finds the same library.
    pub(super) opened_as: PathBuf,
}

/// A process can load the library only once.
static LOADED: Mutex<Option<Runtime>> = Mutex::new(None);

/// Serves one build, in which it tries to install the library only once. The next build looks
/// again, since the user may have installed it meanwhile.
#[derive(Default)]
pub struct RuntimeLoader {
    failure: OnceLock<NotInstalled>,
}

impl RuntimeLoader {
    /// `folder` is where qbuild keeps its own copies. Before one is installed, `before_install` gets
    /// its version, and either refuses or returns a scratch folder.
    pub fn load(
        &self,
        folder: &Path,
        before_install: impl FnOnce(&str) -> Result<PathBuf>,
    ) -> Result<Runtime> {
        let mut loaded = LOADED.lock();
        if let Some(runtime) = &*loaded {
            return Ok(runtime.clone());
        }
        if let Some(failure) = self.failure.get() {
            bail!(failure.clone());
        }
        match Runtime::find_or_install(folder, before_install) {
            Ok(runtime) => Ok(loaded.insert(runtime).clone()),
            Err(error) => {
                // Any other error is returned without being remembered.
                let failure = error.downcast::<NotInstalled>()?;
                bail!(self.failure.get_or_init(|| failure).clone())
            }
        }
    }
}

impl Runtime {
    /// What tells one runtime's results from another's.
    pub fn digest(&self) -> Digest {
        Digest::of(format!("{} {}", self.version, self.build).as_bytes())
    }

    /// For a worker, which is told the library that the build has found.
    pub(super) fn loaded_or_open(path: &Path) -> Result<Self> {
        match &*LOADED.lock() {
            Some(runtime) => Ok(runtime.clone()),
            None => Self::open(path),
        }
    }

    fn find_or_install(
        folder: &Path,
        before_install: impl FnOnce(&str) -> Result<PathBuf>,
    ) -> Result<Self> {
        if let Some(chosen) = env::var_os("ORT_DYLIB_PATH")
            && !chosen.is_empty()
        {
            return Self::open_chosen(Path::new(&chosen))
                .context("ORT_DYLIB_PATH must name ONNX Runtime's library");
        }
        let own_folder = pinned_folder(folder);
        for path in installed_libraries().chain(library_in(&own_folder)) {
            if let Ok(runtime) = Self::open(&path) {
                return Ok(runtime);
            }
        }
        let scratch = before_install(PINNED_VERSION)?;
        Self::open(&install_library(&own_folder, &scratch)?)
    }

    /// `path` is the library or its folder.
    fn open_chosen(path: &Path) -> Result<Self> {
        let library = library_in(path).unwrap_or_else(|| path.to_owned());
        // This says more of a missing file than the loader would.
        fs_err::metadata(&library)?;
        Self::open(&std::path::absolute(library)?)
    }

    fn open(path: &Path) -> Result<Self> {
        let environment = ort::init_from(path)
            .map_err(|error| anyhow!("{error}"))?
            .with_telemetry(false)
            .build()?;
        // Failures come back as errors, and its warnings are about its own optimiser.
        environment.set_log_level(LogLevel::Fatal);

        let opened_as = path.to_owned();
        let path = path.canonicalize().unwrap_or_default();
        let build = ort::info()
            .split(", ")
            .find(|part| part.contains("git-commit-id"))
            .unwrap_or(ort::info());
        Ok(Self {
            environment,
            version: version_in_name(&path),
            build: build.to_owned(),
            path,
            opened_as,
        })
    }
}

/// The numbers in a name such as `libonnxruntime.so.1.32.0` or `libonnxruntime.1.32.0.dylib`.
fn version_in_name(library: &Path) -> String {
    let name = library.file_name().unwrap_or_default().to_string_lossy();
    let numbers: Vec<&str> = name
        .split('.')
        .filter(|part| part.parse::<u32>().is_ok())
        .collect();
    numbers.join(".")
}
