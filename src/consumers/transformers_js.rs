//! transformers.js never looks for data files: it reads their number from `config.json`.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::consumer::{Consumer, PublishedModel};

pub const CONFIG: &str = "config.json";
const SECTION: &str = "transformers.js_config";
const DATA_KEY: &str = "use_external_data_format";
const MAX_CHUNKS: usize = 100;

pub struct TransformersJs;

impl Consumer for TransformersJs {
    fn check_data_files(&self, output: &str, data_files: &[&str]) -> Result<()> {
        ensure!(
            data_files
                .first()
                .is_none_or(|first| *first == format!("{output}_data")),
            "transformers.js needs the data of {output} in {output}_data; remove `data_file`"
        );
        ensure!(
            data_files.len() <= MAX_CHUNKS,
            "{output} has over {MAX_CHUNKS} data files, which transformers.js refuses; raise `chunk_size`"
        );
        Ok(())
    }

    fn edited_file(&self) -> Option<&'static str> {
        Some(CONFIG)
    }

    /// A config that is right already keeps its bytes.
    fn edit(
        &self,
        original: Option<Vec<u8>>,
        models: &[PublishedModel],
    ) -> Result<Option<Vec<u8>>> {
        let wanted = data_file_counts(models);
        let text = original.as_deref().unwrap_or(b"{}");
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let parsed = serde_json::from_slice::<Map<String, Value>>(text);
        let stated = parsed
            .as_ref()
            .ok()
            .and_then(|root| root.get(SECTION)?.get(DATA_KEY));
        if stated == wanted.as_ref() {
            return Ok(original);
        }
        let mut root = parsed.context("the source's config.json is not a JSON object")?;
        let section = root
            .entry(SECTION)
            .or_insert_with(|| Map::new().into())
            .as_object_mut()
            .with_context(|| format!("`{SECTION}` in the source's config.json is not an object"))?;
        match wanted {
            Some(counts) => section.insert(DATA_KEY.to_owned(), counts),
            None => section.shift_remove(DATA_KEY),
        };
        Ok(Some(
            (serde_json::to_string_pretty(&root)? + "\n").into_bytes(),
        ))
    }
}

/// The value of the config's key, or `None` if no model has data files.
fn data_file_counts(models: &[PublishedModel]) -> Option<Value> {
    let mut counts = Map::new();
    for model in models.iter().filter(|model| model.data_files > 0) {
        let file_name = model.name.rsplit('/').next().unwrap_or(model.name);
        counts.insert(file_name.to_owned(), model.data_files.into());
    }
    if counts.is_empty() {
        None
    } else {
        Some(counts.into())
    }
}
