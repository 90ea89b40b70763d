//! Checks the names under which a recipe places files, so that none leaves its folder.

use std::path::Path;

use super::error::Result;
use super::item::Item;

pub fn in_output_folder(item: &Item) -> Result<String> {
    let help = "give a name such as `onnx/model.onnx`; `--out` moves the folder";
    inside(item, "output folder", help)
}

pub fn in_command_folder(item: &Item) -> Result<String> {
    inside(
        item,
        "command's folder",
        "give a name such as `export/model.onnx`",
    )
}

/// A file name that stays inside its folder, with one `/` between its parts.
pub fn inside(item: &Item, folder: &str, help: &str) -> Result<String> {
    let name = item.text()?;
    match fault(name, folder) {
        Some(fault) => Err(item.error(fault).help(help)),
        None => Ok(path_parts(name).join("/")),
    }
}

/// Why `name` cannot name a file inside the folder.
pub fn fault(name: &str, folder: &str) -> Option<String> {
    let parts = path_parts(name);
    let shown = name.escape_debug();
    if Path::new(name).is_absolute() || name.starts_with('/') || parts.contains(&"..") {
        return Some(format!("`{shown}` would leave the {folder}"));
    }
    if name.contains('\\') || name.contains(char::is_control) {
        return Some(format!("`{shown}` has a backslash or a control character"));
    }
    if parts.is_empty() || name.ends_with('/') {
        return Some(format!("`{shown}` names no file"));
    }
    None
}

/// The parts of a path that lead somewhere.
pub fn path_parts(path: &str) -> Vec<&str> {
    path.split('/')
        .filter(|part| !matches!(*part, "" | "."))
        .collect()
}
