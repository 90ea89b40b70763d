//! A diffusers pipeline loads each part that `model_index.json` names from the folder of that name.

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::check::{Check, CheckedFiles};
use super::consumer::{Consumer, parse_json};

pub const INDEX: &str = "model_index.json";
pub const MODEL: &str = "model.onnx";

pub struct Diffusers;

impl Consumer for Diffusers {
    fn hub_library(&self) -> &'static str {
        "diffusers"
    }

    fn check(&self) -> Option<&dyn Check> {
        Some(self)
    }
}

impl Check for Diffusers {
    fn identity(&self) -> String {
        "diffusers".to_owned()
    }

    /// Each part that is no model has a config.
    fn reads(&self, file: &str) -> bool {
        file == INDEX || file.ends_with("config.json")
    }

    fn run(&self, files: &CheckedFiles) -> Result<Vec<String>> {
        let index = files.files.get(INDEX);
        let index = index.with_context(|| {
            format!("a pipeline would not load without {INDEX}; list it in [files]")
        })?;
        let index: Map<String, Value> = parse_json(index, INDEX)?;
        for (part, class) in &index {
            // A part is a library and a class. One that the pipeline does without has nulls.
            let Some(class) = class[1].as_str() else {
                continue;
            };
            // An export divides `vae` into `vae_encoder` and `vae_decoder`, and may keep the index as it was.
            let is_its_folder =
                |folder: &str| folder == part || (part == "vae" && folder == "vae_decoder");
            if files.sources.keys().any(|model| is_its_folder(model)) {
                continue;
            }
            ensure!(
                class != "OnnxRuntimeModel" && !class.starts_with("ORT"),
                "a pipeline would not load: {INDEX} names the model `{part}`, which is not in [models]"
            );
            let mut folders = files
                .files
                .keys()
                .filter_map(|name| Some(name.split_once('/')?.0));
            ensure!(
                folders.any(is_its_folder),
                "a pipeline would not load: {INDEX} names `{part}`, which is neither in [models] nor a folder in [files]"
            );
        }
        Ok(Vec::new())
    }
}
