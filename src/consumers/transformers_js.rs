//! transformers.js learns two things from `config.json` that it could see in the files: the number of a
//! model's data files and, up to version 3, the type of a decoder's past. It finds a chat template only in
//! `tokenizer_config.json`, and the size of a head only in the declared shape of a past.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::consumer::{Consumer, PublishedModel, ReadFile, json_text, parse_json, without_mark};
use crate::analysis::attention::head_sizes;
use crate::onnx::{Graph, Interface, Port, ScopeId};
use crate::targets::{Platform, ShippedRuntime};

pub const CONFIG: &str = "config.json";
const SECTION: &str = "transformers.js_config";
/// Settings for each device, which override the section's own.
const DEVICES_KEY: &str = "device_config";
const DATA_KEY: &str = "use_external_data_format";
const PAST_KEY: &str = "kv_cache_dtype";
const PAST_INPUT_PREFIX: &str = "past_key_values";
const DEFAULT_PAST_TYPE: &str = "float32";
const MAX_CHUNKS: usize = 100;
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TEMPLATE_KEY: &str = "chat_template";
const TEMPLATE_FILE: &str = "chat_template.jinja";
/// Where processors kept the template before there was the other file.
const OLD_TEMPLATE_FILE: &str = "chat_template.json";
/// In a past of the shape [batch, heads, length, head size].
const HEAD_SIZE_AXIS: usize = 3;

/// The loader's dtypes, each with the end of its files' names. The last matches any model.
const DTYPES: [(&str, &str); 8] = [
    ("fp16", "_fp16.onnx"),
    ("q8", "_quantized.onnx"),
    ("int8", "_int8.onnx"),
    ("uint8", "_uint8.onnx"),
    ("q4", "_q4.onnx"),
    ("q4f16", "_q4f16.onnx"),
    ("bnb4", "_bnb4.onnx"),
    ("fp32", ".onnx"),
];

const RUNTIMES: [ShippedRuntime; 6] = [
    ShippedRuntime::new("transformers.js 3", Platform::Cpu, 21),
    ShippedRuntime::new("transformers.js 3", Platform::Wasm, 22),
    ShippedRuntime::new("transformers.js 3", Platform::Webgpu, 22),
    ShippedRuntime::new("transformers.js 4", Platform::Cpu, 30),
    ShippedRuntime::new("transformers.js 4", Platform::Wasm, 31),
    ShippedRuntime::new("transformers.js 4", Platform::Webgpu, 31),
];

type JsonObject = Map<String, Value>;

pub struct TransformersJs;

impl Consumer for TransformersJs {
    fn hub_library(&self) -> &'static str {
        "transformers.js"
    }

    fn shipped_runtimes(&self) -> Option<&'static [ShippedRuntime]> {
        Some(&RUNTIMES)
    }

    fn needs_declarations(&self, interface: &Interface) -> bool {
        past_without_head_size(interface).is_some()
    }

    fn declare(&self, graph: &mut Graph, source: &Graph) -> bool {
        let sizes = BTreeMap::from_iter(head_sizes(source).into_iter().chain(head_sizes(graph)));
        let mut has_declared = false;
        for input in graph[ScopeId::MAIN].inputs.clone() {
            if let Some(size) = sizes.get(&graph[input].name) {
                graph.fix_axis(input, HEAD_SIZE_AXIS, *size);
                has_declared = true;
            }
        }
        has_declared
    }

    fn interface_warnings(&self, interface: &Interface) -> Vec<String> {
        let Some(past) = past_without_head_size(interface) else {
            return Vec::new();
        };
        vec![format!(
            "transformers.js 4 makes the first past from its declared shape, and `{}` is {}; \
             export the model with a fixed head size",
            past.name, past.ty
        )]
    }

    /// As in Python, `chat_template.jinja` comes before a template in the config.
    fn complete(&self, name: &str, read: &ReadFile) -> Result<Option<Vec<u8>>> {
        if name != TOKENIZER_CONFIG {
            return Ok(None);
        }
        let (new_file, old_file) = (read(TEMPLATE_FILE)?, read(OLD_TEMPLATE_FILE)?);
        if new_file.is_none() && old_file.is_none() {
            return Ok(None);
        }
        let mut config: JsonObject = parse_json(&read(name)?.unwrap_or_default(), name)?;
        let stated = config
            .get(TEMPLATE_KEY)
            .filter(|template| !template.is_null());
        let template = match (new_file, old_file) {
            (Some(text), _) => {
                let text = str::from_utf8(without_mark(&text));
                Some(
                    text.with_context(|| {
                        format!("the source's {TEMPLATE_FILE} is not UTF-8 text")
                    })?
                    .into(),
                )
            }
            (None, Some(text)) if stated.is_none() => {
                parse_json::<JsonObject>(&text, OLD_TEMPLATE_FILE)?.remove(TEMPLATE_KEY)
            }
            (None, _) => None,
        };
        let Some(template) = template.filter(|template| Some(template) != stated) else {
            return Ok(None);
        };
        config.insert(TEMPLATE_KEY.to_owned(), template);
        Ok(Some(json_text(&config)?))
    }

    fn check_data_files(&self, output: &str, data_files: &[&str]) -> Result<()> {
        ensure!(
            data_files
                .first()
                .is_none_or(|first| *first == first_data_file(output)),
            "transformers.js needs the data of {output} in {output}_data; remove `data_file`"
        );
        ensure!(
            data_files.len() <= MAX_CHUNKS,
            "{output} has over {MAX_CHUNKS} data files, which transformers.js refuses; raise `chunk_size`"
        );
        Ok(())
    }

    fn edited_file(&self) -> Option<&'static str> {
        Some(CONFIG)
    }

    /// A config that is right already keeps its bytes.
    fn edit(
        &self,
        original: Option<Vec<u8>>,
        models: &[PublishedModel],
        _: &ReadFile,
    ) -> Result<Option<Vec<u8>>> {
        let text = original.as_deref().unwrap_or(b"{}");
        let parsed = parse_json::<JsonObject>(text, CONFIG);
        let stated = parsed.as_ref().ok().and_then(|root| root.get(SECTION));
        let stated = stated
            .and_then(Value::as_object)
            .cloned()
            .unwrap_or_default();
        let corrected = corrected_section(stated.clone(), models);
        if corrected == stated {
            return Ok(original);
        }
        let mut root = parsed?;
        let replaced = root.insert(SECTION.to_owned(), corrected.into());
        ensure!(
            replaced.is_none_or(|section| section.is_object()),
            "`{SECTION}` in the source's config.json is not an object"
        );
        Ok(Some(json_text(&root)?))
    }
}

