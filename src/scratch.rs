//! Temporary files that become real ones by a rename, and the removal of those that a killed build left.

use std::io::{self, Write};
use std::path::Path;

use tempfile::{Builder, NamedTempFile, TempDir};

const PREFIX: &str = ".qbuild-";
const RANDOM_CHARACTERS: usize = 12;
const SUFFIX: &str = ".tmp";

/// The file has ordinary permissions, unlike most temporary ones.
pub fn file_in(folder: &Path) -> io::Result<NamedTempFile> {
    let create = |path: &Path| {
        std::fs::File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(path)
    };
    Builder::new()
        .prefix(PREFIX)
        .rand_bytes(RANDOM_CHARACTERS)
        .suffix(SUFFIX)
        .make_in(folder, create)
}

/// Writes a file whole or not at all, and makes its folder.
pub fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = Path::new(".").join(path).with_file_name("");
    fs_err::create_dir_all(&folder)?;
    let mut file = file_in(&folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)
        .map(drop)
        .map_err(|refused| refused.error)
}

pub fn folder_in(folder: &Path) -> io::Result<TempDir> {
    Builder::new()
        .prefix(PREFIX)
        .rand_bytes(RANDOM_CHARACTERS)
        .suffix(SUFFIX)
        .tempdir_in(folder)
}

/// Spares files that are locked. The caller makes sure that running builds have no others in `folder`.
pub fn sweep(folder: &Path) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let random = name
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX)?.strip_suffix(SUFFIX));
        let is_in_use =
            || std::fs::File::open(entry.path()).is_ok_and(|file| file.try_lock().is_err());
        if random.is_some_and(|random| random.len() == RANDOM_CHARACTERS) && !is_in_use() {
            // What cannot be removed does no harm, and the next build tries again.
            let _ = std::fs::remove_file(entry.path())
                .or_else(|_| std::fs::remove_dir_all(entry.path()));
        }
    }
}
