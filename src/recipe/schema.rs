//! The JSON Schema of recipes, for editors. The keys of ops and gates come from their types.

use serde_json::{Map, Value, json};

use super::{Gate, Publish, commands, load};
use crate::ops::{OP_KINDS, OpKind, schema_of};

pub fn schema() -> Value {
    let text = |description: &str| json!({ "type": "string", "description": description });
    let standard: Vec<&str> = load::STANDARD.iter().map(|(name, _)| *name).collect();
    let git = json!({
        "git": text("The repository's address."),
        "rev": text("A tag, a branch or a commit."),
        "path": text("The recipe's path in the repository."),
    });
    let mut git = table(git);
    git["required"] = json!(["git", "path"]);
    let sources = |description: &str| json!({ "type": "object", "description": description, "additionalProperties": source() });
    let mut root = table(json!({
        "version": { "const": 1, "description": "The version of the recipe format." },
        "include": {
            "type": "array",
            "description": "Recipes to merge in. This file wins over them.",
            "items": { "anyOf": [{ "enum": standard }, text("A path."), git] },
        },
        "vars": { "type": "object", "description": "Values for `{name}` in strings. `--set` overrides them." },
        "models": sources("The fp32 models, by name. A name with `*` takes a glob."),
        "files": sources("Files to publish as they are, by name."),
        "steps": { "type": "object", "description": "Each runs once for each model.", "additionalProperties": step() },
        "publish": or_variable(table(properties(schema_of::<Publish>()))),
    }));
    root["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    root["title"] = "qbuild recipe".into();
    root["definitions"] = definitions();
    root
}

/// A step that only changes an included one has no `op`, and may have the keys of any.
fn step() -> Value {
    let names: Vec<&str> = OP_KINDS.iter().map(|kind| kind.name).collect();
    let of_op = |kind: &OpKind| json!({ "$ref": format!("#/definitions/{}", kind.name) });
    let by_op = OP_KINDS.iter().map(|kind| {
        json!({ "if": { "properties": { "op": { "const": kind.name } }, "required": ["op"] }, "then": of_op(kind) })
    });
    let any = json!({ "if": { "required": ["op"] }, "else": { "anyOf": Vec::from_iter(OP_KINDS.iter().map(of_op)) } });
    let op = or_variable(json!({ "enum": names, "description": "What the step does." }));
    json!({ "type": "object", "properties": { "op": op }, "allOf": Vec::from_iter(by_op.chain([any])) })
}

fn definitions() -> Value {
    let mut definitions = Map::new();
    for kind in OP_KINDS {
        let mut keys = properties((kind.schema)());
        for (key, schema) in step_keys().as_object().into_iter().flatten() {
            keys[key] = schema.clone();
        }
        if kind.name == commands::OP {
            let about = "A name in the command's folder for each source.";
            keys[commands::KEY] = or_variable(
                json!({ "type": "object", "description": about, "additionalProperties": source() }),
            );
        }
        let for_model = format!("{}-for-model", kind.name);
        definitions.insert(for_model.clone(), table(keys.clone()));
        keys["models"] = or_variable(
            json!({ "type": "array", "items": { "type": "string" }, "description": "The models to run for." }),
        );
        keys["for"] = json!({
            "type": "object",
            "description": "Other values of this step's keys, by model.",
            "additionalProperties": { "anyOf": [{ "$ref": format!("#/definitions/{for_model}") }, { "type": "object", "required": ["op"] }] },
        });
        definitions.insert(kind.name.to_owned(), table(keys));
    }
    let inputs = json!({ "type": "object", "description": "What feeds each input that has another name.", "additionalProperties": { "type": "string" } });
    let number =
        |about: &str| or_variable(json!({ "type": "integer", "minimum": 1, "description": about }));
    let text = json!({
        "text": source(),
        "tokenizer": source(),
        "length": number("The tokens of one sample."),
        "samples": number("How many rows to take from the text."),
        "inputs": or_variable(inputs.clone()),
    });
    let forms = [
        source(),
        table(json!({ "file": source(), "inputs": or_variable(inputs) })),
        table(text),
    ];
    definitions.insert(
        "samples".to_owned(),
        json!({ "anyOf": forms, "description": "A .npz file, a folder of them, or text." }),
    );
    let mut gate = properties(schema_of::<Gate>());
    gate["data"] = json!({ "$ref": "#/definitions/samples" });
    definitions.insert(
        "gate".to_owned(),
        or_variable(json!({ "anyOf": [{ "type": "boolean" }, table(gate)] })),
    );
    definitions.into()
}

fn step_keys() -> Value {
    json!({
        "op": { "type": "string" },
        "from": { "type": "string", "description": "The step whose result this one starts from." },
        "output": { "type": "string", "description": "Publishes the result under this name." },
        "external_data": or_variable(json!({
            "enum": ["auto", true, false, "true", "false"],
            "description": "Whether weights go in a data file. `auto`: only if one file would pass 2 GiB.",
        })),
        "data_file": { "type": "string", "description": "The data file, relative to the output." },
        "chunk_size": { "type": ["string", "integer"], "description": "The size of a data file, such as \"2 GB\"." },
        "calibration": { "$ref": "#/definitions/samples" },
        "verify": { "$ref": "#/definitions/gate" },
    })
}

fn source() -> Value {
    json!({ "type": "string", "description": "A path, hf://OWNER/REPO[@REVISION]/PATH, or step://STEP/PATH." })
}

fn table(properties: Value) -> Value {
    json!({ "type": "object", "properties": properties, "additionalProperties": false })
}

/// The keys of a type's schema.
fn properties(mut schema: Value) -> Value {
    let keys = schema["properties"].take();
    let keys = keys.as_object().into_iter().flatten();
    keys.map(|(key, schema)| (key.clone(), or_variable(schema.clone())))
        .collect::<Map<_, _>>()
        .into()
}

/// A string with a variable can stand for a value of any type, also inside a list or a table.
fn or_variable(mut schema: Value) -> Value {
    if let Some(items) = schema.get_mut("items").filter(|items| items.is_object()) {
        *items = or_variable(items.take());
    }
    if let Some(keys) = schema.get_mut("properties") {
        *keys = properties(json!({ "properties": keys }));
    }
    let mut wrapper = Map::new();
    for key in ["description", "default"] {
        let value = schema
            .as_object_mut()
            .and_then(|schema| schema.shift_remove(key));
        wrapper.extend(
            value
                .filter(|value| !value.is_null())
                .map(|value| (key.to_owned(), value)),
        );
    }
    wrapper.insert(
        "anyOf".to_owned(),
        json!([schema, { "type": "string", "pattern": "\\{.+\\}" }]),
    );
    wrapper.into()
}
