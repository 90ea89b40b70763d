//! `qbuild init`: finds the folder that a user means, and saves a first recipe for it.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use super::args::InitArgs;
use super::progress::ProgressDisplay;
use super::terminal::{SUCCESS, printable, to_stdout, usage_error};
use crate::conventions::model_folder::ModelFolder;
use crate::conventions::starter::{StarterRecipe, is_checkpoint};
use crate::paths::{as_text, files_matching, is_model_name, real_folder};
use crate::source::{Hub, HubFile, Location};

/// A location is always a file, so a folder is represented by a file of this name in it.
const PLACEHOLDER: &str = "_";

pub fn run(args: &InitArgs) -> Result<u8> {
    let progress = ProgressDisplay::plain(false);
    let hub = progress.hub();
    // For `-o -` this is the working directory, as it is without `-o`.
    let output = args.output.as_deref();
    let recipe_folder = output.and_then(Path::parent).unwrap_or(Path::new(""));

    let (name, starter) = find_folder(&args.source, recipe_folder, &hub)
        .and_then(|folder| {
            Ok((
                folder.name.clone(),
                folder.starter_recipe(args.convention, args.target)?,
            ))
        })
        .with_context(|| format!("cannot make a recipe for {}", args.source.display()))
        .map_err(usage_error)?;
    match output {
        Some(path) if path == "-" => to_stdout(starter.text.trim_end()),
        Some(path) => {
            fs_err::create_dir_all(recipe_folder)?;
            save(&starter, path)?;
        }
        None => {
            // The file should neither look like an option nor be hidden.
            let stem = name.trim_start_matches(['-', '.']);
            save(&starter, Path::new(&format!("{stem}.toml")))?;
        }
    }
    Ok(SUCCESS)
}

fn save(starter: &StarterRecipe, path: &Path) -> Result<()> {
    let shown = path.to_string_lossy();
    let mut file = match fs_err::File::create_new(path) {
        Ok(file) => file,
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            return Err(usage_error(anyhow!(
                "{shown} exists, and `init` never overwrites; name another file with `-o`"
            )));
        }
        Err(error) => return Err(error.into()),
    };
    file.write_all(starter.text.as_bytes())?;
    to_stdout(&printable(&format!(
        "Wrote a {} recipe to {shown}. Build it with: qbuild {}",
        starter.convention,
        shlex::try_quote(&shown)?
    )));
    Ok(())
}

fn find_folder<'a>(source: &Path, recipe_folder: &Path, hub: &'a Hub) -> Result<ModelFolder<'a>> {
    let text = source.to_str().unwrap_or_default().trim_end_matches('/');
    if let Some(page) = text.strip_prefix("https://huggingface.co/") {
        return folder_on_hub(&address_of_page(page), hub);
    }
    if let Some(address) = text.strip_prefix("hf://") {
        return folder_on_hub(address, hub);
    }
    if is_bare_repository_name(text) {
        return folder_on_hub(text, hub)
            .context("it is not on disk, so it was looked for on the hub");
    }
    folder_on_disk(source, recipe_folder, hub)
}

/// From the path of one of the hub's web pages to `OWNER/REPO[@REVISION][/PATH]`.
fn address_of_page(page: &str) -> String {
    let page = page.split(['?', '#']).next().unwrap_or(page);
    let parts: Vec<&str> = page.split('/').collect();
    let has_type = matches!(parts[0], "datasets" | "spaces");
    match parts.split_at_checked(if has_type { 3 } else { 2 }) {
        Some((repository, ["tree" | "blob" | "resolve", revision, path @ ..])) => {
            format!("{}@{revision}/{}", repository.join("/"), path.join("/"))
        }
        _ => page.to_owned(),
    }
}

/// `OWNER/REPO`, where `OWNER` is nothing on disk.
fn is_bare_repository_name(text: &str) -> bool {
    let Some((owner, name)) = text.split_once('/') else {
        return false;
    };
    let is_repository = !owner.is_empty() && !name.contains('/') && !is_model_name(name);
    is_repository && !Path::new(owner).exists()
}

fn folder_on_hub<'a>(address: &str, hub: &'a Hub) -> Result<ModelFolder<'a>> {
    let location = Location::parse(&format!("hf://{address}/{PLACEHOLDER}"), Path::new(""));
    let Ok(Location::Hub(placeholder)) = location else {
        bail!("expected hf://OWNER/REPO[@REVISION][/PATH]")
    };
    let all_files = hub.list(&placeholder)?;
    let path = without_placeholder(&placeholder.path);
    let is_file = all_files.iter().any(|file| file == path);
    let ExportRoot {
        root,
        named_file,
        is_onnx_named,
    } = ExportRoot::of(Path::new(path), is_file)?;

    let mut files = Vec::new();
    let mut deeper_files = Vec::new();
    for file in &all_files {
        let Ok(below_root) = Path::new(file).strip_prefix(&root) else {
            continue;
        };
        let name = below_root.to_string_lossy();
        if !name.strip_prefix("onnx/").unwrap_or(&name).contains('/') {
            files.push(name.into_owned());
        } else if below_root.components().count() == 2 {
            deeper_files.push(name.into_owned());
        }
    }
    let name = placeholder
        .repository
        .rsplit('/')
        .next()
        .unwrap_or_default()
        .to_owned();
    let anchor = Location::Hub(HubFile {
        path: root.join(PLACEHOLDER).to_string_lossy().replace('\\', "/"),
        ..placeholder
    });
    Ok(ModelFolder {
        name,
        source: without_placeholder(&anchor.to_string()).to_owned(),
        files,
        deeper_files,
        named_file,
        is_onnx_named,
        anchor,
        hub,
    })
}

