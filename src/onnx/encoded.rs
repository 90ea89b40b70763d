//! Takes an encoded model apart and puts one together, leaving its nodes and initializers encoded.
//! Decoded, they take ten to twenty times the memory, so a large graph is worked on one of them at a time.

use std::borrow::Cow;

use anyhow::{Context, Result};
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use super::proto::{GraphProto, ModelProto, StringStringEntryProto};

/// Field numbers in ONNX's schema.
pub mod number {
    pub const MODEL_GRAPH: u32 = 7;
    pub const MODEL_METADATA: u32 = 14;
    pub const MODEL_TRAINING_INFO: u32 = 20;
    pub const MODEL_FUNCTION: u32 = 25;
    pub const GRAPH_NODE: u32 = 1;
    pub const GRAPH_INITIALIZER: u32 = 5;
    pub const GRAPH_INPUT: u32 = 11;
    pub const GRAPH_OUTPUT: u32 = 12;
}

/// One field of an encoded message.
#[derive(Clone, Copy)]
pub struct EncodedField<'a> {
    pub number: u32,
    /// What follows the key and the length. It is empty for a varint.
    pub content: &'a [u8],
    /// The field with its key.
    pub whole: &'a [u8],
}

/// The fields of an encoded message, in the order in which they are stored. They end after an error.
pub fn fields(mut message: &[u8]) -> impl Iterator<Item = Result<EncodedField<'_>>> {
    std::iter::from_fn(move || {
        if message.is_empty() {
            return None;
        }
        let field = first_field(message);
        message = match &field {
            Ok(field) => &message[field.whole.len()..],
            Err(_) => &[],
        };
        Some(field)
    })
}

fn first_field(message: &[u8]) -> Result<EncodedField<'_>> {
    let mut rest = message;
    let (number, wire_type) = decode_key(&mut rest)?;
    let size = match wire_type {
        WireType::Varint => {
            decode_varint(&mut rest)?;
            0
        }
        WireType::LengthDelimited => usize::try_from(decode_varint(&mut rest)?)?,
        WireType::ThirtyTwoBit => 4,
        _ => 8,
    };
    let content = rest.get(..size).context("a stored graph is cut short")?;
    Ok(EncodedField {
        number,
        content,
        whole: &message[..message.len() - rest.len() + size],
    })
}

/// A model whose main graph is still encoded.
pub struct EncodedModel<'a> {
    /// Everything but the main graph.
    pub rest: ModelProto,
    pub graph: Option<Cow<'a, [u8]>>,
}

impl<'a> EncodedModel<'a> {
    pub fn split(encoded: &'a [u8]) -> Result<Self> {
        Self::split_without(encoded, &[])
    }

    fn split_without(encoded: &'a [u8], skipped: &[u32]) -> Result<Self> {
        let mut rest = ModelProto::default();
        let mut graph: Option<Cow<[u8]>> = None;
        for field in fields(encoded) {
            let field = field?;
            if field.number == number::MODEL_GRAPH {
                match &mut graph {
                    // Protobuf reads a message that is stored twice as the two joined.
                    Some(earlier) => earlier.to_mut().extend_from_slice(field.content),
                    None => graph = Some(Cow::Borrowed(field.content)),
                }
            } else if !skipped.contains(&field.number) {
                rest.merge(field.whole)?;
            }
        }
        Ok(Self { rest, graph })
    }
}

/// An encoded model's own fields, such as its metadata and opsets, and the inputs and outputs of its main graph.
/// It has no nodes, initializers or functions.
#[allow(dead_code, reason = "for checks of finished models")]
pub fn read_encoded_outline(encoded: &[u8]) -> Result<ModelProto> {
    let skipped = [number::MODEL_TRAINING_INFO, number::MODEL_FUNCTION];
    let EncodedModel { mut rest, graph } = EncodedModel::split_without(encoded, &skipped)?;
    if let Some(graph) = graph {
        let ports: &mut GraphProto = rest.graph.insert(GraphProto::default());
        for field in fields(&graph) {
            let field = field?;
            if matches!(field.number, number::GRAPH_INPUT | number::GRAPH_OUTPUT) {
                ports.merge(field.whole)?;
            }
        }
    }
    Ok(rest)
}

/// The encoded canonical model after `change` has edited its metadata.
#[allow(dead_code, reason = "for steps that only set metadata")]
pub fn with_metadata(
    encoded: &[u8],
    change: impl FnOnce(&mut Vec<StringStringEntryProto>),
) -> Result<Vec<u8>> {
    let mut metadata = ModelProto::default();
    let mut others = Vec::new();
    for field in fields(encoded) {
        let field = field?;
        if field.number == number::MODEL_METADATA {
            metadata.merge(field.whole)?;
        } else {
            others.push(field);
        }
    }
    change(&mut metadata.metadata_props);
    let metadata = metadata.encode_to_vec();

    // prost writes fields in the order of their numbers.
    let position = others.partition_point(|field| field.number < number::MODEL_METADATA);
    let mut parts: Vec<&[u8]> = others.iter().map(|field| field.whole).collect();
    parts.insert(position, &metadata);
    Ok(parts.concat())
}

/// The key and length that stand before the content of a message or bytes field.
pub fn field_header(number: u32, length: u64) -> Vec<u8> {
    let mut header = Vec::new();
    encode_key(number, WireType::LengthDelimited, &mut header);
    encode_varint(length, &mut header);
    header
}
