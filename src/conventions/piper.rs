//! First recipes for Piper's voices.

use anyhow::{Result, bail, ensure};

use super::model_folder::{ModelFolder, models_table};
use super::sherpa::{data_folder_notes, side_files};
use crate::consumers::piper::{Voice, config_of};
use crate::consumers::sherpa::TOKENS;
use crate::spelling;
use crate::targets::Target;

pub fn have_configs(folder: &ModelFolder, models: &[&str]) -> bool {
    models.iter().all(|model| folder.has(&config_of(model)))
}

pub fn are_voices(folder: &ModelFolder, models: &[&str]) -> bool {
    have_configs(folder, models) && voice_of(folder, models[0]).is_ok()
}

fn voice_of(folder: &ModelFolder, model: &str) -> Result<Voice> {
    let name = config_of(model);
    Voice::read(&folder.read(&name)?, &name)
}

/// Whether one folder can serve Piper and sherpa-onnx.
pub fn suits_both(folder: &ModelFolder, voices: &[&str]) -> Result<bool> {
    Ok(voices.len() == 1 && (folder.has(TOKENS) || voice_of(folder, voices[0])?.uses_espeak()))
}

pub fn recipe_for_both(
    folder: &ModelFolder,
    voices: &[&str],
    target: Option<Target>,
) -> Result<String> {
    let [voice] = voices else {
        bail!(
            "it has {} voices, and sherpa-onnx needs a folder for each; name one voice's file",
            voices.len()
        );
    };
    let about =
        "For Piper and sherpa-onnx: VOICE.VARIANT.onnx, each with its .onnx.json, and tokens.txt.";
    Ok(folder.opening(about, Some("std:sherpa-piper"))
        + "\n# What sherpa-onnx reads, from the voice's config.\n[vars.metadata]\n"
        + &spelling::lines(&voice_of(folder, voice)?.sherpa_metadata())
        + &models_table(voices)
        + &side_files(folder, voices)
        + &folder.steps_for(voices, target)?.auto_with_metadata("set")
        + &data_folder_notes(folder))
}

pub fn recipe(folder: &ModelFolder, voices: &[&str], target: Option<Target>) -> Result<String> {
    for voice in voices {
        let config = config_of(voice);
        ensure!(folder.has(&config), "Piper needs {config} beside {voice}");
        voice_of(folder, voice)?;
    }
    let about = "For Piper: VOICE.VARIANT.onnx, each with its .onnx.json.";
    Ok(folder.opening(about, Some("std:piper"))
        + &models_table(voices)
        + &folder
            .steps_for(voices, target)?
            .only_auto("{model}.auto.onnx"))
}
