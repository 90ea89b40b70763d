//! `qbuild quantize`: Optimum's command line, turned into a recipe.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::args::QuantizeArgs;
use super::build::{self, PreparedBuild, Printing};
use super::terminal::usage_error;
use crate::conventions::optimum::{self, OrtConfig};
use crate::engine::BuildRequest;
use crate::paths::{FileSearch, as_text, model_stem};
use crate::recipe::{LoadOptions, Recipe};

pub fn run(args: &QuantizeArgs) -> u8 {
    let printing = Printing {
        args: &args.run,
        report_files: &[],
        as_events: false,
    };
    build::build_and_print(prepare(args), printing).status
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
            "TensorRT needs static quantization, and so sample data; write a recipe with a step that has `op = \"auto\"`, `target = \"tensorrt\"` and `calibration`"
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
        ensure!(
            path.is_file(),
            "{} has no {}",
            file_or_folder.display(),
            optimum::CONFIG_FILE
        );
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
    let found = FileSearch::new(folder, "*.onnx")?.run()?;
    for name in found.files.union(&found.special_files) {
        let mut path = as_text(&folder.join(name))?;
        // In a recipe, this would mean the home folder.
        if path.starts_with("~/") {
            path.insert_str(0, "./");
        }
        let name = as_text(name)?;
        let stem = model_stem(&name).unwrap_or(&name);
        if let Some(other) = models.insert(stem.to_owned(), path.clone()) {
            bail!("{other} and {path} would have the same output; rename one");
        }
    }
    ensure!(!models.is_empty(), "{} has no .onnx file", folder.display());
    Ok(models)
}