fn without_placeholder(path: &str) -> &str {
    path.trim_end_matches(PLACEHOLDER).trim_end_matches('/')
}

fn folder_on_disk<'a>(path: &Path, recipe_folder: &Path, hub: &'a Hub) -> Result<ModelFolder<'a>> {
    let is_file = !fs_err::metadata(path)?.is_dir();
    let ExportRoot {
        root,
        named_file,
        is_onnx_named,
    } = ExportRoot::of(path, is_file)?;
    let real_root = fs_err::canonicalize(Path::new(".").join(&root))?;
    let files = list_files(&real_root, named_file.is_none())?;

    // A relative path in a recipe starts at the recipe, not at the working directory.
    let source = if path.is_absolute() {
        root
    } else {
        pathdiff::diff_paths(&real_root, real_folder(recipe_folder)).unwrap_or(real_root.clone())
    };
    let name = if is_file && !is_checkpoint(&path.to_string_lossy()) {
        path.file_stem()
    } else {
        real_root.file_name()
    };
    Ok(ModelFolder {
        name: name.unwrap_or("recipe".as_ref()).display().to_string(),
        source: spell_for_recipe(&source)?,
        files,
        deeper_files: list_deeper_files(&real_root),
        named_file,
        is_onnx_named,
        anchor: Location::Local(real_root.join(PLACEHOLDER)),
        hub,
    })
}

/// The files of a folder and of its `onnx` folder. A recipe cannot spell a name that is not UTF-8, so such a file is
/// passed over, unless it is a model and the recipe `needs_all_models`.
fn list_files(root: &Path, needs_all_models: bool) -> Result<Vec<String>> {
    let mut files = Vec::new();
    for pattern in ["*", "onnx/*"] {
        for name in files_matching(root, pattern)? {
            if name.to_str().is_some() || (needs_all_models && is_model_name(&name)) {
                files.push(as_text(&name)?);
            }
        }
    }
    files.sort();
    Ok(files)
}

/// A model may lie beside folders that have nothing to do with it, and that cannot be read.
fn list_deeper_files(root: &Path) -> Vec<String> {
    let found = files_matching(root, "*/*").unwrap_or_default();
    let in_other_folders = found.iter().filter(|name| !name.starts_with("onnx"));
    in_other_folders.flat_map(|name| as_text(name)).collect()
}

fn spell_for_recipe(folder: &Path) -> Result<String> {
    let mut text = as_text(folder)?;
    // With `/NAME` after them, these would mean the root and the home folder.
    if text.is_empty() || text.starts_with('~') {
        text.insert_str(0, "./");
    }
    Ok(text.trim_end_matches('/').to_owned())
}

struct ExportRoot {
    /// The folder with the config files, which is above one called `onnx`.
    root: PathBuf,
    /// If the user named a file: its path from `root`.
    named_file: Option<String>,
    is_onnx_named: bool,
}

impl ExportRoot {
    fn of(path: &Path, is_file: bool) -> Result<Self> {
        let mut root = path;
        if is_file {
            root = root.parent().unwrap_or(root);
        }
        let is_onnx_named = root.ends_with("onnx");
        if is_onnx_named {
            root = root.parent().unwrap_or(root);
        }
        let named_file = match path.strip_prefix(root) {
            Ok(file) if is_file => Some(as_text(file)?),
            _ => None,
        };
        Ok(Self {
            root: root.to_owned(),
            named_file,
            is_onnx_named,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_gives_its_revision_and_path() {
        assert_eq!(address_of_page("me/model?library=onnx"), "me/model");
        assert_eq!(address_of_page("me/model/tree/v1"), "me/model@v1/");
        assert_eq!(
            address_of_page("spaces/me/demo/tree/v1"),
            "spaces/me/demo@v1/"
        );
        assert_eq!(
            address_of_page("me/model/blob/v1/onnx/m.onnx#top"),
            "me/model@v1/onnx/m.onnx"
        );
    }

    #[test]
    fn the_root_is_above_the_onnx_folder() {
        let cases = [
            ("export", None),
            ("export/onnx", None),
            ("export/m.onnx", Some("m.onnx")),
            ("export/onnx/m.onnx", Some("onnx/m.onnx")),
        ];
        for (path, named_file) in cases {
            let found = ExportRoot::of(Path::new(path), named_file.is_some()).unwrap();
            assert_eq!(found.root, Path::new("export"));
            assert_eq!(found.named_file.as_deref(), named_file);
        }
    }
}
