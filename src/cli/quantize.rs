//! `qbuild quantize`: Optimum's command line, turned into a recipe.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::args::QuantizeArgs;
use super::{build, usage};
use crate::conventions::optimum::{self, OrtConfig};
use crate::engine::BuildRequest;
use crate::recipe::{LoadOptions, Recipe};

pub fn run(args: QuantizeArgs) -> u8 {
    let prepare = || {
        Ok((
            vec![BuildRequest {
                recipe: recipe(&args).map_err(usage)?,
                out: args.output.clone(),
            }],
            args.run.options()?,
        ))
    };
    build::run(prepare(), &args.run, &[]).0
}

fn recipe(args: &QuantizeArgs) -> Result<Recipe> {
    if args.preset.tensorrt {
        bail!(
            "TensorRT needs static quantization, and so sample data; write a recipe with an `int8-static` step"
        );
    }
    let is_same_folder = args.output.canonicalize().is_ok_and(|output| {
        args.onnx_model
            .canonicalize()
            .is_ok_and(|input| input == output)
    });
    ensure!(
        !is_same_folder,
        "the output folder must be different from the folder of the models"
    );
    let config = match &args.preset.config {
        Some(path) => {
            let path = if path.is_dir() {
                path.join(optimum::CONFIG)
            } else {
                path.clone()
            };
            OrtConfig::parse(&fs_err::read_to_string(&path)?)
                .with_context(|| format!("cannot use {}", path.display()))?
        }
        None => OrtConfig::preset(args.preset.avx2, args.per_channel),
    };
    let mut recipe = Recipe::from_text(
        "qbuild quantize",
        config.recipe(&models_in(&args.onnx_model)?)?,
        &LoadOptions::default(),
    )?;
    recipe
        .generated
        .push((optimum::CONFIG.to_owned(), config.to_json()?));
    Ok(recipe)
}

/// The stem and path of each model, by name.
fn models_in(folder: &Path) -> Result<Vec<(String, String)>> {
    ensure!(
        folder.is_dir(),
        "--onnx_model takes a folder with .onnx files, and {} is none",
        folder.display()
    );
    let mut models = Vec::new();
    for entry in fs_err::read_dir(folder)? {
        let path = entry?.path();
        // macOS leaves `._model.onnx` beside a model that it copies.
        let is_hidden = path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        if path
            .extension()
            .is_some_and(|extension| extension == "onnx")
            && !path.is_dir()
            && !is_hidden
        {
            let names = path
                .file_stem()
                .and_then(|stem| stem.to_str())
                .zip(path.to_str());
            let (stem, text) =
                names.with_context(|| format!("the path {} is not UTF-8", path.display()))?;
            models.push((stem.to_owned(), text.to_owned()));
        }
    }
    ensure!(!models.is_empty(), "{} has no .onnx file", folder.display());
    models.sort();
    Ok(models)
}
