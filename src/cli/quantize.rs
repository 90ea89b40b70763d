//! `qbuild quantize`: Optimum's command line, turned into a recipe.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::args::QuantizeArgs;
use super::build::{self, PreparedBuild};
use super::terminal::usage_error;
use crate::conventions::optimum::{self, OrtConfig};
use crate::engine::BuildRequest;
use crate::recipe::{LoadOptions, Recipe};

pub fn run(args: &QuantizeArgs) -> u8 {
    build::build_and_print(prepare(args), &args.run, &[]).status
}

fn prepare(args: &QuantizeArgs) -> Result<PreparedBuild> {
    let request = BuildRequest {
        recipe: make_recipe(args).map_err(usage_error)?,
        out: args.output.clone(),
    };
    Ok(PreparedBuild {
        requests: vec![request],
        options: args.run.options()?,
    })
}

fn make_recipe(args: &QuantizeArgs) -> Result<Recipe> {
    if args.preset.tensorrt {
        bail!(
            "TensorRT needs static quantization, and so sample data; write a recipe with an `int8-static` step"
        );
    }
    if let Ok(input) = args.onnx_model.canonicalize()
        && let Ok(output) = args.output.canonicalize()
        && input == output
    {
        bail!("the output folder must be different from the folder of the models");
    }
    let config = match &args.preset.config {
        Some(path) => read_config(path)?,
        None => OrtConfig::preset(args.preset.avx2, args.per_channel),
    };
    let text = config.recipe(&models_in(&args.onnx_model)?)?;
    let mut recipe = Recipe::from_text("qbuild quantize", text, &LoadOptions::default())?;
    let config_name = optimum::CONFIG_FILE.to_owned();
    recipe.generated.push((config_name, config.to_json()?));
    Ok(recipe)
}

fn read_config(file_or_folder: &Path) -> Result<OrtConfig> {
    let mut path = file_or_folder.to_owned();
    if path.is_dir() {
        path.push(optimum::CONFIG_FILE);
    }
    let text = fs_err::read_to_string(&path)?;
    OrtConfig::parse(&text).with_context(|| format!("cannot use {}", path.display()))
}

/// The path of each model, by its stem.
fn models_in(folder: &Path) -> Result<BTreeMap<String, String>> {
    ensure!(
        folder.is_dir(),
        "--onnx_model takes a folder with .onnx files, and {} is none",
        folder.display()
    );
    let mut models = BTreeMap::new();
    for entry in fs_err::read_dir(folder)? {
        let entry = entry?;
        let path = entry.path();
        // macOS leaves `._model.onnx` beside a model that it copies.
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        if is_hidden || path.is_dir() || path.extension() != Some(OsStr::new("onnx")) {
            continue;
        }
        let stem = path.file_stem().unwrap_or_default();
        let (Some(stem), Some(text)) = (stem.to_str(), path.to_str()) else {
            bail!("the path {} is not UTF-8", path.display());
        };
        models.insert(stem.to_owned(), text.to_owned());
    }
    ensure!(!models.is_empty(), "{} has no .onnx file", folder.display());
    Ok(models)
}
