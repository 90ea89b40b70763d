//! The JSON Schema of recipes, for editors. The keys of ops and gates come from their types.

use serde_json::{Map, Value, json};

use super::built_in::BUILT_IN_RECIPES;
use super::commands::{COMMAND_OP, INPUTS_KEY, PROGRAM_KEYS};
use super::conditions::CONDITIONAL_KEYS;
use super::gate::Gate;
use super::publish::{CardSettings, Publish};
use crate::decoding::DecodingOptions;
use crate::ops::{Command, OP_KINDS, OpKind, schema_of};
use crate::samples::{AudioOptions, ImageOptions, LineOptions};
use crate::targets::Platform;

pub fn schema() -> Value {
    let mut root = table(json!({
        "version": { "const": 1, "description": "The version of the recipe format." },
        "include": includes(),
        "vars": {
            "type": "object",
            "description": "Values for `{name}` in strings. `--set` overrides them.",
        },
        "models": table_of(source(), "The fp32 models, by name. A name with `*` takes a glob."),
        "files": table_of(source(), "Files to publish as they are, by name."),
        "steps": table_of(step(), "Each runs once for each model."),
        "publish": or_variable(publish()),
    }));
    let mut conditional = json!({});
    for key in CONDITIONAL_KEYS {
        conditional[key] = json!({ "$ref": format!("#/properties/{key}") });
    }
    root["properties"]["when"] = table_of(
        table(conditional),
        "Tables that count only if the variable of that name has a value.",
    );
    root["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    root["title"] = "qbuild recipe".into();
    root["definitions"] = definitions();
    root
}

fn includes() -> Value {
    let built_in: Vec<String> = BUILT_IN_RECIPES
        .iter()
        .map(|recipe| format!("std:{}", recipe.name))
        .collect();
    let mut from_git = table(json!({
        "git": text("The repository's address."),
        "rev": text("A tag, a branch or a commit."),
        "path": text("The recipe's path in the repository."),
    }));
    from_git["required"] = json!(["git", "path"]);
    json!({
        "type": "array",
        "description": "Recipes to merge in. This file wins over them.",
        "items": { "anyOf": [{ "enum": built_in }, text("A path."), from_git] },
    })
}

/// A step's `op` decides which keys it may have.
fn publish() -> Value {
    let mut keys = keys_of(&schema_of::<Publish>());
    keys["model_card"] = or_variable(json!({
        "description": "Writes README.md, a model card for the hub.",
        "anyOf": [{ "type": "boolean" }, table(keys_of(&schema_of::<CardSettings>()))],
    }));
    table(keys)
}

fn step() -> Value {
    let mut rules = Vec::new();
    for kind in OP_KINDS {
        rules.push(json!({
            "if": { "properties": { "op": { "const": kind.name } }, "required": ["op"] },
            "then": reference(kind.name),
        }));
    }
    // A step that only changes an included one has no `op`, and may have the keys of any.
    let any_op: Vec<Value> = OP_KINDS.iter().map(|kind| reference(kind.name)).collect();
    rules.push(json!({ "if": { "required": ["op"] }, "else": { "anyOf": any_op } }));

    let names: Vec<&str> = OP_KINDS.iter().map(|kind| kind.name).collect();
    let op = or_variable(json!({ "enum": names, "description": "What the step does." }));
    json!({ "type": "object", "properties": { "op": op }, "allOf": rules })
}

/// Each op has two definitions: its step, and an entry of that step's `for`.
fn definitions() -> Value {
    let mut definitions = Map::new();
    for kind in OP_KINDS {
        let mut keys = keys_for_one_model(kind);
        let for_model = format!("{}-for-model", kind.name);
        definitions.insert(for_model.clone(), table(keys.clone()));

        keys["models"] = or_variable(json!({
            "type": "array",
            "items": { "type": "string" },
            "description": "The models to run for.",
        }));
        let with_other_op = json!({ "type": "object", "required": ["op"] });
        keys["for"] = table_of(
            json!({ "anyOf": [reference(&for_model), with_other_op] }),
            "Other values of this step's keys, by model.",
        );
        definitions.insert(kind.name.to_owned(), table(keys));
    }
    definitions.insert("sample-form".to_owned(), sample_forms());
    definitions.insert("samples".to_owned(), samples());
    definitions.insert("gate".to_owned(), gate());
    definitions.into()
}

fn keys_for_one_model(kind: &OpKind) -> Value {
    let mut keys = keys_of(&(kind.schema)());
    keys["op"] = json!({ "type": "string" });
    keys["from"] = text("The step whose result this one starts from.");
    keys["output"] = text("Publishes the result under this name.");
    keys["external_data"] = or_variable(json!({
        "enum": ["auto", true, false, "true", "false"],
        "description": "Whether weights go in a data file. `auto`: only if one file would pass 2 GiB.",
    }));
    keys["data_file"] = text("The data file, relative to the output.");
    keys["chunk_size"] = json!({
        "type": ["string", "integer"],
        "description": "The size of a data file, such as \"2 GB\".",
    });
    keys["calibration"] = reference("samples");
    keys["verify"] = reference("gate");
    keys["target"] = or_variable(json!({
        "type": "string",
        "pattern": format!("^({})(@1\\.[0-9]+(\\.[0-9]+)?)?$", Platform::NAMES.join("|")),
        "examples": Platform::NAMES,
        "description": "Where the file must run, perhaps with a version of ONNX Runtime: \"wasm@1.22\".",
    }));
    if kind.name == COMMAND_OP {
        let description = "A name in the command's folder for each source. \
            step://STEP/ is a folder with all that the step makes.";
        keys[INPUTS_KEY] = or_variable(table_of(source(), description));
    }
    keys
}

fn samples() -> Value {
    let list = json!({ "type": "array", "items": reference("sample-form"), "minItems": 1 });
    json!({
        "anyOf": [reference("sample-form"), list],
        "description": "Arrays in .npz or .npy files, text, images or audio, or a list of those.",
    })
}

fn sample_forms() -> Value {
    let tokenizer = json!({ "tokenizer": source() });
    let picking = json!({
        "samples": count("How many to take, spread evenly. The default is all."),
        "split": or_variable(json!({ "enum": ["even", "odd"], "description": "Takes every other one." })),
    });
    let media = json!({ "preprocessor": source() });
    let rows = json!({
        "length": count("The tokens of one sample."),
        "samples": count("How many rows to take from the text."),
    });
    let generated = json!({
        "generate": or_variable(json!({ "const": true, "description": "The fp32 model writes the text." })),
        "length": rows["length"],
        "samples": count("How many rows to write."),
        "seed": or_variable(json!({ "type": "integer", "minimum": 0, "description": "Another seed gives other text." })),
    });
    let lines = keys_of(&schema_of::<LineOptions>());
    let images = keys_of(&schema_of::<ImageOptions>());
    let audio = keys_of(&schema_of::<AudioOptions>());
    json!({
        "anyOf": [
            source(),
            sample_form("file", &[]),
            sample_form("text", &[&tokenizer, &rows]),
            sample_form("generate", &[&tokenizer, &generated]),
            sample_form("lines", &[&tokenizer, &picking, &lines]),
            sample_form("images", &[&tokenizer, &picking, &media, &images]),
            sample_form("audio", &[&tokenizer, &picking, &media, &audio]),
        ],
    })
}

/// `data_key` names the form's files.
fn sample_form(data_key: &str, own_keys: &[&Value]) -> Value {
    let mut keys = keys_of(&schema_of::<DecodingOptions>());
    keys[data_key] = source();
    keys["inputs"] = or_variable(table_of(
        json!({ "type": "string" }),
        "What feeds each input that has another name.",
    ));
    keys["values"] = or_variable(table_of(
        json!({}),
        "A constant for each input that the samples do not feed.",
    ));
    keys["encoder"] =
        text("The model that the samples feed. Its fp32 outputs are decoded to feed this one.");
    keys["parts"] = or_variable(json!({
        "type": "array",
        "items": { "type": "string" },
        "description": "The models that decode the encoder's output, if the recipe has more than those.",
    }));
    for (key, schema) in own_keys
        .iter()
        .filter_map(|keys| keys.as_object())
        .flatten()
    {
        keys[key] = schema.clone();
    }
    table(keys)
}

fn gate() -> Value {
    let mut keys = keys_of(&schema_of::<Gate>());
    keys["data"] = reference("samples");
    let command = keys_of(&schema_of::<Command>());
    for key in PROGRAM_KEYS {
        keys[key] = command[key].clone();
    }
    keys[INPUTS_KEY] = or_variable(table_of(
        source(),
        "A name in the program's folder for each source.",
    ));
    or_variable(json!({ "anyOf": [{ "type": "boolean" }, table(keys)] }))
}

fn source() -> Value {
    text(
        "A path, hf://OWNER/REPO[@REVISION]/PATH, or step://STEP/PATH for a file that a command with `outputs` \
        makes. A model or a command's input can also be step://STEP/MODEL.onnx, the result of any other step.",
    )
}

fn text(description: &str) -> Value {
    json!({ "type": "string", "description": description })
}

fn count(description: &str) -> Value {
    or_variable(json!({ "type": "integer", "minimum": 1, "description": description }))
}

fn reference(definition: &str) -> Value {
    json!({ "$ref": format!("#/definitions/{definition}") })
}

/// A table with these keys and no others.
fn table(keys: Value) -> Value {
    json!({ "type": "object", "properties": keys, "additionalProperties": false })
}

/// A table whose keys the recipe chooses.
fn table_of(values: Value, description: &str) -> Value {
    json!({ "type": "object", "description": description, "additionalProperties": values })
}

/// The keys of a table's schema, each of which may also be a variable.
fn keys_of(schema: &Value) -> Value {
    let mut keys = Map::new();
    if let Some(properties) = schema["properties"].as_object() {
        for (key, value) in properties {
            keys.insert(key.clone(), or_variable(value.clone()));
        }
    }
    keys.into()
}

/// A string with a variable can stand for a value of any type, also inside a list or a table.
fn or_variable(mut schema: Value) -> Value {
    if schema["items"].is_object() {
        schema["items"] = or_variable(schema["items"].take());
    }
    if schema["properties"].is_object() {
        schema["properties"] = keys_of(&schema);
    }
    // Editors look for these two on the outermost schema.
    let mut wrapper = Map::new();
    for key in ["description", "default"] {
        if let Some(fields) = schema.as_object_mut()
            && let Some(value) = fields.shift_remove(key)
            && !value.is_null()
        {
            wrapper.insert(key.to_owned(), value);
        }
    }
    let variable = json!({ "type": "string", "pattern": "\\{.+\\}" });
    wrapper.insert("anyOf".to_owned(), json!([schema, variable]));
    wrapper.into()
}
