//! onnx-asr binds inputs and outputs by name. Of a NeMo model it reads no metadata, but `vocab.txt` and `config.json`.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::check::{Binding, Check, CheckedFiles, output_width};
use super::consumer::{Consumer, PublishedModel, ReadFile, json_text, parse_json};
use super::nemo::{feature_count, subsampling_factor};
use crate::onnx::{Interface, read_outline};

const PROGRAM: &str = "onnx-asr";
pub const CONFIG: &str = "config.json";
pub const VOCABULARY: &str = "vocab.txt";
/// The first input of every NeMo encoder.
const FEATURES_INPUT: &str = "audio_signal";
const JOINT_INPUT: &str = "encoder_outputs";
const ATTENTION_DECODER_INPUT: &str = "decoder_mems";
const FEATURES_KEY: &str = "features_size";

/// Whether a config names one of its kinds of model.
pub fn is_its_config(config: &[u8]) -> bool {
    let config: Value = parse_json(config, CONFIG).unwrap_or_default();
    let model_type = config["model_type"].as_str().unwrap_or_default();
    model_type.starts_with("nemo-conformer") || model_type.starts_with("gigaam")
}

pub fn is_nemo_encoder(interface: &Interface) -> bool {
    has_input(interface, FEATURES_INPUT)
}

fn has_input(interface: &Interface, name: &str) -> bool {
    interface.inputs.iter().any(|input| input.name == name)
}

pub struct OnnxAsr;

impl Consumer for OnnxAsr {
    fn hub_library(&self) -> &'static str {
        PROGRAM
    }

    fn check(&self) -> Option<&dyn Check> {
        Some(self)
    }

    /// A download from the hub takes only the files that match `MODEL.onnx?data`.
    fn check_data_files(&self, output: &str, data_files: &[&str]) -> Result<()> {
        for file in data_files {
            let ending = file.strip_prefix(output).unwrap_or_default();
            ensure!(
                ending.len() == ".data".len() && ending.ends_with("data"),
                "{PROGRAM} downloads the data of {output} only from {output}.data or {output}_data; \
                 remove `data_file` and `chunk_size`"
            );
        }
        Ok(())
    }

    fn edited_file(&self) -> Option<&'static str> {
        Some(CONFIG)
    }

    /// NeMo's own export has no config. One that says enough keeps its bytes.
    fn edit(
        &self,
        original: Option<Vec<u8>>,
        models: &[PublishedModel],
        read: &ReadFile,
    ) -> Result<Option<Vec<u8>>> {
        let encoder = models
            .iter()
            .find(|model| is_nemo_encoder(&model.interface));
        let (Some(encoder), Some(vocabulary)) = (encoder, read(VOCABULARY)?) else {
            return Ok(original);
        };
        let stated: Map<String, Value> = parse_json(original.as_deref().unwrap_or(b"{}"), CONFIG)?;
        if stated.contains_key("model_type") && stated.contains_key(FEATURES_KEY) {
            return Ok(original);
        }
        let encoder = read_outline(&encoder.path)?;
        let mut config = stated.clone();
        // Where only some parts were built, the kind is not known yet.
        if let Some(kind) = nemo_kind(models, symbols(&vocabulary)?.len())? {
            config
                .entry("model_type")
                .or_insert(format!("nemo-conformer-{kind}").into());
        }
        if let Some(count) = feature_count(&encoder) {
            config.entry(FEATURES_KEY).or_insert(count.into());
        }
        if original.is_none() {
            config.insert(
                "subsampling_factor".to_owned(),
                subsampling_factor(&encoder).into(),
            );
        }
        if config == stated {
            return Ok(original);
        }
        Ok(Some(json_text(&config)?))
    }
}

fn nemo_kind(models: &[PublishedModel], symbol_count: usize) -> Result<Option<&'static str>> {
    for model in models {
        if has_input(&model.interface, JOINT_INPUT) {
            let width = output_width(&read_outline(&model.path)?);
            return Ok(width.map(|width| {
                if width > symbol_count as i64 {
                    "tdt"
                } else {
                    "rnnt"
                }
            }));
        }
        if has_input(&model.interface, ATTENTION_DECODER_INPUT) {
            return Ok(Some("aed"));
        }
        if model
            .interface
            .outputs
            .iter()
            .any(|output| output.name == "logprobs")
        {
            return Ok(Some("ctc"));
        }
    }
    Ok(None)
}

impl Check for OnnxAsr {
    fn identity(&self) -> String {
        PROGRAM.to_owned()
    }

    fn reads(&self, file: &str) -> bool {
        file == CONFIG || file == VOCABULARY
    }

    fn run(&self, files: &CheckedFiles) -> Result<Vec<String>> {
        files.require_same_ports(PROGRAM, Binding::Name)?;
        check_nemo_files(files).with_context(|| format!("{PROGRAM} would not load the models"))?;
        Ok(Vec::new())
    }
}

fn check_nemo_files(files: &CheckedFiles) -> Result<()> {
    let Some(encoder) = files
        .sources
        .values()
        .find(|model| is_nemo_encoder(&model.interface))
    else {
        return Ok(());
    };
    let symbols = symbols(files.file(VOCABULARY)?)?;
    let has_no_blank = files
        .sources
        .values()
        .any(|model| has_input(&model.interface, ATTENTION_DECODER_INPUT));
    ensure!(
        has_no_blank || symbols.contains(&"<blk>"),
        "{VOCABULARY} has no `<blk>`"
    );

    let Some(config) = files.files.get(CONFIG) else {
        return Ok(());
    };
    let config: Map<String, Value> = parse_json(config, CONFIG)?;
    if let (Some(stated), Some(count)) = (config.get(FEATURES_KEY), feature_count(&encoder.outline))
    {
        ensure!(
            *stated == count,
            "`{FEATURES_KEY}` in {CONFIG} is {stated}, and the encoder takes {count}"
        );
    }
    Ok(())
}

fn symbols(vocabulary: &[u8]) -> Result<Vec<&str>> {
    let text =
        str::from_utf8(vocabulary).with_context(|| format!("{VOCABULARY} is not UTF-8 text"))?;
    let mut symbols = Vec::new();
    for (index, line) in text.lines().enumerate() {
        match line.split_once(' ') {
            Some((symbol, id)) if id.parse::<u32>().is_ok() => symbols.push(symbol),
            _ => bail!(
                "line {} of {VOCABULARY} is `{line}`, not a symbol, one space and its id",
                index + 1
            ),
        }
    }
    Ok(symbols)
}
