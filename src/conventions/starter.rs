//! Recognises what kind of export or checkpoint a folder holds, and writes a first recipe for it.

use std::collections::HashSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;

use super::checkpoint::Checkpoint;
use super::exporters::Exporter;
use super::starter_steps::StarterSteps;
use super::usefulness::WeightCensus;
use crate::consumers::{genai, sherpa, transformers_js};
use crate::onnx::{Graph, ModelProto, read_outline};
use crate::paths::{has_extension, is_model_name, model_stem};
use crate::source::{Hub, Location};
use crate::spelling;
use crate::targets::Target;

/// What the names of files that are converted already end in.
const VARIANT_SUFFIXES: [&str; 13] = [
    "auto",
    "fp16",
    "int8",
    "uint8",
    "quantized",
    "quant",
    "q8",
    "q4",
    "q4f16",
    "bnb4",
    "int4",
    "qdq",
    "opt",
];
const CHECKPOINT_EXTENSIONS: [&str; 5] = [".safetensors", ".bin", ".pt", ".nemo", ".gguf"];

const ABOUT_TRANSFORMERS_JS: &str =
    "For transformers.js and Optimum: onnx/MODEL_VARIANT.onnx, with the config files.";
const ABOUT_OPTIMIX: &str = "For OptiMix: MODEL-int8.onnx and SHA256SUMS.";
const ABOUT_PLAIN: &str = "The useful variants of each model.";

/// The program whose file names and layout a recipe follows.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Convention {
    #[value(name = "transformers.js", alias = "optimum")]
    TransformersJs,
    SherpaOnnx,
    Optimix,
    /// Any other program
    Plain,
}

/// A folder with exported models or a checkpoint, on disk or on the hub.
pub struct ModelFolder<'a> {
    /// What to name its recipe after.
    pub name: String,
    /// The folder as the recipe is to spell it.
    pub source: String,
    /// Its files and those of its `onnx` folder, as paths from it.
    pub files: Vec<String>,
    /// The one file that the user named, if they did not name the folder.
    pub named_file: Option<String>,
    /// Whether the user named its `onnx` folder, or a file in that.
    pub is_onnx_named: bool,
    /// A place in the folder, beside which the files are.
    pub anchor: Location,
    pub hub: &'a Hub<'a>,
}

pub struct StarterRecipe {
    pub name: String,
    pub text: String,
    /// Whose file names it follows.
    pub convention: &'static str,
}

