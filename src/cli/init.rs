//! `qbuild init`: finds the folder that a user means, and saves a first recipe for it.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use super::args::InitArgs;
use super::progress::Progress;
use super::{printable, to_stdout, usage};
use crate::conventions::starter::Folder;
use crate::engine::real_folder;
use crate::source::{Hub, HubFile, Location};

pub fn run(args: &InitArgs) -> Result<u8> {
    let progress = Progress::plain(false);
    let (hub, is_printed) = (
        progress.hub(),
        args.output.as_deref() == Some(Path::new("-")),
    );
    let base = args
        .output
        .as_deref()
        .filter(|_| !is_printed)
        .and_then(Path::parent)
        .unwrap_or(Path::new(""));
    let prepare = || {
        let (folder, name) = match hub_address(&args.source) {
            Some(address) if !args.source.to_string_lossy().contains("://") => {
                on_hub(&address, &hub)
                    .context("it is not on disk, so it was looked for on the hub")?
            }
            Some(address) => on_hub(&address, &hub)?,
            None => on_disk(&args.source, base, &hub)?,
        };
        anyhow::Ok((folder.recipe()?, name))
    };
    let ((text, convention), name) = prepare()
        .with_context(|| format!("cannot make a recipe for {}", args.source.display()))
        .map_err(usage)?;
    if is_printed {
        to_stdout(text.trim_end());
        return Ok(0);
    }
    let path = args
        .output
        .clone()
        .unwrap_or_else(|| format!("{}.toml", name.trim_start_matches(['-', '.'])).into());
    fs_err::create_dir_all(base)?;
    let mut file = fs_err::File::create_new(&path).map_err(|error| match error.kind() {
        ErrorKind::AlreadyExists => usage(anyhow!(
            "{} exists, and `init` never overwrites; name another file with `-o`",
            path.display()
        )),
        _ => error.into(),
    })?;
    file.write_all(text.as_bytes())?;
    let shown = path.to_string_lossy();
    let quoted = shlex::try_quote(&shown)?;
    to_stdout(&printable(&format!(
        "Wrote a {convention} recipe to {shown}. Build it with: qbuild {quoted}"
    )));
    Ok(0)
}

/// `OWNER/REPO[@REVISION][/PATH]`, also from a page's address, or from a bare name that is not on disk.
fn hub_address(source: &Path) -> Option<String> {
    let text = source.to_str()?.trim_end_matches('/');
    if let Some(page) = text.strip_prefix("https://huggingface.co/") {
        return Some(
            match page
                .split(['?', '#'])
                .next()?
                .splitn(5, '/')
                .collect::<Vec<_>>()[..]
            {
                [
                    owner,
                    name,
                    "tree" | "blob" | "resolve",
                    revision,
                    ref path @ ..,
                ] => {
                    format!("{owner}/{name}@{revision}/{}", path.concat())
                }
                ref parts => parts.join("/"),
            },
        );
    }
    let is_bare = text.split_once('/').is_some_and(|(owner, name)| {
        !Path::new(owner).exists()
            && !owner.is_empty()
            && !name.contains('/')
            && !name.ends_with(".onnx")
    });
    text.strip_prefix("hf://")
        .or(is_bare.then_some(text))
        .map(str::to_owned)
}

fn on_hub<'a>(address: &str, hub: &'a Hub) -> Result<(Folder<'a>, String)> {
    // A location is a file, so this one stands for any in the folder.
    let Ok(Location::Hub(inside)) = Location::parse(&format!("hf://{address}/_"), Path::new(""))
    else {
        bail!("expected hf://OWNER/REPO[@REVISION][/PATH]")
    };
    let (all, path) = (
        hub.list(&inside)?,
        inside.path.trim_end_matches('_').trim_end_matches('/'),
    );
    let (root, only) = split(Path::new(path), all.iter().any(|name| name == path));
    let names = all
        .iter()
        .filter_map(|name| Path::new(name).strip_prefix(&root).ok()?.to_str());
    let names = names
        .filter(|name| !name.strip_prefix("onnx/").unwrap_or(name).contains('/'))
        .map(str::to_owned)
        .collect();
    let name = inside
        .repository
        .rsplit('/')
        .next()
        .unwrap_or_default()
        .to_owned();
    let anchor = Location::Hub(HubFile {
        path: root.join("_").to_string_lossy().replace('\\', "/"),
        ..inside.clone()
    });
    let source = anchor
        .to_string()
        .trim_end_matches('_')
        .trim_end_matches('/')
        .to_owned();
    Ok((
        Folder {
            source,
            names,
            only,
            anchor,
            hub,
        },
        name,
    ))
}

/// `base` is the recipe's folder.
fn on_disk<'a>(path: &Path, base: &Path, hub: &'a Hub) -> Result<(Folder<'a>, String)> {
    let is_file = !fs_err::metadata(path)?.is_dir();
    let (root, only) = split(path, is_file);
    let real = fs_err::canonicalize(Path::new(".").join(&root))?;
    let mut names = Vec::new();
    for folder in ["", "onnx/"]
        .into_iter()
        .filter(|folder| real.join(folder).is_dir())
    {
        let entries = fs_err::read_dir(real.join(folder))?
            .flatten()
            .filter(|entry| entry.path().is_file());
        let own = entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| !name.starts_with('.'));
        names.extend(own.map(|name| format!("{folder}{name}")));
    }
    names.sort();
    let base = real_folder(base);
    let spelled = if path.is_absolute() {
        root
    } else {
        pathdiff::diff_paths(&real, base).unwrap_or(real.clone())
    };
    let source = spelled
        .to_str()
        .context("its path is not UTF-8")?
        .replace(std::path::MAIN_SEPARATOR, "/");
    let source = if source.is_empty() || source.starts_with('~') {
        format!("./{source}")
    } else {
        source
    };
    let name = if is_file {
        path.file_stem()
    } else {
        real.file_name()
    }
    .unwrap_or("recipe".as_ref());
    let anchor = Location::Local(real.join("_"));
    Ok((
        Folder {
            source: source.trim_end_matches('/').to_owned(),
            names,
            only,
            anchor,
            hub,
        },
        name.display().to_string(),
    ))
}

/// The folder with the config files, which is above one called `onnx`, and the path from it of a file that was named.
fn split(path: &Path, is_file: bool) -> (PathBuf, Option<String>) {
    let folder = path.parent().filter(|_| is_file).unwrap_or(path);
    let root = folder
        .parent()
        .filter(|_| folder.ends_with("onnx"))
        .unwrap_or(folder);
    let inner = path.strip_prefix(root).ok().filter(|_| is_file);
    (
        root.to_owned(),
        inner.map(|inner| {
            inner
                .to_string_lossy()
                .replace(std::path::MAIN_SEPARATOR, "/")
        }),
    )
}
