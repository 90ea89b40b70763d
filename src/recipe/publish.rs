//! The `[publish]` table.

use schemars::JsonSchema;
use serde::Deserialize;

use super::error::{Result, Span};
use super::file_names;
use super::item::Item;
use crate::source::Location;

const PUBLISH_KEYS: &[&str] = &["companions", "checksums", "manifest", "consumer"];

/// What goes with the models.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Publish {
    /// Files to publish if they lie beside the first model, or above its `onnx` folder.
    pub companions: Vec<String>,
    /// The name of a file of SHA-256 sums, as `sha256sum -c` reads it.
    pub checksums: Option<String>,
    /// Writes `qbuild-manifest.json`, which `qbuild check` reads.
    pub manifest: bool,
    /// The program that will load the files. qbuild checks or writes what that program needs.
    pub consumer: Option<ConsumerName>,
    #[serde(skip)]
    pub span: Option<Span>,
    /// The place of each of `companions`.
    #[serde(skip)]
    pub(super) companion_spans: Vec<Span>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
pub enum ConsumerName {
    #[serde(rename = "transformers.js")]
    TransformersJs,
    #[serde(rename = "sherpa-onnx")]
    SherpaOnnx,
}

impl Publish {
    pub(super) fn read(item: &Item) -> Result<Self> {
        let table = item.table()?;
        table.reject_unknown(PUBLISH_KEYS, "[publish]")?;
        let mut publish: Self = item.deserialize()?;
        publish.span = Some(item.span.clone());

        // serde has checked only that the names are strings.
        if let Some(companions) = table.get("companions") {
            let names = companions.array()?;
            publish.companion_spans = names.iter().map(|name| name.span.clone()).collect();
            publish.companions = names
                .iter()
                .map(file_names::in_output_folder)
                .collect::<Result<_>>()?;
        }
        if let Some(checksums) = table.get("checksums") {
            publish.checksums = Some(file_names::in_output_folder(checksums)?);
        }
        Ok(publish)
    }

    pub fn needs_sums(&self) -> bool {
        self.checksums.is_some() || self.manifest
    }
}

/// Where a model's companion may lie, in the order of the search.
pub fn companion_locations(model: &Location, name: &str) -> Vec<Location> {
    let mut locations = vec![model.sibling(name)];
    if let Some(folder) = model.folder_named("onnx") {
        locations.push(folder.sibling(name));
    }
    locations
}
