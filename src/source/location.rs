//! A path, `hf://OWNER/REPO[@REVISION]/PATH`, or `step://STEP/PATH`.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Location {
    Local(PathBuf),
    Hub(HubFile),
    /// An output of a command step.
    Made {
        step: String,
        path: String,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HubFile {
    /// `OWNER/REPO`
    pub repository: String,
    pub revision: String,
    pub path: String,
}

impl Location {
    /// A relative path starts at `base`.
    pub fn parse(text: &str, base: &Path) -> Result<Self, String> {
        if let Some(rest) = text.strip_prefix("hf://") {
            return HubFile::parse(rest)
                .map(Self::Hub)
                .ok_or_else(|| "expected hf://OWNER/REPO[@REVISION]/PATH".to_owned());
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
        let in_home = text
            .strip_prefix("~/")
            .and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        Ok(Self::Local(in_home.unwrap_or_else(|| base.join(text))))
    }

    pub fn local(&self) -> Option<&Path> {
        if let Self::Local(path) = self {
            Some(path)
        } else {
            None
        }
    }

    pub fn step(&self) -> Option<&str> {
        if let Self::Made { step, .. } = self {
            Some(step)
        } else {
            None
        }
    }

    /// `relative` is a path from this file's folder, without `..`.
    pub fn sibling(&self, relative: &str) -> Self {
        let beside = |path: &str| {
            path.rsplit_once('/')
                .map_or(relative.to_owned(), |(folder, _)| {
                    format!("{folder}/{relative}")
                })
        };
        match self {
            Self::Local(path) => Self::Local(path.with_file_name(relative)),
            Self::Hub(file) => Self::Hub(HubFile {
                path: beside(&file.path),
                ..file.clone()
            }),
            Self::Made { step, path } => Self::Made {
                step: step.clone(),
                path: beside(path),
            },
        }
    }

    /// This file's folder, if it has that name.
    pub fn folder_named(&self, name: &str) -> Option<Self> {
        let folder = |path: &str| {
            Some(path.rsplit_once('/')?.0.to_owned()).filter(|path| Path::new(path).ends_with(name))
        };
        match self {
            Self::Local(path) => {
                let folder = std::path::absolute(path).ok()?.parent()?.to_owned();
                folder.ends_with(name).then_some(Self::Local(folder))
            }
            Self::Hub(file) => Some(Self::Hub(HubFile {
                path: folder(&file.path)?,
                ..file.clone()
            })),
            Self::Made { step, path } => Some(Self::Made {
                step: step.clone(),
                path: folder(path)?,
            }),
        }
    }
}

impl HubFile {
    fn parse(text: &str) -> Option<Self> {
        let mut parts = text
            .split('/')
            .filter(|part| !part.is_empty() && *part != ".");
        let (owner, name) = (parts.next()?, parts.next()?);
        let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
        // A revision with slashes is written refs%2Fpr%2F1, as Hugging Face's own tools do.
        let revision = percent_decode_str(revision)
            .decode_utf8()
            .ok()?
            .into_owned();
        let path = parts.collect::<Vec<_>>().join("/");
        // All of these become folders of the hub cache.
        let is_plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains('\\');
        let is_valid = [owner, name, &revision, &path]
            .iter()
            .flat_map(|text| text.split('/'))
            .all(is_plain);
        is_valid.then(|| Self {
            repository: format!("{owner}/{name}"),
            revision,
            path,
        })
    }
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
        match self.revision.as_str() {
            "main" => write!(f, "hf://{}/{}", self.repository, self.path),
            revision => write!(
                f,
                "hf://{}@{}/{}",
                self.repository,
                revision.replace('/', "%2F"),
                self.path
            ),
        }
    }
}
