//! Recognises what kind of export a folder holds, and writes a first recipe for it.

use std::collections::HashSet;

use anyhow::{Context, Result, bail};

use super::{sherpa, transformers_js};
use crate::onnx::{ModelProto, read_outline};
use crate::source::{Hub, Location};
use crate::spelling;

/// What the names of files that are converted already end in.
const VARIANTS: [&str; 12] = [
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

const EXPORT_FIRST: &str = "export one first, as with `optimum-cli export onnx`";

pub struct Folder<'a> {
    /// As the recipe is to spell it.
    pub source: String,
    /// Its files and those of its `onnx` folder, as paths from it.
    pub names: Vec<String>,
    /// The one model that the user named.
    pub only: Option<String>,
    /// A place in the folder, beside which the files are.
    pub anchor: Location,
    pub hub: &'a Hub<'a>,
}

impl Folder<'_> {
    /// The recipe, and the name of its convention.
    pub fn recipe(&self) -> Result<(String, &'static str)> {
        let models = self.models()?;
        let start = |about: &str, include: &str| {
            let include = if include.is_empty() {
                String::new()
            } else {
                format!("include = [{include:?}]\n")
            };
            format!(
                "# {about}\nversion = 1\n{include}\n[vars]\nsource = {}  # `--set source=DIR` overrides this.\n",
                spelling::literal(&self.source)
            )
        };
        if let Some(metadata) = self.nemo_metadata()? {
            let mut text = start(
                "For sherpa-onnx: {encoder,decoder,joiner}.{int8,fp16,q4,q4f16}.onnx and tokens.txt.",
                "std:sherpa",
            );
            if !metadata.is_empty() {
                text += &format!(
                    "\n# Added to each encoder, where sherpa-onnx reads it.\n[vars.metadata]\n{}\n",
                    metadata.join("\n")
                );
            }
            return Ok((text, "sherpa-onnx"));
        }
        let (mut table, mut names) = ("\n[models]\n".to_owned(), HashSet::new());
        for path in &models {
            let mut name = stem(path).replace(['*', ':'], "_");
            while !names.insert(name.to_lowercase()) {
                name.push('_');
            }
            let source = spelling::quoted(&format!("{{source}}/{}", spelling::escaped(path)));
            table += &format!("{} = {source}\n", spelling::key(&name));
        }
        // A hub model is not downloaded for one line of advice.
        let outlines = models.iter().filter_map(|path| {
            self.anchor.sibling(path).local().map(|path| {
                read_outline(path).with_context(|| format!("cannot read {}", path.display()))
            })
        });
        let extra = extra_ops(&outlines.collect::<Result<Vec<_>>>()?);
        if self.has(transformers_js::CONFIG) && !self.has(sherpa::TOKENS) {
            let about = "For transformers.js and Optimum: onnx/MODEL_{fp16,int8,uint8,quantized,q4,q4f16,bnb4}.onnx, with the config files.";
            let change = if extra.is_empty() {
                "# To change a step, state its keys:\n# [steps.q4]\n# block_size = 64\n".to_owned()
            } else {
                format!("[steps.q4]\n{extra}")
            };
            return Ok((
                format!("{}{table}\n{change}", start(about, "std:onnx-community")),
                "transformers.js",
            ));
        }
        let files = if self.has(sherpa::TOKENS) {
            "\n[files]\n\"tokens.txt\" = \"{source}/tokens.txt\"\n"
        } else {
            ""
        };
        let steps = include_str!("starter.toml").replace("# OPS\n", &extra);
        Ok((
            format!(
                "{}{table}{files}\n{steps}",
                start("Four variants of each model.", "")
            ),
            "plain",
        ))
    }

    fn has(&self, name: &str) -> bool {
        self.names.iter().any(|other| other == name)
    }

    fn models(&self) -> Result<Vec<&str>> {
        let is_checkpoint = |name: &String| {
            [".safetensors", ".bin", ".pt", ".nemo", ".gguf"]
                .iter()
                .any(|end| name.ends_with(end))
        };
        match &self.only {
            Some(only) if is_checkpoint(only) => {
                bail!("it is a checkpoint and no ONNX model; {EXPORT_FIRST}")
            }
            Some(only) => return Ok(vec![only]),
            None => {}
        }
        let all = self
            .names
            .iter()
            .map(String::as_str)
            .filter(|name| name.ends_with(".onnx"));
        let mut models: Vec<&str> = all.clone().filter(|name| !is_variant(stem(name))).collect();
        // Repositories often hold a model both at the top and in `onnx`, and a decoder both merged and in two parts.
        models.retain(|name| !self.has(&format!("onnx/{name}")));
        if models
            .iter()
            .any(|name| stem(name) == "decoder_model_merged")
        {
            models
                .retain(|name| !matches!(stem(name), "decoder_model" | "decoder_with_past_model"));
        }
        match () {
            _ if !models.is_empty() => Ok(models),
            _ if all.count() > 0 => {
                bail!("it has only models that are converted already; name the fp32 file itself")
            }
            _ if self.names.iter().any(is_checkpoint) => {
                bail!("it has a checkpoint but no ONNX model; {EXPORT_FIRST}")
            }
            _ => bail!(
                "it has no .onnx file, at the top or in `onnx`; name the folder or file itself"
            ),
        }
    }

    fn nemo_metadata(&self) -> Result<Option<Vec<String>>> {
        let names =
            [sherpa::ENCODER, sherpa::DECODER, sherpa::JOINER].map(|name| format!("{name}.onnx"));
        if self.only.is_some()
            || !names.iter().all(|name| self.has(name))
            || !self.has(sherpa::TOKENS)
        {
            return Ok(None);
        }
        let path = |name: &str| {
            self.anchor
                .sibling(name)
                .fetch(self.hub)?
                .with_context(|| format!("{name} is missing"))
        };
        let [encoder, decoder, joiner] = names
            .map(|name| read_outline(&path(&name)?).with_context(|| format!("cannot read {name}")));
        Ok(sherpa::missing_metadata(
            [&encoder?, &decoder?, &joiner?],
            &fs_err::read_to_string(path(sherpa::TOKENS)?)?,
        ))
    }
}

/// The key that gives `nbits` Gemm too, if that is where a model's weights are.
fn extra_ops(models: &[ModelProto]) -> String {
    let nodes = || {
        models
            .iter()
            .flat_map(|model| &model.graph)
            .flat_map(|graph| &graph.node)
    };
    let count = |op| nodes().filter(|node| node.op_type() == op).count();
    let line = "ops = [\"MatMul\", \"Gemm\"]  # Many of this model's layers are Gemm.\n";
    if count("Gemm") * 4 > count("MatMul") {
        line.to_owned()
    } else {
        String::new()
    }
}

/// Such as `model_q4`, `encoder.int8`, and sentence-transformers' `model_O2` and `model_qint8_arm64`.
fn is_variant(stem: &str) -> bool {
    let words: Vec<&str> = stem.split(['_', '.', '-']).skip(1).collect();
    words.last().is_some_and(|last| {
        VARIANTS.contains(last) || matches!(last.as_bytes(), [b'O', b'1'..=b'4'])
    }) || words.iter().any(|word| matches!(*word, "qint8" | "quint8"))
}

fn stem(path: &str) -> &str {
    let name = path.rsplit('/').next().unwrap_or(path);
    name.strip_suffix(".onnx").unwrap_or(name)
}
