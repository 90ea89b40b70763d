//! Installs ONNX Runtime's library from its official wheel, with the user's own pip or uv.

use std::env::consts;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};
use indexmap::IndexMap;

use super::search::{FOLDER_IN_WHEEL, library_in};
use crate::{children, scratch};

pub const PINNED_VERSION: &str = "1.32.0";

/// A Python for which that version has a wheel on every platform. Only the wheel's library is used,
/// and it is the same for any Python, so the installer's own need not have one.
const WHEEL_PYTHON: &str = "3.12";

struct Installer {
    command: &'static [&'static str],
    options: &'static [&'static str],
}

impl Installer {
    const fn pip(command: &'static [&'static str]) -> Self {
        // Older pips hold a wheel to their own Python, whichever one they were asked for. `--user`,
        // which a configuration may set, cannot go with `--target`. A notice of a newer pip would
        // follow the error, and be shown in its place.
        let options = &[
            "--implementation=cp",
            "--ignore-requires-python",
            "--no-compile",
            "--no-user",
            "--disable-pip-version-check",
        ];
        Self { command, options }
    }
}

/// Tried in this order.
const INSTALLERS: [Installer; 4] = [
    Installer::pip(&["python3", "-m", "pip"]),
    Installer {
        command: &["uv", "pip"],
        options: &[],
    },
    Installer::pip(&["python", "-m", "pip"]),
    Installer::pip(&["pip"]),
];

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "this step runs the model, which needs ONNX Runtime, and {0}; \
     run `pip install onnxruntime`, or set ORT_DYLIB_PATH to its library"
)]
pub struct NotInstalled(pub String);

/// The folder, among qbuild's own copies, for the pinned version on this platform.
pub fn pinned_folder(runtimes: &Path) -> PathBuf {
    runtimes.join(format!("{PINNED_VERSION}-{}-{}", consts::OS, consts::ARCH))
}

/// Puts the library into `folder`, whole or not at all, and returns its absolute path.
pub fn install_library(folder: &Path, scratch: &Path) -> Result<PathBuf> {
    let unpacked = scratch::folder_in(scratch)?;
    unpack_wheel(unpacked.path())?;
    let Some(library) = library_in(&unpacked.path().join(FOLDER_IN_WHEEL)) else {
        let reason = "the wheel for this platform has no library";
        bail!(NotInstalled(reason.to_owned()));
    };
    let target = folder.join(library.file_name().unwrap_or_default());
    fs_err::File::open(&library)?.sync_all()?;
    fs_err::create_dir_all(folder)?;
    fs_err::rename(library, &target)?;
    Ok(std::path::absolute(target)?)
}

fn unpack_wheel(target: &Path) -> Result<(), NotInstalled> {
    // The first may say only that this Python has no pip, so each new reason is kept.
    let mut failures = IndexMap::new();
    for installer in INSTALLERS {
        let mut command = Command::new(installer.command[0]);
        command
            .args(&installer.command[1..])
            .args(["install", "--quiet", "--no-deps", "--only-binary", ":all:"])
            .args(["--python-version", WHEEL_PYTHON])
            .args(installer.options)
            .arg("--target")
            .arg(target)
            .arg(format!("onnxruntime=={PINNED_VERSION}"));
        let Ok(output) = children::output(&mut command) else {
            continue;
        };
        if output.status.success() {
            return Ok(());
        }
        let stderr = String::from_utf8_lossy(&output.stderr);
        let last_line = stderr.trim().lines().last().unwrap_or_default().trim();
        let installer = installer.command.join(" ");
        failures
            .entry(last_line.to_owned())
            .or_insert(format!("`{installer} install` failed ({last_line})"));
    }
    if failures.is_empty() {
        let reason = "neither pip nor uv is there to install it";
        return Err(NotInstalled(reason.to_owned()));
    }
    Err(NotInstalled(
        Vec::from_iter(failures.into_values()).join(", and "),
    ))
}
