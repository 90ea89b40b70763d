//! Checks the names under which a recipe places files, so that none leaves its folder or is reserved.

use std::path::{Component, Path};

use super::error::{Result, Span};
use super::item::Item;

pub fn in_output_folder(item: &Item) -> Result<String> {
    let help = "give a name such as `onnx/model.onnx`; `--out` moves the folder";
    let name = inside(item, "output folder", help)?;
    refuse_reserved(&name, &item.span)?;
    Ok(name)
}

/// Refuses a name in the output folder under which git keeps a repository's own files.
pub fn refuse_reserved(name: &str, span: &Span) -> Result<()> {
    if !name
        .split('/')
        .any(|part| plainest_spelling(part) == ".git")
    {
        return Ok(());
    }
    let message = format!("`{}` is reserved for git's own files", name.escape_debug());
    Err(span.error(message).help("give the file another name"))
}

/// The name that Windows or macOS may take a part of a path for. Output folders travel, so this holds on every system.
fn plainest_spelling(part: &str) -> String {
    let part = part.replace(is_ignored_by_hfs, "").to_lowercase();
    // NTFS takes what follows a colon for a stream of the file, and drops dots and spaces at the end.
    let file = part.split(':').next().unwrap_or_default();
    let file = file.trim_end_matches(['.', ' ']);
    // It also knows `.git` as `git~1`.
    match file.strip_suffix("~1") {
        Some(stem) => format!(".{stem}"),
        None => file.to_owned(),
    }
}

/// The invisible characters that macOS's older file system passes over in a name.
fn is_ignored_by_hfs(character: char) -> bool {
    matches!(
        character,
        '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}'
    )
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
    // On Windows, `C:name` is not absolute, and leaves the folder all the same.
    let first = Path::new(name).components().next();
    if matches!(first, Some(Component::Prefix(_) | Component::RootDir)) || parts.contains(&"..") {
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
