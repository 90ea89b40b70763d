//! First recipes for the programs that hear and speak: sherpa-onnx, Piper and onnx-asr.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::model_folder::{ModelFolder, files_table, models_table, stem};
use crate::consumers::onnx_asr;
use crate::consumers::piper::{Voice, config_of};
use crate::consumers::sherpa::nemo_transducer::{self, DECODER, ENCODER, JOINER};
use crate::consumers::sherpa::{LAYOUTS, Layout, TOKENS, is_detector};
use crate::onnx::{Interface, ModelProto};
use crate::paths::{has_any_extension, is_model_name};
use crate::recipe::SherpaFamily;
use crate::spelling;
use crate::targets::Target;

/// Those of tokens, lexicons, text rules, word pieces and voices.
const SIDE_FILE_EXTENSIONS: [&str; 6] = [".txt", ".fst", ".far", ".vocab", ".model", "voices.bin"];
/// Older versions of sherpa-onnx read these folders, of hundreds of files.
const DATA_FOLDERS: [&str; 2] = ["espeak-ng-data", "dict"];
/// onnx-asr has these itself, and its repositories have them too.
const FEATURE_MODELS: [&str; 2] = ["nemo80.onnx", "nemo128.onnx"];

/// A detector that lies beside other models is copied as it is.
pub fn without_detector<'m>(models: &[&'m str]) -> Vec<&'m str> {
    let mut own = models.to_vec();
    if !models.iter().all(|model| is_detector(model)) {
        own.retain(|model| !is_detector(model));
    }
    own
}

/// The table of what sherpa-onnx reads beside these models.
fn side_files(folder: &ModelFolder, models: &[&str]) -> String {
    let is_other_detector = |file: &str| {
        is_detector(file) && is_model_name(file) && !models.iter().any(|model| is_detector(model))
    };
    let files = folder.files.iter().map(String::as_str);
    let wanted = files
        .filter(|file| has_any_extension(file, &SIDE_FILE_EXTENSIONS) || is_other_detector(file));
    files_table(&Vec::from_iter(wanted))
}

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

