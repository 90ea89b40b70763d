//! A path, `hf://[TYPE/]OWNER/REPO[@REVISION]/PATH`, or `step://STEP/PATH`.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

const DEFAULT_REVISION: &str = "main";
/// The type of a repository whose address names none.
const MODELS: &str = "models";
const REPOSITORY_TYPES: [&str; 4] = [MODELS, "datasets", "spaces", "kernels"];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    Local(PathBuf),
    Hub(HubFile),
    /// A file that a step makes.
    Made {
        step: String,
        path: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HubFile {
    /// As in its URL: `OWNER/REPO` for a model, and otherwise `TYPE/OWNER/REPO`.
    pub repository: String,
    pub revision: String,
    pub path: String,
}

impl Location {
    /// A relative path starts at `base`.
    pub fn parse(text: &str, base: &Path) -> Result<Self, String> {
        if let Some(rest) = text.strip_prefix("hf://") {
            let file = HubFile::parse(rest).ok_or("expected hf://OWNER/REPO[@REVISION]/PATH")?;
            return Ok(Self::Hub(file));
        }
        if let Some(rest) = text.strip_prefix("step://") {
            let (step, path) = rest.split_once('/').ok_or("expected step://STEP/PATH")?;
            return Ok(Self::Made {
                step: step.to_owned(),
                path: path.trim_matches('/').to_owned(),
            });
        }
        if text.is_empty() || text.contains("://") {
            return Err(
                "expected a path, hf://OWNER/REPO[@REVISION]/PATH or step://STEP/PATH".to_owned(),
            );
        }
        if let Some(rest) = text.strip_prefix("~/")
            && let Some(home) = std::env::home_dir()
        {
            return Ok(Self::Local(home.join(rest)));
        }
        Ok(Self::Local(base.join(text)))
    }

    pub fn local(&self) -> Option<&Path> {
        match self {
            Self::Local(path) => Some(path),
            _ => None,
        }
    }

    pub fn step(&self) -> Option<&str> {
        match self {
            Self::Made { step, .. } => Some(step),
            _ => None,
        }
    }

    /// `None` unless it is in a model's repository, rather than a data set's or a space's.
    pub fn in_model_repository(&self) -> Option<&HubFile> {
        match self {
            Self::Hub(file) if file.repository.split('/').count() == 2 => Some(file),
            _ => None,
        }
    }

    /// `relative` is a path from this file's folder, without `..`.
    pub fn sibling(&self, relative: &str) -> Self {
        match self {
            Self::Local(path) => Self::Local(path.with_file_name(relative)),
            Self::Hub(file) => Self::Hub(file.with_path(sibling_path(&file.path, relative))),
            Self::Made { step, path } => Self::Made {
                step: step.clone(),
                path: sibling_path(path, relative),
            },
        }
    }

    /// The file whose name is this one's and then `ending`.
    pub fn with_ending(&self, ending: &str) -> Self {
        match self {
            Self::Local(path) => {
                let mut path = path.clone();
                path.as_mut_os_string().push(ending);
                Self::Local(path)
            }
            Self::Hub(file) => Self::Hub(file.with_path(file.path.clone() + ending)),
            Self::Made { step, path } => Self::Made {
                step: step.clone(),
                path: path.clone() + ending,
            },
        }
    }

    /// This file's folder, if it has that name.
    pub fn folder_named(&self, name: &str) -> Option<Self> {
        match self {
            Self::Local(path) => {
                let folder = std::path::absolute(path).ok()?.parent()?.to_owned();
                folder.ends_with(name).then_some(Self::Local(folder))
            }
            Self::Hub(file) => Some(Self::Hub(file.with_path(parent_named(&file.path, name)?))),
            Self::Made { step, path } => Some(Self::Made {
                step: step.clone(),
                path: parent_named(path, name)?,
            }),
        }
    }
}

fn sibling_path(path: &str, relative: &str) -> String {
    match path.rsplit_once('/') {
        Some((folder, _)) => format!("{folder}/{relative}"),
        None => relative.to_owned(),
    }
}

fn parent_named(path: &str, name: &str) -> Option<String> {
    let (folder, _) = path.rsplit_once('/')?;
    Path::new(folder).ends_with(name).then(|| folder.to_owned())
}

impl HubFile {
    /// `text` is what follows `hf://`.
    fn parse(text: &str) -> Option<Self> {
        let parts: Vec<&str> = text
            .split('/')
            .filter(|part| !matches!(*part, "" | "."))
            .collect();
        let (repository_type, parts) = match parts.split_first()? {
            (first, rest) if REPOSITORY_TYPES.contains(first) => (*first, rest),
            _ => (MODELS, &parts[..]),
        };
        let [owner, name, path @ ..] = parts else {
            return None;
        };
        let (name, revision) = name.split_once('@').unwrap_or((name, DEFAULT_REVISION));
        // As in Hugging Face's own tools, a slash in a revision is written %2F, except that the refs of
        // pull requests and conversions need not be.
        let (revision, path) = match (revision, path) {
            ("refs", [kind @ ("pr" | "convert"), id, path @ ..]) => {
                (format!("refs/{kind}/{id}"), path)
            }
            _ => (
                percent_decode_str(revision)
                    .decode_utf8()
                    .ok()?
                    .into_owned(),
                path,
            ),
        };
        let path = path.join("/");
        // All of these become folders of the hub cache.
        if ![*owner, name, &revision, &path]
            .into_iter()
            .all(stays_inside)
        {
            return None;
        }
        let repository = match repository_type {
            MODELS => format!("{owner}/{name}"),
            _ => format!("{repository_type}/{owner}/{name}"),
        };
        Some(Self {
            repository,
            revision,
            path,
        })
    }

    pub fn with_path(&self, path: String) -> Self {
        Self {
            path,
            ..self.clone()
        }
    }
}

/// `TYPE/OWNER/REPO`, also for a model, as the hub's API and cache name a repository.
pub fn with_repository_type(repository: &str) -> String {
    match repository.split_once('/') {
        Some((first, _)) if REPOSITORY_TYPES.contains(&first) => repository.to_owned(),
        _ => format!("{MODELS}/{repository}"),
    }
}

/// Whether this path, joined to a folder, names something inside it on every system.
fn stays_inside(path: &str) -> bool {
    !path.contains('\\') && path.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::Hub(file) => file.fmt(f),
            Self::Made { step, path } => write!(f, "step://{step}/{path}"),
        }
    }
}

