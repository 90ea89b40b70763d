//! Labels from the names of subfolders, and from the names that a model gives its classes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::json::read_json;
use super::sample::Labels;
use super::source::{SampleFiles, SideFile};

/// What a gate's `labels` says to take them from subfolders.
pub const FOLDER_LABELS: &str = "folders";

pub struct FolderClasses {
    by_folder: BTreeMap<String, usize>,
    /// Present if the classes are only the folders' order.
    class_count: Option<usize>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ModelConfig {
    id2label: BTreeMap<usize, String>,
}

/// The first part of a file's name from its folder, unless that is the file itself.
pub fn subfolder_of(name: &str) -> Option<&str> {
    name.split_once('/').map(|(folder, _)| folder)
}

impl FolderClasses {
    /// A folder's class is the one of its name in the model's config, or else its number, or else its place among the
    /// sorted folders.
    pub fn new(source: &SampleFiles) -> Result<Self> {
        let config = ModelConfig::of(source)?;
        let folders = &source.subfolders;
        let named = Vec::from_iter(folders.iter().map(|folder| config.class_named(folder)));
        let numbered: Option<Vec<usize>> = folders.iter().map(|name| name.parse().ok()).collect();

        let mut class_count = None;
        let classes: Vec<usize> = if named.iter().all(Option::is_some) {
            named.into_iter().flatten().collect()
        } else if let Some(numbers) = numbered {
            numbers
        } else {
            if let Some(unknown) = named.iter().position(Option::is_none) {
                ensure!(
                    named.iter().all(Option::is_none),
                    "the model's config.json has no class `{}`, or several; name that subfolder as its `id2label` does",
                    folders[unknown]
                );
            }
            class_count = Some(folders.len());
            (0..folders.len()).collect()
        };
        Ok(Self {
            by_folder: folders.iter().cloned().zip(classes).collect(),
            class_count,
        })
    }

    pub fn labels_of(&self, file_name: &str) -> Result<Labels> {
        let class = subfolder_of(file_name).and_then(|folder| self.by_folder.get(folder));
        let class = class.context("it has no label, since it is in no subfolder")?;
        Ok(Labels {
            class_count: self.class_count,
            ..Labels::new(vec![*class as f64])
        })
    }
}

impl ModelConfig {
    /// It names no class if the model has none beside it.
    pub fn of(source: &SampleFiles) -> Result<Self> {
        match source.side_files.get(&SideFile::ModelConfig) {
            Some(file) => {
                read_json(&file.path).with_context(|| format!("cannot read {}", file.shown))
            }
            None => Ok(Self::default()),
        }
    }

    /// For a cell with a class's number or name.
    pub fn labels_of_cell(&self, cell: &str) -> Result<Labels> {
        let named = || Some(self.class_named(cell)? as f64);
        let class = cell.trim().parse().ok().or_else(named);
        let class = class.with_context(|| {
            format!("the label `{cell}` is neither a number nor a class in the model's config.json")
        })?;
        Ok(Labels::new(vec![class]))
    }

    /// ImageNet's classes have several names each, as in "tabby, tabby cat".
    fn class_named(&self, folder: &str) -> Option<usize> {
        let plain = |name: &str| name.trim().to_lowercase().replace('_', " ");
        let wanted = plain(folder);
        let mut whole = Vec::new();
        let mut in_part = Vec::new();
        for (class, label) in &self.id2label {
            if plain(label) == wanted {
                whole.push(*class);
            } else if label.split(',').any(|name| plain(name) == wanted) {
                in_part.push(*class);
            }
        }
        match (&whole[..], &in_part[..]) {
            ([class], _) | ([], [class]) => Some(*class),
            _ => None,
        }
    }
}