pub fn voice_for_both(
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

pub fn piper(folder: &ModelFolder, voices: &[&str], target: Option<Target>) -> Result<String> {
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

/// `None` unless it is of a family that qbuild knows. `is_asked_for` lets it be one without its usual files.
pub fn sherpa(
    folder: &ModelFolder,
    models: &[&str],
    is_asked_for: bool,
    target: Option<Target>,
) -> Result<Option<String>> {
    if let Some(metadata) = missing_nemo_metadata(folder)? {
        let about = "For sherpa-onnx: {encoder,decoder,joiner}.VARIANT.onnx and tokens.txt.";
        let steps = folder.steps_for(models, target)?;
        return Ok(Some(
            folder.opening(about, Some("std:sherpa"))
                + &metadata_table(
                    "Added to each encoder, where sherpa-onnx reads it.",
                    &metadata,
                )
                + &steps.auto_with_metadata("for.encoder.set")
                + &steps.without_useless(&["int8-weights"], &["q4-weights"]),
        ));
    }
    let has_tokens = folder.files.iter().any(|file| file.ends_with(TOKENS));
    if !has_tokens && !is_detector(models[0]) && !is_asked_for {
        return Ok(None);
    }
    let outlines = models.iter().map(|model| folder.fetch_outline(model));
    let outlines: Vec<ModelProto> = outlines.collect::<Result<_>>()?;
    let names = Vec::from_iter(models.iter().map(|model| stem(model)));
    let named = Vec::from_iter(names.iter().copied().zip(&outlines));
    let has_files = |layout: &Layout| {
        layout
            .files
            .iter()
            .all(|end| folder.files.iter().any(|file| file.ends_with(end)))
    };
    // One part of a model must not be taken for a whole model of one part.
    let is_whole = |layout: &Layout| {
        layout.parts.len() > 1 || !names.iter().any(|name| name.contains("coder"))
    };
    let mut layouts = LAYOUTS
        .iter()
        .filter(|layout| has_files(layout) && layout.fits(&names) && is_whole(layout));
    let Some(layout) = layouts.find(|layout| layout.is_marked_in(&named)) else {
        return Ok(None);
    };

    let missing = BTreeSet::from_iter(
        named
            .iter()
            .flat_map(|(name, model)| layout.missing_keys(name, model)),
    );
    let missing = Vec::from_iter(missing.iter().map(|key| format!("# {key} =")));
    let mut text = folder.opening(
        "For sherpa-onnx: MODEL.VARIANT.onnx, with the files that it reads.",
        Some(&format!("std:sherpa-{}", layout.name)),
    );
    text += &metadata_table(
        "sherpa-onnx needs these, and the models lack them. Fill them in.",
        &missing,
    );
    Ok(Some(text + &sherpa_tables(folder, models, layout, target)?))
}

fn sherpa_tables(
    folder: &ModelFolder,
    models: &[&str],
    layout: &Layout,
    target: Option<Target>,
) -> Result<String> {
    let steps = folder.steps_for(models, target)?;
    let mut text =
        models_table(models) + &side_files(folder, models) + &steps.auto_with_metadata("set");
    let has_only_stored_weights = matches!(
        layout.family,
        SherpaFamily::Vits
            | SherpaFamily::Piper
            | SherpaFamily::Kokoro
            | SherpaFamily::Matcha
            | SherpaFamily::SileroVad
    );
    if !has_only_stored_weights {
        // int8 always stays, since it is the file that these programs' users look for.
        text += &steps.without_useless(&[], &["q4-weights"]);
    }
    Ok(text + &data_folder_notes(folder))
}

fn data_folder_notes(folder: &ModelFolder) -> String {
    let mut notes = String::new();
    for name in DATA_FOLDERS {
        if folder
            .deeper_files
            .iter()
            .any(|file| file.split('/').next() == Some(name))
        {
            notes += &format!(
                "\n# The folder {name} is not published. Copy it yourself, if your sherpa-onnx reads it.\n"
            );
        }
    }
    notes
}

/// Empty without lines.
fn metadata_table(comment: &str, lines: &[String]) -> String {
    if lines.is_empty() {
        return String::new();
    }
    format!("\n# {comment}\n[vars.metadata]\n{}\n", lines.join("\n"))
}

/// The lines of metadata that the encoder lacks, or `None` unless the folder holds a NeMo transducer.
fn missing_nemo_metadata(folder: &ModelFolder) -> Result<Option<Vec<String>>> {
    let [encoder, decoder, joiner] = [ENCODER, DECODER, JOINER].map(|part| format!("{part}.onnx"));
    let needed = [&encoder, &decoder, &joiner, TOKENS];
    if folder.named_file.is_some() || !needed.iter().all(|name| folder.has(name)) {
        return Ok(None);
    }
    let encoder = folder.fetch_outline(&encoder)?;
    let decoder = folder.fetch_outline(&decoder)?;
    let joiner = folder.fetch_outline(&joiner)?;
    let tokens = fs_err::read_to_string(folder.fetch(TOKENS)?)?;
    Ok(nemo_transducer::missing_metadata(
        [&encoder, &decoder, &joiner],
        &tokens,
    ))
}

/// Such a folder may have the files of other programs too.
pub fn has_onnx_asr_config(folder: &ModelFolder) -> Result<bool> {
    if !folder.has(onnx_asr::CONFIG)
        || vocabularies(folder).is_empty()
        || folder.has("tokenizer_config.json")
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
    if !folder.has(onnx_asr::VOCABULARY) || folder.has("tokenizer_config.json") {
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

pub fn onnx_asr(folder: &ModelFolder, models: &[&str], target: Option<Target>) -> Result<String> {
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
