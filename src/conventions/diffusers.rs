//! A first recipe for a diffusers pipeline, whose parts each have a folder.

use anyhow::{Result, ensure};

use super::model_folder::{ModelFolder, files_table, source_entry};
use crate::consumers::diffusers::{INDEX, MODEL};
use crate::paths::has_any_extension;
use crate::targets::Target;

const ABOUT: &str =
    "For a diffusers pipeline: PART/model.onnx, and PART/model.VARIANT.onnx beside it.";
/// Those of configs, tokenizers and schedulers.
const SIDE_FILE_EXTENSIONS: [&str; 4] = [".json", ".txt", ".model", ".jinja"];

pub fn recipe(folder: &ModelFolder, target: Option<Target>) -> Result<String> {
    ensure!(
        folder.has(INDEX),
        "it has no {INDEX}; name the pipeline's own folder"
    );
    let mut table = "\n[models]\n".to_owned();
    let mut models = Vec::new();
    let mut side_files = vec![INDEX];
    for file in &folder.deeper_files {
        if let Some((part, MODEL)) = file.split_once('/') {
            table += &source_entry(part, file);
            models.push(file.as_str());
        } else if has_any_extension(file, &SIDE_FILE_EXTENSIONS) && !file.ends_with(".index.json") {
            side_files.push(file);
        }
    }
    ensure!(
        !models.is_empty(),
        "none of the pipeline's parts has a {MODEL}; export it with `optimum-cli export onnx`, and name that folder"
    );
    Ok(folder.opening(ABOUT, Some("std:diffusers"))
        + "pipeline = \"fp32\"  # The variant that is published as PART/model.onnx.\n"
        + &table
        + &files_table(&side_files)
        + &folder
            .steps_for(&models, target)?
            .only_auto("{model}/model.auto.onnx"))
}
