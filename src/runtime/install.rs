//! Installs ONNX Runtime's library from its official wheel.

use std::env::consts;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::search::{FOLDER_IN_WHEEL, library_in};
use crate::scratch;
use crate::wheels::unpack_wheel;

pub const PINNED_VERSION: &str = if cfg!(all(target_os = "macos", target_arch = "x86_64")) {
    // The last with a wheel for Intel Macs.
    "1.23.2"
} else {
    "1.32.0"
};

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
    unpack_wheel("onnxruntime", PINNED_VERSION, unpacked.path()).map_err(NotInstalled)?;
    let Some(library) = library_in(&unpacked.path().join(FOLDER_IN_WHEEL)) else {
        let reason = "the wheel for this platform has no library";
        bail!(NotInstalled(reason.to_owned()));
    };
    let target = folder.join(library.file_name().unwrap_or_default());
    scratch::flush(&library)?;
    fs_err::create_dir_all(folder)?;
    fs_err::rename(library, &target)?;
    Ok(std::path::absolute(target)?)
}
