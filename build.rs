//! Compiles the ONNX schema into prost types, and into the field table of `onnx::schema`.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FieldDescriptorProto, FileDescriptorProto};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Large fields that are mostly absent. Inline, they would make every attribute and tensor several times larger.
const BOXED_FIELDS: &[&str] = &[
    ".onnx.AttributeProto.t",
    ".onnx.AttributeProto.g",
    ".onnx.AttributeProto.sparse_tensor",
    ".onnx.AttributeProto.tp",
    ".onnx.TensorProto.expression",
];

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=proto");
    // The main thread gets 1 MiB of stack on Windows, and 8 MiB where the tests run.
    if env::var("TARGET")?.ends_with("-msvc") {
        println!("cargo::rustc-link-arg-bins=/STACK:{}", 8 << 20);
    }
    let mut files = protox::compile(["onnx-ml.proto", "storage.proto"], ["proto"])?;
    let [onnx, storage] = &mut files.file[..] else {
        return Err("expected two schema files".into());
    };

    // Written first, so that a user's file cannot carry the private fields added below.
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("fields.rs"), field_table(&onnx.message_type)?)?;
    add_storage_fields(onnx, storage)?;

    // The schema's comments would become doc comments, and their examples doc tests.
    onnx.source_code_info = None;
    storage.source_code_info = None;
    let mut config = prost_build::Config::new();
    for field in BOXED_FIELDS {
        config.boxed(field);
    }
    config.compile_fds(files)?;
    Ok(())
}

/// Moves the fields of the last message of `storage.proto` into TensorProto.
fn add_storage_fields(
    onnx: &mut FileDescriptorProto,
    storage: &mut FileDescriptorProto,
) -> Result<()> {
    let private = storage.message_type.pop().ok_or("storage.proto is empty")?;
    let mut messages = onnx.message_type.iter_mut();
    let tensor = messages
        .find(|message| message.name() == "TensorProto")
        .ok_or("the schema has no TensorProto")?;
    tensor.field.extend(private.field);
    Ok(())
}

/// An enum of all messages, with a function from a field number to what that field holds.
fn field_table(top_level: &[DescriptorProto]) -> Result<String> {
    let nested = top_level.iter().flat_map(|message| &message.nested_type);
    let mut variants = String::new();
    let mut arms = String::new();
    for message in top_level.iter().chain(nested) {
        let name = message.name();
        writeln!(variants, "{name},")?;
        for field in &message.field {
            let kind = field_kind(field);
            writeln!(arms, "(Self::{name}, {}) => Some({kind}),", field.number())?;
        }
    }
    Ok(format!(
        "#[derive(Clone, Copy, Debug, PartialEq)]
         pub enum MessageKind {{ {variants} }}

         impl MessageKind {{
             pub fn field(self, number: u64) -> Option<FieldKind> {{
                 match (self, number) {{ {arms} _ => None }}
             }}
         }}"
    ))
}

fn field_kind(field: &FieldDescriptorProto) -> String {
    match field.type_name().rsplit_once('.') {
        Some((_, message)) if field.r#type() == Type::Message => {
            format!("FieldKind::Message(Self::{message})")
        }
        _ => "FieldKind::Plain".to_owned(),
    }
}
