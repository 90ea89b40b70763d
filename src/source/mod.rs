//! Where inputs come from: the file system, the Hugging Face Hub or git, and the lock file that pins the last two.

mod git;
mod hub;
mod hub_cache;
mod location;
mod lock;

use std::path::PathBuf;

use anyhow::{Result, bail};

pub use git::GitSource;
pub use hub::{Hub, NotDownloaded};
pub use location::{HubFile, Location};
pub use lock::{LockFile, Pin, Pins};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Network {
    /// A branch or tag stays at the commit that the lock file, or else a cache, knows.
    #[default]
    AsNeeded,
    /// Asks where each branch or tag is now.
    Refresh,
    Offline,
}

impl Location {
    /// The local path of the file, downloaded if need be, or `None` if there is no such file.
    pub fn fetch(&self, hub: &Hub) -> Result<Option<PathBuf>> {
        match self {
            Self::Hub(file) => hub.fetch(file),
            Self::Made { .. } => bail!("{self} exists only during a build"),
            Self::Local(path) => match fs_err::metadata(path) {
                Ok(metadata) if metadata.is_file() => Ok(Some(path.clone())),
                Ok(metadata) if metadata.is_dir() => {
                    bail!("{} is a folder; name a file in it", path.display())
                }
                Ok(_) => bail!("{} is not a regular file", path.display()),
                Err(error)
                    if matches!(
                        error.kind(),
                        std::io::ErrorKind::NotFound | std::io::ErrorKind::NotADirectory
                    ) =>
                {
                    Ok(None)
                }
                Err(error) => Err(error.into()),
            },
        }
    }
}