impl fmt::Display for HubFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf://{}", self.repository)?;
        if self.revision != DEFAULT_REVISION {
            write!(f, "@{}", self.revision.replace('/', "%2F"))?;
        }
        write!(f, "/{}", self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Location, String> {
        Location::parse(text, Path::new("base"))
    }

    #[test]
    fn locations_are_shown_in_their_plainest_form() {
        for (text, shown) in [
            ("hf://a/b/onnx/m.onnx", "hf://a/b/onnx/m.onnx"),
            ("hf://a/b@main//./m.onnx", "hf://a/b/m.onnx"),
            ("hf://a/b@refs%2Fpr%2F1/m", "hf://a/b@refs%2Fpr%2F1/m"),
            ("hf://a/b@refs/pr/1/m", "hf://a/b@refs%2Fpr%2F1/m"),
            ("hf://models/a/b/m", "hf://a/b/m"),
            ("hf://datasets/a/b@v1/m", "hf://datasets/a/b@v1/m"),
            ("step://export/folder/", "step://export/folder"),
        ] {
            assert_eq!(parse(text).unwrap().to_string(), shown);
        }
        assert_eq!(parse("m").unwrap().local(), Some(Path::new("base/m")));
    }

    #[test]
    fn incomplete_locations_and_those_that_leave_the_cache_are_refused() {
        for text in [
            "",
            "ftp://a/b",
            "step://export",
            "hf://a/b",
            "hf://a/b@/m",
            "hf://datasets/a/b",
            "hf://a/b@refs/pr/../m",
            "hf://a/b/../m",
            "hf://a/b@..%2Fx/m",
            "hf://a/b/x\\m",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn siblings_and_folders_keep_the_repository_or_step() {
        for root in ["hf://a/b@v1", "step://export"] {
            let at = |path: &str| parse(&format!("{root}/{path}")).unwrap();
            assert_eq!(at("onnx/m.onnx").sibling("x/data"), at("onnx/x/data"));
            assert_eq!(at("m.onnx").sibling("data"), at("data"));
            assert_eq!(at("onnx/m.onnx").folder_named("onnx"), Some(at("onnx")));
            assert_eq!(at("my_onnx/m.onnx").folder_named("onnx"), None);
        }
    }
}