fn past_without_head_size(interface: &Interface) -> Option<&Port> {
    let inputs = interface.inputs.iter();
    let mut pasts = inputs.filter(|input| input.name.starts_with(PAST_INPUT_PREFIX));
    pasts.find(|past| past.rank() == Some(4) && !past.has_fixed_size(HEAD_SIZE_AXIS))
}

fn first_data_file(model: &str) -> String {
    format!("{model}_data")
}

fn corrected_section(mut section: JsonObject, models: &[PublishedModel]) -> JsonObject {
    let counts = data_file_counts(models);
    if counts.is_empty() {
        section.shift_remove(DATA_KEY);
    } else {
        section.insert(DATA_KEY.to_owned(), counts.into());
    }
    let past_types = past_types(models);
    correct_past_types(&mut section, &past_types);
    if let Some(Value::Object(devices)) = section.get_mut(DEVICES_KEY) {
        for device in devices.values_mut().filter_map(Value::as_object_mut) {
            device.shift_remove(DATA_KEY);
            if device.contains_key(PAST_KEY) {
                correct_past_types(device, &past_types);
            }
        }
    }
    section
}

/// By file name, for the models whose data files the loader can find.
fn data_file_counts(models: &[PublishedModel]) -> JsonObject {
    let mut counts = JsonObject::new();
    for model in models {
        if model.data_files.contains(&first_data_file(&model.name)) {
            let file_name = model.name.rsplit('/').next().unwrap_or(&model.name);
            counts.insert(file_name.to_owned(), model.data_files.len().into());
        }
    }
    counts
}

/// The element type of the past, for each dtype whose decoders agree on one.
fn past_types(models: &[PublishedModel]) -> BTreeMap<&'static str, &str> {
    let mut found: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for model in models {
        let dtype = DTYPES.iter().find(|(_, end)| model.name.ends_with(end));
        let mut inputs = model.interface.inputs.iter();
        let past = inputs.find(|input| input.name.starts_with(PAST_INPUT_PREFIX));
        if let (Some((dtype, _)), Some(past)) = (dtype, past) {
            found.entry(dtype).or_default().push(past.element_type());
        }
    }
    found.retain(|_, types| types.iter().all(|other| *other == types[0]));
    let agreed = found.into_iter();
    agreed.map(|(dtype, types)| (dtype, types[0])).collect()
}

/// The key holds one type for all dtypes, or a type for each. It changes only where it is wrong.
fn correct_past_types(settings: &mut JsonObject, past_types: &BTreeMap<&str, &str>) {
    let mut stated = match settings.get(PAST_KEY) {
        Some(Value::Object(by_dtype)) => by_dtype.clone(),
        Some(for_all @ Value::String(_)) => {
            JsonObject::from_iter(DTYPES.map(|(dtype, _)| (dtype.to_owned(), for_all.clone())))
        }
        _ => JsonObject::new(),
    };
    let mut was_wrong = false;
    for (dtype, actual) in past_types {
        let declared = stated.get(*dtype).and_then(Value::as_str);
        if declared.unwrap_or(DEFAULT_PAST_TYPE) != *actual {
            stated.insert((*dtype).to_owned(), (*actual).into());
            was_wrong = true;
        }
    }
    if was_wrong {
        settings.insert(PAST_KEY.to_owned(), stated.into());
    }
}
