//! Takes an encoded model apart and puts one together, leaving its nodes and initializers encoded.
//! Decoded, they take ten to twenty times the memory, so a large graph is worked on one of them at a time.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint, message};

use super::proto::{
    GraphProto, ModelProto, NodeProto, StringStringEntryProto, TensorProto, ValueInfoProto,
};
use super::schema::{FieldKind, MessageKind, number};

/// One field of an encoded message.
#[derive(Clone, Copy)]
pub struct EncodedField<'a> {
    pub number: u32,
    /// Whether it is stored as a message or a text is: with a length before its content.
    pub is_delimited: bool,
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
        is_delimited: wire_type == WireType::LengthDelimited,
        content,
        whole: &message[..message.len() - rest.len() + size],
    })
}

/// The content of each field of that number. This is for a look ahead: it is decoding that reports a damaged message.
pub fn contents(message: &[u8], number: u32) -> impl Iterator<Item = &[u8]> {
    fields(message)
        .flatten()
        .filter(move |field| field.number == number)
        .map(|field| field.content)
}

/// Like `contents`, for a field of strings.
pub fn texts(message: &[u8], number: u32) -> impl Iterator<Item = &str> {
    contents(message, number).flat_map(str::from_utf8)
}

/// A single string field, which is empty when it is absent.
pub fn text(message: &[u8], number: u32) -> &str {
    texts(message, number).last().unwrap_or_default()
}

/// Whether any attribute of an encoded node holds a tensor, a subgraph or a type. Few do.
pub fn has_nested_attribute(node: &[u8]) -> bool {
    contents(node, number::NODE_ATTRIBUTE)
        .flat_map(|attribute| fields(attribute).flatten())
        .map(|field| MessageKind::AttributeProto.field(field.number.into()))
        .any(|kind| matches!(kind, Some(FieldKind::Message(_))))
}

/// The encoded nodes of the main graph.
pub fn main_nodes(model: &[u8]) -> impl Iterator<Item = &[u8]> {
    contents(model, number::MODEL_GRAPH).flat_map(|graph| contents(graph, number::GRAPH_NODE))
}

/// Of the main graph.
pub fn node_count(model: &[u8]) -> usize {
    main_nodes(model).count()
}