impl ModelFolder<'_> {
    /// Without a `convention`, the folder's files tell which.
    pub fn starter_recipe(
        &self,
        convention: Option<Convention>,
        target: Option<Target>,
    ) -> Result<StarterRecipe> {
        if let Some(checkpoint) = self.checkpoint_to_export(convention)? {
            return self.recipe_with_export(&checkpoint, convention, target);
        }
        let models = self.fp32_models()?;
        let nemo_metadata = match convention {
            None | Some(Convention::SherpaOnnx) => self.missing_nemo_metadata()?,
            Some(_) => None,
        };
        let looks_like_transformers =
            self.has(transformers_js::CONFIG) && !self.has(sherpa::TOKENS);
        let convention =
            convention.or(looks_like_transformers.then_some(Convention::TransformersJs));
        let steps = StarterSteps {
            names: model_names(&models),
            censuses: models
                .iter()
                .map(|model| self.census_of(model))
                .collect::<Result<_>>()?,
            target,
            can_generate: self.is_genai_decoder(&models)?,
            is_new_export: false,
        };
        let models = models_table(&models);
        let (convention, text) = match (nemo_metadata, convention) {
            (Some(metadata), _) => (
                "sherpa-onnx",
                self.sherpa_opening(&metadata) + &steps.for_sherpa(),
            ),
            (None, Some(Convention::TransformersJs)) => {
                let opening = self.opening(ABOUT_TRANSFORMERS_JS, Some("std:onnx-community"));
                (
                    "transformers.js",
                    opening + &models + &steps.for_transformers_js(),
                )
            }
            (None, Some(Convention::Optimix)) => {
                let opening = self.opening(ABOUT_OPTIMIX, Some("std:optimix"));
                ("OptiMix", opening + &models + &steps.for_optimix())
            }
            // sherpa-onnx's other models go by these names too.
            (None, _) => {
                let include = self.has(genai::CONFIG).then_some("std:transformers-files");
                let mut text = self.opening(ABOUT_PLAIN, include) + &models;
                if self.has(sherpa::TOKENS) {
                    text += "\n[files]\n\"tokens.txt\" = \"{source}/tokens.txt\"\n";
                }
                ("plain", text + &steps.plain())
            }
        };
        Ok(StarterRecipe {
            name: self.name.clone(),
            text,
            convention,
        })
    }

    fn is_genai_decoder(&self, models: &[&str]) -> Result<bool> {
        if !self.has(genai::CONFIG) || !self.has("tokenizer.json") {
            return Ok(false);
        }
        let decoder = genai::lone_decoder(&fs_err::read(self.fetch(genai::CONFIG)?)?);
        Ok(decoder.is_some_and(|decoder| models == [decoder]))
    }

    /// A model that is exported already comes first. Only a hub's decoder is exported anew, since the builder's graph
    /// is much faster than those that repositories hold.
    fn checkpoint_to_export(
        &self,
        convention: Option<Convention>,
    ) -> Result<Option<Checkpoint<'_>>> {
        if let Some(file) = &self.named_file {
            return is_checkpoint(file).then(|| self.checkpoint()).transpose();
        }
        if self.is_onnx_named || !self.files.iter().any(|file| is_checkpoint(file)) {
            return Ok(None);
        }
        let is_exported = self.fp32_models().is_ok();
        if is_exported
            && (self.anchor.local().is_some() || convention == Some(Convention::SherpaOnnx))
        {
            return Ok(None);
        }
        // A download that fails must not decide which recipe is written.
        if self.has(transformers_js::CONFIG) {
            self.fetch(transformers_js::CONFIG)?;
        }
        match self.checkpoint() {
            Ok(checkpoint) if is_exported && checkpoint.exporter != Exporter::Builder => Ok(None),
            Err(_) if self.files.iter().any(is_model_name) => Ok(None),
            checkpoint => checkpoint.map(Some),
        }
    }

    fn checkpoint(&self) -> Result<Checkpoint<'_>> {
        Checkpoint::of(&self.files, self.named_file.as_deref(), &|name| {
            self.fetch(name)
        })
    }

    fn recipe_with_export(
        &self,
        checkpoint: &Checkpoint,
        convention: Option<Convention>,
        target: Option<Target>,
    ) -> Result<StarterRecipe> {
        let models = checkpoint.exporter.models();
        let steps = StarterSteps {
            names: models.iter().map(|name| (*name).to_owned()).collect(),
            censuses: vec![WeightCensus::default(); models.len()],
            target,
            can_generate: checkpoint.can_generate(),
            is_new_export: true,
        };
        let export = checkpoint.export_tables();
        let (convention, text) = match convention.unwrap_or(Convention::TransformersJs) {
            Convention::TransformersJs => (
                "transformers.js",
                self.opening(ABOUT_TRANSFORMERS_JS, Some("std:onnx-community"))
                    + &export
                    + &checkpoint.missing_configs()
                    + &steps.for_transformers_js(),
            ),
            Convention::Optimix => (
                "OptiMix",
                self.opening(ABOUT_OPTIMIX, Some("std:optimix")) + &export + &steps.for_optimix(),
            ),
            Convention::Plain => (
                "plain",
                self.opening(ABOUT_PLAIN, Some("std:transformers-files"))
                    + &export
                    + &steps.plain(),
            ),
            Convention::SherpaOnnx => bail!(
                "sherpa-onnx loads only the exports of its own scripts; run one first, and name that folder"
            ),
        };
        Ok(StarterRecipe {
            name: self.name.clone(),
            text,
            convention,
        })
    }

    fn sherpa_opening(&self, metadata_lines: &[String]) -> String {
        let about = "For sherpa-onnx: {encoder,decoder,joiner}.VARIANT.onnx and tokens.txt.";
        let mut text = self.opening(about, Some("std:sherpa"));
        if !metadata_lines.is_empty() {
            text += "\n# Added to each encoder, where sherpa-onnx reads it.\n[vars.metadata]\n";
            text += &metadata_lines.join("\n");
            text += "\n";
        }
        text
    }

    /// The lines up to and including the variable `source`.
    fn opening(&self, about: &str, include: Option<&str>) -> String {
        let mut text = format!("# {about}\nversion = 1\n");
        if let Some(include) = include {
            text += &format!("include = [\"{include}\"]\n");
        }
        let source = spelling::literal(&self.source);
        text + &format!("\n[vars]\nsource = {source}  # `--set source=DIR` overrides this.\n")
    }

    fn has(&self, name: &str) -> bool {
        self.files.iter().any(|file| file == name)
    }

    fn fp32_models(&self) -> Result<Vec<&str>> {
        if let Some(file) = &self.named_file {
            return Ok(vec![file]);
        }
        let mut models: Vec<&str> = self
            .files
            .iter()
            .map(String::as_str)
            .filter(|file| is_model_name(file))
            .collect();
        if models.is_empty() {
            bail!("it has no .onnx file, at the top or in `onnx`; name the folder or file itself");
        }
        models.retain(|path| !is_variant(stem(path)));
        if models.is_empty() {
            bail!("it has only models that are converted already; name the fp32 file itself");
        }
        // Repositories often hold a model both at the top and in `onnx`, and a decoder both merged and in two parts.
        let in_onnx_folder: Vec<&str> = models
            .iter()
            .filter_map(|path| model_stem(path.strip_prefix("onnx/")?))
            .collect();
        models.retain(|path| path.starts_with("onnx/") || !in_onnx_folder.contains(&stem(path)));
        if models
            .iter()
            .any(|path| stem(path) == "decoder_model_merged")
        {
            models
                .retain(|path| !matches!(stem(path), "decoder_model" | "decoder_with_past_model"));
        }
        Ok(models)
    }

    /// The lines of metadata that the encoder lacks, or `None` unless the folder holds a NeMo transducer.
    fn missing_nemo_metadata(&self) -> Result<Option<Vec<String>>> {
        let encoder = format!("{}.onnx", sherpa::ENCODER);
        let decoder = format!("{}.onnx", sherpa::DECODER);
        let joiner = format!("{}.onnx", sherpa::JOINER);
        let needed = [&encoder, &decoder, &joiner, sherpa::TOKENS];
        if self.named_file.is_some() || !needed.iter().all(|name| self.has(name)) {
            return Ok(None);
        }
        let encoder = self.fetch_outline(&encoder)?;
        let decoder = self.fetch_outline(&decoder)?;
        let joiner = self.fetch_outline(&joiner)?;
        let tokens = fs_err::read_to_string(self.fetch(sherpa::TOKENS)?)?;
        Ok(sherpa::missing_metadata(
            [&encoder, &decoder, &joiner],
            &tokens,
        ))
    }

    fn fetch(&self, name: &str) -> Result<PathBuf> {
        let path = self.anchor.sibling(name).fetch(self.hub)?;
        path.with_context(|| format!("{name} is missing"))
    }

    fn fetch_outline(&self, name: &str) -> Result<ModelProto> {
        read_outline(&self.fetch(name)?).with_context(|| format!("cannot read {name}"))
    }

    /// A hub model is not downloaded for a few lines of advice.
    fn census_of(&self, model: &str) -> Result<WeightCensus> {
        let Location::Local(path) = self.anchor.sibling(model) else {
            return Ok(WeightCensus::default());
        };
        let graph =
            Graph::outline_of(&path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok(WeightCensus::of(&graph))
    }
}

