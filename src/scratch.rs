//! Temporary files that become real ones by a rename, and the removal of those that a killed build
//! left.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use tempfile::{Builder, NamedTempFile, TempDir};

const PREFIX: &str = ".qbuild-";
const RANDOM_CHARACTERS: usize = 12;
const SUFFIX: &str = ".tmp";

/// The file has ordinary permissions, unlike most temporary ones.
pub fn file_in(folder: &Path) -> io::Result<NamedTempFile> {
    with_scratch_name().make_in(folder, |path| File::create_new(path))
}

pub fn folder_in(folder: &Path) -> io::Result<TempDir> {
    with_scratch_name().tempdir_in(folder)
}

/// Writes a file whole or not at all, and makes its folder.
pub fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let file = filled_file_beside(path, bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// As `write_whole`, but a power cut may tear it. A flush could wait for all the models just written.
pub fn write_unflushed(path: &Path, bytes: &[u8]) -> io::Result<()> {
    filled_file_beside(path, bytes)?.persist(path)?;
    Ok(())
}

/// Makes sure that a file which another program wrote is on the disk.
pub fn flush(path: &Path) -> io::Result<()> {
    // Windows flushes only a file that is open for writing. Linux refuses to run one that is.
    let mut options = fs_err::OpenOptions::new();
    options.read(true).write(cfg!(windows));
    options.open(path)?.sync_all()
}

fn filled_file_beside(path: &Path, bytes: &[u8]) -> io::Result<NamedTempFile> {
    // The dot gives a bare file name a folder.
    let folder = Path::new(".").join(path).with_file_name("");
    fs_err::create_dir_all(&folder)?;
    let mut file = file_in(&folder)?;
    file.write_all(bytes)?;
    Ok(file)
}

/// Removes the temporary files and folders in `folder`, except those that are locked. The caller
/// makes sure that running builds have no others there. Returns the bytes that this freed.
pub fn sweep(folder: &Path) -> u64 {
    let Ok(entries) = fs::read_dir(folder) else {
        return 0;
    };
    let mut freed_bytes = 0;
    for entry in entries.flatten() {
        let path = entry.path();
        if is_scratch_name(&entry.file_name()) && !is_locked(&path) {
            freed_bytes += remove(&path);
        }
    }
    freed_bytes
}

/// Removes a file, or a folder whatever the permissions within it. It follows no link. Returns the
/// bytes that this freed.
pub fn remove(path: &Path) -> u64 {
    let bytes = open_up(path);
    // What cannot be removed does no harm, and the next build tries again.
    match fs::remove_file(path).or_else(|_| fs::remove_dir_all(path)) {
        Ok(()) => bytes,
        Err(_) => 0,
    }
}

/// Lets the owner list and change each folder from `root` down, and returns the size of the files.
/// Those keep their permissions, which a hard link shares with a file elsewhere.
fn open_up(root: &Path) -> u64 {
    let mut bytes = 0;
    let mut paths = vec![root.to_owned()];
    while let Some(path) = paths.pop() {
        let Ok(metadata) = fs::symlink_metadata(&path) else {
            continue;
        };
        if !metadata.is_dir() {
            bytes += metadata.len();
            continue;
        }
        #[cfg(unix)]
        let _ = fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o700));
        if let Ok(entries) = fs::read_dir(&path) {
            paths.extend(entries.flatten().map(|entry| entry.path()));
        }
    }
    bytes
}

fn with_scratch_name() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder
        .prefix(PREFIX)
        .rand_bytes(RANDOM_CHARACTERS)
        .suffix(SUFFIX);
    builder
}

fn is_scratch_name(name: &OsStr) -> bool {
    name.to_str()
        .and_then(|name| name.strip_prefix(PREFIX)?.strip_suffix(SUFFIX))
        .is_some_and(|random| random.len() == RANDOM_CHARACTERS)
}

fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| file.try_lock().is_err())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sweep_removes_only_scratch_that_is_not_in_use() {
        let folder = tempfile::tempdir().unwrap();
        let left_file = file_in(folder.path()).unwrap();
        let left_folder = folder_in(folder.path()).unwrap();
        let in_use = file_in(folder.path()).unwrap();
        in_use.as_file().lock().unwrap();
        let lookalike = folder.path().join(".qbuild-mine.tmp");
        write_whole(&lookalike, b"kept").unwrap();
        fs::write(left_folder.path().join("file"), b"12345").unwrap();

        assert_eq!(sweep(folder.path()), 5);
        assert!(!left_file.path().exists() && !left_folder.path().exists());
        assert!(in_use.path().exists());
        assert_eq!(fs::read(lookalike).unwrap(), b"kept");
    }
}