pub fn initializer_names(model: &[u8]) -> impl Iterator<Item = &str> {
    contents(model, number::MODEL_GRAPH)
        .flat_map(|graph| contents(graph, number::GRAPH_INITIALIZER))
        .map(|tensor| text(tensor, number::TENSOR_NAME))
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
            if field.number == number::MODEL_GRAPH && field.is_delimited {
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

/// A graph whose three long lists are still encoded.
#[derive(Default)]
pub struct EncodedGraph<'a> {
    pub nodes: Vec<&'a [u8]>,
    pub initializers: Vec<&'a [u8]>,
    pub value_infos: Vec<&'a [u8]>,
    /// Everything else.
    pub rest: GraphProto,
}

impl<'a> EncodedGraph<'a> {
    pub fn split(encoded: &'a [u8]) -> Result<Self> {
        let mut graph = Self::default();
        for field in fields(encoded) {
            let field = field?;
            match (field.number, field.is_delimited) {
                (number::GRAPH_NODE, true) => graph.nodes.push(field.content),
                (number::GRAPH_INITIALIZER, true) => graph.initializers.push(field.content),
                (number::GRAPH_VALUE_INFO, true) => graph.value_infos.push(field.content),
                _ => graph.rest.merge(field.whole)?,
            }
        }
        Ok(graph)
    }
}

/// Takes the three long lists of a graph, one item at a time.
pub trait GraphSink {
    /// `rest` is the graph without those lists.
    fn starting_from(rest: GraphProto) -> Self;
    fn push_node(&mut self, node: NodeProto);
    fn push_initializer(&mut self, tensor: TensorProto);
    fn push_value_info(&mut self, declared: ValueInfoProto);
}

impl GraphSink for GraphProto {
    fn starting_from(rest: GraphProto) -> Self {
        rest
    }

    fn push_node(&mut self, node: NodeProto) {
        self.node.push(node);
    }

    fn push_initializer(&mut self, tensor: TensorProto) {
        self.initializer.push(tensor);
    }

    fn push_value_info(&mut self, declared: ValueInfoProto) {
        self.value_info.push(declared);
    }
}

/// Encodes each item as it comes. The result is byte for byte what prost writes for the whole model.
#[derive(Default)]
pub struct GraphEncoder {
    nodes: Vec<u8>,
    initializers: Vec<u8>,
    value_infos: Vec<u8>,
    pub rest: GraphProto,
}

impl GraphSink for GraphEncoder {
    fn starting_from(rest: GraphProto) -> Self {
        Self {
            rest,
            ..Self::default()
        }
    }

    fn push_node(&mut self, node: NodeProto) {
        message::encode(number::GRAPH_NODE, &node, &mut self.nodes);
    }

    fn push_initializer(&mut self, tensor: TensorProto) {
        message::encode(number::GRAPH_INITIALIZER, &tensor, &mut self.initializers);
    }

    fn push_value_info(&mut self, declared: ValueInfoProto) {
        message::encode(number::GRAPH_VALUE_INFO, &declared, &mut self.value_infos);
    }
}

impl GraphEncoder {
    /// Adds a node that prost has encoded.
    pub fn copy_node(&mut self, node: &[u8]) {
        let header = field_header(number::GRAPH_NODE, node.len() as u64);
        self.nodes.extend_from_slice(&header);
        self.nodes.extend_from_slice(node);
    }

    /// The encoded `model`, which has no graph yet, with this one as its main graph.
    pub fn into_model(self, model: &ModelProto) -> Vec<u8> {
        // The nodes are the first field and most of the bytes, so all else is put around them where they are.
        let mut bytes = self.nodes;
        let rest = self.rest.encode_to_vec();
        let (before_initializers, rest) = split_before(&rest, number::GRAPH_INITIALIZER);
        let (before_value_infos, rest) = split_before(rest, number::GRAPH_VALUE_INFO);
        bytes.extend_from_slice(before_initializers);
        bytes.extend(self.initializers);
        bytes.extend_from_slice(before_value_infos);
        bytes.extend(self.value_infos);
        bytes.extend_from_slice(rest);

        let model = model.encode_to_vec();
        let (before_graph, after_graph) = split_before(&model, number::MODEL_GRAPH);
        let header = field_header(number::MODEL_GRAPH, bytes.len() as u64);
        bytes.splice(..0, [before_graph, &header].concat());
        bytes.extend_from_slice(after_graph);
        bytes.shrink_to_fit();
        bytes
    }
}

/// Splits a message at the place of a field. prost writes fields in the order of their numbers.
fn split_before(message: &[u8], number: u32) -> (&[u8], &[u8]) {
    let earlier = fields(message)
        .flatten()
        .take_while(|field| field.number < number);
    message.split_at(earlier.map(|field| field.whole.len()).sum())
}

/// An encoded model's own fields, such as its metadata and opsets, and the inputs and outputs of its main graph.
/// It has no nodes, initializers or functions.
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
pub fn with_metadata(
    encoded: &[u8],
    change: impl FnOnce(&mut Vec<StringStringEntryProto>),
) -> Result<Vec<u8>> {
    let (before, rest) = split_before(encoded, number::MODEL_METADATA);
    let (metadata, after) = split_before(rest, number::MODEL_METADATA + 1);
    for field in fields(after) {
        ensure!(
            field?.number > number::MODEL_METADATA,
            "the fields of a stored graph are out of order"
        );
    }
    let mut metadata = ModelProto::decode(metadata)?;
    change(&mut metadata.metadata_props);
    Ok([before, &metadata.encode_to_vec(), after].concat())
}

/// The key and length that stand before the content of a message or bytes field.
pub fn field_header(number: u32, length: u64) -> Vec<u8> {
    let mut header = Vec::new();
    encode_key(number, WireType::LengthDelimited, &mut header);
    encode_varint(length, &mut header);
    header
}
