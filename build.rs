//! Compiles the ONNX schema into prost types, and into the field table that `onnx::wire` walks files with.

use std::error::Error;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

use prost_types::DescriptorProto;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut files = protox::compile(["onnx-ml.proto", "storage.proto"], ["proto"])?;
    let [onnx, storage] = &mut files.file[..] else {
        return Err("expected two schema files".into());
    };

    // Written first, so that a user's file cannot carry the private fields added below.
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("fields.rs"), field_table(&onnx.message_type)?)?;

    let private = storage.message_type.pop().ok_or("storage.proto is empty")?;
    let tensor = onnx
        .message_type
        .iter_mut()
        .find(|message| message.name() == "TensorProto");
    tensor
        .ok_or("the schema has no TensorProto")?
        .field
        .extend(private.field);

    onnx.source_code_info = None;
    storage.source_code_info = None;
    let mut config = prost_build::Config::new();
    for field in ["t", "g", "sparse_tensor", "tp"] {
        config.boxed(format!(".onnx.AttributeProto.{field}"));
    }
    config.boxed(".onnx.TensorProto.expression");
    config.compile_fds(files)?;
    Ok(())
}

/// An enum of all messages, with a function from a field number to what that field holds.
fn field_table(top_level: &[DescriptorProto]) -> Result<String, Box<dyn Error>> {
    let mut messages: Vec<&DescriptorProto> = top_level.iter().collect();
    messages.extend(top_level.iter().flat_map(|message| &message.nested_type));
    let (mut variants, mut arms) = (String::new(), String::new());
    for message in messages {
        let name = message.name();
        writeln!(variants, "{name},")?;
        for field in &message.field {
            let holds = match field.type_name().rsplit_once('.') {
                Some((_, inner))
                    if field.r#type() == prost_types::field_descriptor_proto::Type::Message =>
                {
                    format!("Field::Message(Self::{inner})")
                }
                _ => "Field::Plain".to_owned(),
            };
            writeln!(arms, "(Self::{name}, {}) => Some({holds}),", field.number())?;
        }
    }
    Ok(format!(
        "#[derive(Clone, Copy, Debug, PartialEq)] pub enum Message {{ {variants} }}
         impl Message {{
             pub fn field(self, number: u64) -> Option<Field> {{ match (self, number) {{ {arms} _ => None }} }}
         }}"
    ))
}
