//! Recognises what kind of export or checkpoint a folder holds, and writes a first recipe for it.

use anyhow::{Result, bail};
use clap::ValueEnum;

use super::checkpoint::Checkpoint;
use super::exporters::Exporter;
use super::model_folder::{ModelFolder, files_table, models_table};
use super::starter_steps::StarterSteps;
use super::usefulness::WeightCensus;
use super::{diffusers, onnx_asr, piper, sherpa};
use crate::consumers::diffusers::INDEX;
use crate::consumers::sherpa::TOKENS;
use crate::consumers::{genai, transformers_js};
use crate::paths::{has_extension, is_model_name};
use crate::targets::Target;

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
    OnnxAsr,
    Piper,
    Diffusers,
    Optimix,
    /// Any other program
    Plain,
}

pub struct StarterRecipe {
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
        let is_pipeline =
            self.named_file.is_none() && self.has(INDEX) && self.fp32_models().is_err();
        if convention == Some(Convention::Diffusers) || (convention.is_none() && is_pipeline) {
            return Ok(StarterRecipe::new(
                "diffusers",
                diffusers::recipe(self, target)?,
            ));
        }
        if let Some(checkpoint) = self.checkpoint_to_export(convention)? {
            return self.recipe_with_export(&checkpoint, convention, target);
        }
        let models = self.fp32_models()?;
        if let Some(recipe) =
            self.speech_recipe(&sherpa::without_detector(&models), convention, target)?
        {
            return Ok(recipe);
        }
        let mut recipe = self.general_recipe(&models, convention, target)?;
        if convention == Some(Convention::SherpaOnnx) {
            recipe.text += "\n# qbuild knows no family of sherpa-onnx with these files, so it does not check them.\n";
        }
        if piper::have_configs(self, &models) {
            recipe.text +=
                "\n[publish]\nsidecar = \".json\"  # Each variant gets its model's .onnx.json.\n";
        }
        Ok(recipe)
    }

    /// `None` unless the folder is, or is asked to be, for a program that hears or speaks.
    fn speech_recipe(
        &self,
        models: &[&str],
        convention: Option<Convention>,
        target: Option<Target>,
    ) -> Result<Option<StarterRecipe>> {
        let for_onnx_asr = || {
            Ok(Some(StarterRecipe::new(
                "onnx-asr",
                onnx_asr::recipe(self, models, target)?,
            )))
        };
        let for_piper = || {
            Ok(Some(StarterRecipe::new(
                "Piper",
                piper::recipe(self, models, target)?,
            )))
        };
        let is_for_sherpa = match convention {
            Some(Convention::OnnxAsr) => return for_onnx_asr(),
            Some(Convention::Piper) => return for_piper(),
            Some(Convention::SherpaOnnx) => true,
            Some(_) => return Ok(None),
            None if onnx_asr::has_its_config(self)? => return for_onnx_asr(),
            None => false,
        };
        if piper::are_voices(self, models) {
            if !is_for_sherpa && !piper::suits_both(self, models)? {
                return for_piper();
            }
            let text = piper::recipe_for_both(self, models, target)?;
            return Ok(Some(StarterRecipe::new("Piper and sherpa-onnx", text)));
        }
        if let Some(text) = sherpa::recipe(self, models, is_for_sherpa, target)? {
            return Ok(Some(StarterRecipe::new("sherpa-onnx", text)));
        }
        if !is_for_sherpa && onnx_asr::is_nemo_export(self, models)? {
            return for_onnx_asr();
        }
        Ok(None)
    }

    /// For programs that load any model.
    fn general_recipe(
        &self,
        models: &[&str],
        convention: Option<Convention>,
        target: Option<Target>,
    ) -> Result<StarterRecipe> {
        let looks_like_transformers = self.has(transformers_js::CONFIG) && !self.has(TOKENS);
        let convention =
            convention.or(looks_like_transformers.then_some(Convention::TransformersJs));
        let mut steps = self.steps_for(models, target)?;
        steps.can_generate = self.is_genai_decoder(models)?;
        let models = models_table(models);
        Ok(match convention {
            Some(Convention::TransformersJs) => {
                let opening = self.opening(ABOUT_TRANSFORMERS_JS, Some("std:onnx-community"));
                StarterRecipe::new(
                    "transformers.js",
                    opening + &models + &steps.for_transformers_js(),
                )
            }
            Some(Convention::Optimix) => {
                let opening = self.opening(ABOUT_OPTIMIX, Some("std:optimix"));
                StarterRecipe::new("OptiMix", opening + &models + &steps.for_optimix())
            }
            // The families of sherpa-onnx that qbuild does not know go by these names too.
            _ => {
                let include = self.has(genai::CONFIG).then_some("std:transformers-files");
                let mut text = self.opening(ABOUT_PLAIN, include) + &models;
                if self.has(TOKENS) {
                    text += &files_table(&[TOKENS]);
                }
                StarterRecipe::new("plain", text + &steps.plain())
            }
        })
    }

    fn is_genai_decoder(&self, models: &[&str]) -> Result<bool> {
        if !self.has(genai::CONFIG) || !self.has("tokenizer.json") {
            return Ok(false);
        }
        let decoder = genai::lone_decoder(&self.read(genai::CONFIG)?);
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
        let needs_its_own_export = matches!(
            convention,
            Some(Convention::SherpaOnnx | Convention::OnnxAsr | Convention::Piper)
        );
        if is_exported && (self.anchor.local().is_some() || needs_its_own_export) {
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
            Convention::OnnxAsr | Convention::Piper | Convention::Diffusers => {
                bail!(
                    "`init` exports no checkpoint for that program; export it first, and name that folder"
                )
            }
        };
        Ok(StarterRecipe::new(convention, text))
    }
}

impl StarterRecipe {
    fn new(convention: &'static str, text: String) -> Self {
        Self { text, convention }
    }
}

pub fn is_checkpoint(file: &str) -> bool {
    CHECKPOINT_EXTENSIONS
        .iter()
        .any(|extension| has_extension(file, extension))
}
