//! First recipes for sherpa-onnx's families, and the files that go with their models.

use std::collections::BTreeSet;

use anyhow::Result;

use super::model_folder::{ModelFolder, files_table, models_table, stem};
use crate::consumers::sherpa::nemo_transducer::{self, DECODER, ENCODER, JOINER};
use crate::consumers::sherpa::{LAYOUTS, Layout, TOKENS, is_detector};
use crate::onnx::ModelProto;
use crate::paths::{has_any_extension, is_model_name};
use crate::recipe::SherpaFamily;
use crate::targets::Target;

/// Those of tokens, lexicons, text rules, word pieces and voices.
const SIDE_FILE_EXTENSIONS: [&str; 6] = [".txt", ".fst", ".far", ".vocab", ".model", "voices.bin"];
/// Older versions of sherpa-onnx read these folders, of hundreds of files.
const DATA_FOLDERS: [&str; 2] = ["espeak-ng-data", "dict"];

/// `None` unless it is of a family that qbuild knows. `is_asked_for` lets it be one without its usual files.
pub fn recipe(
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
    Ok(Some(text + &tables(folder, models, layout, target)?))
}

fn tables(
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

pub fn data_folder_notes(folder: &ModelFolder) -> String {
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

/// A detector that lies beside other models is copied as it is.
pub fn without_detector<'m>(models: &[&'m str]) -> Vec<&'m str> {
    let mut own = models.to_vec();
    if !models.iter().all(|model| is_detector(model)) {
        own.retain(|model| !is_detector(model));
    }
    own
}

/// The table of what sherpa-onnx reads beside these models.
pub fn side_files(folder: &ModelFolder, models: &[&str]) -> String {
    let is_other_detector = |file: &str| {
        is_detector(file) && is_model_name(file) && !models.iter().any(|model| is_detector(model))
    };
    let files = folder.files.iter().map(String::as_str);
    let wanted = files
        .filter(|file| has_any_extension(file, &SIDE_FILE_EXTENSIONS) || is_other_detector(file));
    files_table(&Vec::from_iter(wanted))
}
