//! A first recipe for onnx-asr, and how its folders are told from those of transformers.

use anyhow::{Result, ensure};

use super::model_folder::{ModelFolder, files_table, models_table};
use crate::consumers::onnx_asr;
use crate::consumers::transformers_js::TOKENIZER_CONFIG;
use crate::onnx::Interface;
use crate::targets::Target;

/// onnx-asr has these itself, and its repositories have them too.
const FEATURE_MODELS: [&str; 2] = ["nemo80.onnx", "nemo128.onnx"];

/// Such a folder may have the files of other programs too.
pub fn has_its_config(folder: &ModelFolder) -> Result<bool> {
    if !folder.has(onnx_asr::CONFIG)
        || vocabularies(folder).is_empty()
        || folder.has(TOKENIZER_CONFIG)
    {
        return Ok(false);
    }
    Ok(folder.named_file.is_none() && onnx_asr::is_its_config(&folder.read(onnx_asr::CONFIG)?))
}

fn vocabularies<'f>(folder: &'f ModelFolder) -> Vec<&'f str> {
    let files = folder.files.iter().map(String::as_str);
    files
        .filter(|file| file.ends_with(onnx_asr::VOCABULARY))
        .collect()
}

/// A BERT has a vocab.txt and a config too, so the names of a CTC model's files are not enough.
pub fn is_nemo_export(folder: &ModelFolder, models: &[&str]) -> Result<bool> {
    if !folder.has(onnx_asr::VOCABULARY) || folder.has(TOKENIZER_CONFIG) {
        return Ok(false);
    }
    if models.contains(&"encoder-model.onnx") && folder.named_file.is_none() {
        return Ok(true);
    }
    if !models.contains(&"model.onnx") {
        return Ok(false);
    }
    let interface = Interface::of_file(&folder.fetch("model.onnx")?);
    Ok(interface.is_ok_and(|interface| onnx_asr::is_nemo_encoder(&interface)))
}

pub fn recipe(folder: &ModelFolder, models: &[&str], target: Option<Target>) -> Result<String> {
    let mut parts = models.to_vec();
    parts.retain(|model| !FEATURE_MODELS.contains(model));
    ensure!(
        !parts.is_empty(),
        "it has no model but that of the features"
    );
    let steps = folder.steps_for(&parts, target)?;
    let about =
        "For onnx-asr: MODEL.onnx and MODEL.VARIANT.onnx, with the vocabulary and config.json.";
    Ok(folder.opening(about, Some("std:onnx-asr"))
        + &models_table(&parts)
        + &files_table(&vocabularies(folder))
        + &steps.only_auto("{model}.auto.onnx")
        + &steps.without_useless(&[], &["q4"]))
}
