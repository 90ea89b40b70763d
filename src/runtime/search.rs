//! The places where ONNX Runtime's library may already be.

use std::env::{self, consts};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::children;

/// The library's folder in the Python package.
pub const FOLDER_IN_WHEEL: &str = "onnxruntime/capi";

/// Beside qbuild's own install, in the active Python environment, then in the system's folders.
/// Python is started only if the iterator gets that far.
pub fn installed_libraries() -> impl Iterator<Item = PathBuf> {
    let system_folders = [
        "/usr/local/lib",
        "/opt/homebrew/lib",
        &format!("/usr/lib/{}-linux-gnu", consts::ARCH),
        "/usr/lib64",
        "/usr/lib",
    ]
    .map(PathBuf::from);
    // A bare name leaves the search to the system's loader. That of Windows would find the old
    // copy that comes with the system.
    let bare_name = format!("{}onnxruntime{}", consts::DLL_PREFIX, consts::DLL_SUFFIX);
    let for_the_loader = cfg!(unix).then(|| bare_name.into());
    nearby_folders()
        .into_iter()
        .chain(std::iter::once_with(ask_python).flatten())
        .chain(system_folders)
        .filter_map(|folder| library_in(&folder))
        .chain(for_the_loader)
}

/// The absolute path of the library in `folder`. Of several, it is the one whose name sorts last.
pub fn library_in(folder: &Path) -> Option<PathBuf> {
    let stem = format!("{}onnxruntime.", consts::DLL_PREFIX);
    let found = entries_starting_with(folder, &stem)
        .into_iter()
        .filter(|name| name.contains(consts::DLL_SUFFIX))
        .max()?;
    std::path::absolute(folder.join(found)).ok()
}

fn nearby_folders() -> Vec<PathBuf> {
    let mut folders = Vec::new();
    if let Ok(program) = env::current_exe()
        && let Some(bin) = program.parent()
    {
        folders.push(bin.to_owned());
        if let Some(prefix) = bin.parent() {
            folders.extend(folders_under_prefix(prefix));
        }
    }
    for variable in ["VIRTUAL_ENV", "CONDA_PREFIX"] {
        if let Some(prefix) = env::var_os(variable) {
            folders.extend(folders_under_prefix(Path::new(&prefix)));
        }
    }
    folders
}

/// Where pip and conda put the library, on Unix and on Windows.
fn folders_under_prefix(prefix: &Path) -> Vec<PathBuf> {
    let lib = prefix.join("lib");
    let in_site_packages = |python: PathBuf| python.join("site-packages").join(FOLDER_IN_WHEEL);
    let mut folders = Vec::new();
    for python in entries_starting_with(&lib, "python") {
        folders.push(in_site_packages(lib.join(python)));
    }
    folders.push(in_site_packages(prefix.join("Lib")));
    folders.push(lib);
    folders.push(prefix.join("Library").join("bin"));
    folders
}

/// The library's folder in the package that Python would import.
fn ask_python() -> Option<PathBuf> {
    // Without the change to the path, a folder called onnxruntime in the working directory would be
    // found.
    const SCRIPT: &str = "import sys; sys.path[:] = filter(None, sys.path); \
                          import importlib.util as u; \
                          print(u.find_spec('onnxruntime').submodule_search_locations[0])";
    for python in ["python3", "python"] {
        let mut command = Command::new(python);
        // On Windows, Python would print to a pipe in the system's code page.
        command
            .args(["-c", SCRIPT])
            .env("PYTHONIOENCODING", "utf-8");
        if let Ok(answer) = children::output(&mut command)
            && answer.status.success()
        {
            let package = String::from_utf8(answer.stdout).ok()?;
            return Some(Path::new(package.trim()).join("capi"));
        }
    }
    None
}

/// A folder that cannot be read has none.
fn entries_starting_with(folder: &Path, start: &str) -> Vec<String> {
    let Ok(entries) = std::fs::read_dir(folder) else {
        return Vec::new();
    };
    entries
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|name| name.starts_with(start))
        .collect()
}
