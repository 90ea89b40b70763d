//! Finds ONNX Runtime's library, or installs the official wheel that has it.

use std::env::{self, consts};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use ort::environment::Environment;
use ort::logging::LogLevel;
use parking_lot::Mutex;

use crate::scratch;

const PINNED: &str = "1.32.0";
const IN_WHEEL: &str = "onnxruntime/capi";

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "this step runs the model, which needs ONNX Runtime, and {0}; \
     run `pip install onnxruntime`, or set ORT_DYLIB_PATH to its library"
)]
pub struct NotInstalled(pub String);

#[derive(Clone)]
pub struct Runtime {
    pub(super) environment: Environment,
    /// The version, where the library's file name has it.
    pub version: String,
    /// The commit that it was built from.
    pub build: String,
    /// Empty where the system's loader found it.
    pub path: PathBuf,
}

/// A process can load the library only once, and tries to install it only once.
static LOADED: Mutex<Option<Result<Runtime, NotInstalled>>> = Mutex::new(None);

impl Runtime {
    /// `folder` is where qbuild keeps its own copy. `install` is asked for a scratch folder before one is made,
    /// and may refuse.
    pub fn load(folder: &Path, install: impl FnOnce(&str) -> Result<PathBuf>) -> Result<Self> {
        let mut loaded = LOADED.lock();
        let outcome = match loaded.take() {
            Some(outcome) => outcome,
            None => Self::find(folder, install)
                .map(Ok)
                .or_else(|error| error.downcast().map(Err))?,
        };
        Ok(loaded.insert(outcome).clone()?)
    }

    fn find(folder: &Path, install: impl FnOnce(&str) -> Result<PathBuf>) -> Result<Self> {
        if let Some(path) = env::var_os("ORT_DYLIB_PATH")
            .filter(|path| !path.is_empty())
            .map(PathBuf::from)
        {
            let path = library_in(&path).unwrap_or(path);
            fs_err::metadata(&path).context("ORT_DYLIB_PATH must name ONNX Runtime's library")?;
            return Self::open(&std::path::absolute(&path)?)
                .context("ORT_DYLIB_PATH must name ONNX Runtime's library");
        }
        let own = folder.join(format!("{PINNED}-{}-{}", consts::OS, consts::ARCH));
        let found = search_folders().filter_map(|folder| library_in(&folder));
        let system = PathBuf::from(format!(
            "{}onnxruntime{}",
            consts::DLL_PREFIX,
            consts::DLL_SUFFIX
        ));
        let mut candidates = found.chain([system]).chain(library_in(&own));
        if let Some(runtime) = candidates.find_map(|path| Self::open(&path).ok()) {
            return Ok(runtime);
        }
        let scratch = scratch::folder_in(&install(PINNED)?)?;
        let library = install_wheel(scratch.path())?;
        let target = own.join(library.file_name().unwrap_or_default());
        fs_err::File::open(&library)?.sync_all()?;
        fs_err::create_dir_all(&own)?;
        fs_err::rename(library, &target)?;
        Self::open(&std::path::absolute(target)?)
    }

    fn open(path: &Path) -> Result<Self> {
        let environment = ort::init_from(path)
            .map_err(|error| anyhow!("{error}"))?
            .with_telemetry(false)
            .build()?;
        // Failures come back as errors, and its warnings are about its own optimiser.
        environment.set_log_level(LogLevel::Fatal);
        let real = path.canonicalize().unwrap_or_default();
        let name = real.file_name().unwrap_or_default().to_string_lossy();
        let numbers: Vec<&str> = name
            .split('.')
            .filter(|part| part.parse::<u32>().is_ok())
            .collect();
        let commit = ort::info()
            .split(", ")
            .find(|part| part.contains("git-commit-id"))
            .unwrap_or(ort::info());
        Ok(Self {
            environment,
            version: numbers.join("."),
            build: commit.to_owned(),
            path: real,
        })
    }
}

/// Beside qbuild's own install, in the active Python environment, then in the system's folders.
fn search_folders() -> impl Iterator<Item = PathBuf> {
    let beside = env::current_exe()
        .ok()
        .and_then(|program| Some(program.parent()?.to_owned()));
    let own_prefix = beside
        .as_ref()
        .and_then(|folder| Some(folder.parent()?.to_owned()));
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(env::var_os)
        .map(PathBuf::from);
    let in_prefixes = own_prefix.into_iter().chain(active).flat_map(|prefix| {
        let pythons = std::fs::read_dir(prefix.join("lib"))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let pythons = pythons.filter(|path| {
            path.file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"python"))
        });
        let sites = pythons
            .chain([prefix.join("Lib")])
            .map(|folder| folder.join("site-packages").join(IN_WHEEL));
        sites.chain([prefix.join("lib")]).collect::<Vec<_>>()
    });
    let system = [
        "/usr/local/lib",
        "/opt/homebrew/lib",
        &format!("/usr/lib/{}-linux-gnu", consts::ARCH),
        "/usr/lib64",
        "/usr/lib",
    ]
    .map(PathBuf::from);
    beside
        .into_iter()
        .chain(in_prefixes)
        .chain(std::iter::once_with(ask_python).flatten())
        .chain(system)
}

fn ask_python() -> Option<PathBuf> {
    // Without the first statement, a folder called onnxruntime in the working directory would be found.
    let script = "import sys; sys.path[:] = filter(None, sys.path); import importlib.util as u; print(u.find_spec('onnxruntime').submodule_search_locations[0])";
    let ask = |python| {
        Command::new(python)
            .args(["-c", script])
            .stdin(Stdio::null())
            .output()
            .ok()
            .filter(|done| done.status.success())
    };
    Some(
        Path::new(
            String::from_utf8(["python3", "python"].into_iter().find_map(ask)?.stdout)
                .ok()?
                .trim(),
        )
        .join("capi"),
    )
}

fn library_in(folder: &Path) -> Option<PathBuf> {
    let is_library = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        name.starts_with(&format!("{}onnxruntime.", consts::DLL_PREFIX))
            && name.contains(consts::DLL_SUFFIX)
    };
    let found = std::fs::read_dir(folder)
        .ok()?
        .flatten()
        .map(|entry| entry.path())
        .filter(is_library)
        .max()?;
    std::path::absolute(found).ok()
}

/// Returns the library's path in `target`.
fn install_wheel(target: &Path) -> Result<PathBuf> {
    let installers: [&[&str]; 4] = [
        &["python3", "-m", "pip"],
        &["uv", "pip"],
        &["python", "-m", "pip"],
        &["pip"],
    ];
    let mut complaint = None;
    for installer in installers {
        let mut command = Command::new(installer[0]);
        command.args(&installer[1..]).args([
            "install",
            "--quiet",
            "--no-deps",
            "--only-binary",
            ":all:",
            "--target",
        ]);
        let Ok(done) = command
            .arg(target)
            .arg(format!("onnxruntime=={PINNED}"))
            .stdin(Stdio::null())
            .output()
        else {
            continue;
        };
        if done.status.success() {
            let library = library_in(&target.join(IN_WHEEL));
            ensure!(
                library.is_some(),
                NotInstalled("the wheel for this platform has no library".to_owned())
            );
            return Ok(library.unwrap_or_default());
        }
        let said = String::from_utf8_lossy(&done.stderr)
            .lines()
            .last()
            .unwrap_or_default()
            .to_owned();
        complaint.get_or_insert(format!("`{} install` failed ({said})", installer.join(" ")));
    }
    Err(NotInstalled(
        complaint.unwrap_or_else(|| "neither pip nor uv is there to install it".to_owned()),
    )
    .into())
}
