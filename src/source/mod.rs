//! Where inputs come from: the file system or the Hugging Face Hub.

mod hub;
mod hub_cache;
mod location;

use std::path::PathBuf;

use anyhow::{Result, bail};

pub use hub::{Hub, HubMode, NotDownloaded};
pub use location::Location;

impl Location {
    /// The local path of the file, downloaded if need be, or `None` if there is no such file.
    pub fn fetch(&self, hub: &Hub) -> Result<Option<PathBuf>> {
        match self {
            Self::Hub(file) => hub.fetch(file),
            Self::Local(path) => match fs_err::metadata(path) {
                Ok(metadata) if metadata.is_file() => Ok(Some(path.clone())),
                Ok(metadata) if metadata.is_dir() => bail!("{} is a folder; name a file in it", path.display()),
                Ok(_) => bail!("{} is not a regular file", path.display()),
                Err(error)
                    if matches!(error.kind(), std::io::ErrorKind::NotFound | std::io::ErrorKind::NotADirectory) =>
                {
                    Ok(None)
                }
                Err(error) => Err(error.into()),
            },
        }
    }
}