fn models_table(models: &[&str]) -> String {
    let mut table = "\n[models]\n".to_owned();
    for (name, path) in model_names(models).iter().zip(models) {
        let source = format!("{{source}}/{}", spelling::escaped(path));
        table += &format!("{} = {}\n", spelling::key(name), spelling::quoted(&source));
    }
    table
}

fn model_names(models: &[&str]) -> Vec<String> {
    let mut names = Vec::new();
    let mut taken = HashSet::new();
    for path in models {
        // `*` would make the name a glob, and `:` separates it from the step in a target.
        let mut name = stem(path).replace(['*', ':'], "_");
        // The names become file names, so they must differ by more than case.
        while !taken.insert(name.to_lowercase()) {
            name.push('_');
        }
        names.push(name);
    }
    names
}

pub fn is_checkpoint(file: &str) -> bool {
    CHECKPOINT_EXTENSIONS
        .iter()
        .any(|extension| has_extension(file, extension))
}

/// Such as `model_q4`, `encoder.int8`, and sentence-transformers' `model_O2` and `model_qint8_arm64`.
fn is_variant(stem: &str) -> bool {
    let suffixes: Vec<&str> = stem.split(['_', '.', '-']).skip(1).collect();
    let Some(last) = suffixes.last() else {
        return false;
    };
    VARIANT_SUFFIXES.contains(last)
        || matches!(*last, "O1" | "O2" | "O3" | "O4")
        || suffixes.contains(&"qint8")
        || suffixes.contains(&"quint8")
}

fn stem(path: &str) -> &str {
    let name = path.rsplit('/').next().unwrap_or(path);
    model_stem(name).unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn converted_models_are_known_by_their_names() {
        for stem in ["model_q4", "encoder.int8", "model_O2", "model_qint8_arm64"] {
            assert!(is_variant(stem), "{stem}");
        }
        for stem in ["opt", "model", "int8_teacher", "decoder_model_merged"] {
            assert!(!is_variant(stem), "{stem}");
        }
    }

    #[test]
    fn models_get_distinct_names_and_literal_paths() {
        let expected = r#"
[models]
a_b = "{source}/a*b.onnx"
A_B_ = "{source}/onnx/A:B.onnx"
"{x}" = "{source}/{{x}}.onnx"
"#;
        assert_eq!(
            models_table(&["a*b.onnx", "onnx/A:B.onnx", "{x}.onnx"]),
            expected
        );
    }
}
