//! transformers.js never looks for data files: it reads their number from `config.json`.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

pub const CONFIG: &str = "config.json";
const SECTION: &str = "transformers.js_config";
const DATA_KEY: &str = "use_external_data_format";
const MAX_CHUNKS: usize = 100;

/// Refuses data files that the loader would not find.
pub fn check_data_files(model: &str, data_files: &[&str]) -> Result<()> {
    ensure!(
        data_files
            .first()
            .is_none_or(|first| *first == format!("{model}_data")),
        "transformers.js needs the data of {model} in {model}_data; remove `data_file`"
    );
    ensure!(
        data_files.len() <= MAX_CHUNKS,
        "{model} has over {MAX_CHUNKS} data files, which transformers.js refuses; raise `chunk_size`"
    );
    Ok(())
}

/// `config` with the data files of `models`, which are each a file name and the number of its data files.
/// A config that is right already keeps its bytes.
pub fn declare_data_files(config: &[u8], models: &[(&str, usize)]) -> Result<Vec<u8>> {
    let mut counts = Map::new();
    for (model, count) in models.iter().filter(|(_, count)| *count > 0) {
        counts.insert(
            model.rsplit('/').next().unwrap_or(model).to_owned(),
            (*count).into(),
        );
    }
    let wanted = (!counts.is_empty()).then_some(Value::Object(counts));
    let parsed = serde_json::from_slice::<Map<String, Value>>(
        config.strip_prefix(b"\xef\xbb\xbf").unwrap_or(config),
    );
    if wanted.as_ref()
        == parsed
            .as_ref()
            .ok()
            .and_then(|root| root.get(SECTION)?.get(DATA_KEY))
    {
        return Ok(config.to_vec());
    }
    let mut root = parsed.context("the source's config.json is not a JSON object")?;
    let section = root.entry(SECTION).or_insert_with(|| Map::new().into());
    let section = section
        .as_object_mut()
        .with_context(|| format!("`{SECTION}` in the source's config.json is not an object"))?;
    match wanted {
        Some(counts) => section.insert(DATA_KEY.to_owned(), counts),
        None => section.shift_remove(DATA_KEY),
    };
    Ok((serde_json::to_string_pretty(&root)? + "\n").into_bytes())
}
