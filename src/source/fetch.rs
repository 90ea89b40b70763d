//! From a location to a file on this machine.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::hub::Hub;
use super::location::Location;

impl Location {
    /// The local path of the file, downloaded if need be, or `None` if there is no such file.
    pub fn fetch(&self, hub: &Hub) -> Result<Option<PathBuf>> {
        match self {
            Self::Local(path) => find_local_file(path),
            Self::Hub(file) => hub.fetch(file),
            Self::Made { .. } => bail!("{self} exists only during a build"),
        }
    }
}

fn find_local_file(path: &Path) -> Result<Option<PathBuf>> {
    let metadata = match fs_err::metadata(path) {
        Ok(metadata) => metadata,
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        Err(error) => return Err(error.into()),
    };
    if metadata.is_dir() {
        bail!("{} is a folder; name a file in it", path.display());
    }
    if !metadata.is_file() {
        bail!("{} is not a regular file", path.display());
    }
    Ok(Some(path.to_owned()))
}
