//! Plans the files of a canonical model as graph bytes with pieces between them. It reads no weight.

use anyhow::{Context, Result, ensure};
use prost::Message as _;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use serde::{Deserialize, Serialize};

use super::proto::StringStringEntryProto;
use super::proto::tensor_proto::DataLocation;
use super::wire::{EXPRESSION, Field, Message, PIECES, RAW_DATA};
use super::{DataType, Expression, ModelProto, Piece, TensorProto, visit};

/// The largest message that protobuf's C++ parser, and so every ONNX tool, accepts.
const MAX_FILE_BYTES: u64 = i32::MAX as u64 - 16;
/// onnx's own threshold for external data.
const EXTERNAL_FROM_BYTES: u64 = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataFiles {
    /// `None` uses data files only when one file would be too large.
    pub wanted: Option<bool>,
    /// The first data file, relative to the model. Later chunks add `_1`, `_2` and so on.
    pub name: String,
    pub chunk_bytes: Option<u64>,
}

pub enum Segment {
    Bytes(Vec<u8>),
    Piece(Piece),
    Derived(Expression),
}

impl Segment {
    pub fn length(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Piece(piece) => piece.length,
            Self::Derived(expression) => expression.length,
        }
    }
}

/// The content of one file.
#[derive(Default)]
pub struct FilePlan {
    pub segments: Vec<Segment>,
    pub length: u64,
}

impl FilePlan {
    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        match self.segments.last_mut() {
            Some(Segment::Bytes(last)) => last.extend_from_slice(bytes),
            _ => self.segments.push(Segment::Bytes(bytes.to_vec())),
        }
    }

    pub fn push_piece(&mut self, piece: Piece) {
        self.length += piece.length;
        self.segments.push(Segment::Piece(piece));
    }

    pub fn push_derived(&mut self, expression: Expression) {
        self.length += expression.length;
        self.segments.push(Segment::Derived(expression));
    }

    fn push_field(&mut self, number: u32, content: Self) {
        let mut header = Vec::new();
        encode_key(number, WireType::LengthDelimited, &mut header);
        encode_varint(content.length, &mut header);
        self.push_bytes(&header);
        for segment in content.segments {
            match segment {
                Segment::Bytes(bytes) => self.push_bytes(&bytes),
                Segment::Piece(piece) => self.push_piece(piece),
                Segment::Derived(expression) => self.push_derived(expression),
            }
        }
    }
}

/// The model file, and each data file with its name, for the encoded canonical model `graph`.
pub fn lay_out(graph: &[u8], data: &DataFiles) -> Result<(FilePlan, Vec<(String, FilePlan)>)> {
    if data.wanted != Some(true) {
        let single = splice(graph, Message::ModelProto)?;
        if single.length <= MAX_FILE_BYTES {
            return Ok((single, Vec::new()));
        }
        ensure!(
            data.wanted.is_none(),
            "as one file it would have {} bytes, and ONNX allows 2 GiB; set `external_data` to \"auto\" or true",
            single.length
        );
    }
    let mut model = ModelProto::decode(graph)?;
    let mut files = Vec::new();
    for found in visit::tensors(&mut model) {
        if found.may_be_external && belongs_outside(found.tensor) {
            move_out(found.tensor, data, &mut files);
        }
    }
    let file = splice(&model.encode_to_vec(), Message::ModelProto)?;
    ensure!(
        file.length <= MAX_FILE_BYTES,
        "even without its weights the graph passes ONNX's limit of 2 GiB"
    );
    Ok((file, files))
}

fn belongs_outside(tensor: &TensorProto) -> bool {
    // ONNX Runtime needs shapes, axes and split sizes inline to load a model.
    let may_be_shape =
        tensor.element() == DataType::Int64 && tensor.dims.len() <= 1 && tensor.raw_data.is_some();
    tensor.byte_length() >= EXTERNAL_FROM_BYTES && !may_be_shape
}

fn move_out(tensor: &mut TensorProto, data: &DataFiles, files: &mut Vec<(String, FilePlan)>) {
    let length = tensor.byte_length();
    // Runtimes map large tensors, and Windows maps at multiples of 64 KiB.
    let alignment = if length > 1 << 20 { 64 << 10 } else { 64 };
    let start = |file: &FilePlan| file.length.next_multiple_of(alignment);
    if files.last().is_none_or(|(_, file)| {
        data.chunk_bytes
            .is_some_and(|limit| start(file) + length > limit)
    }) {
        let name = if files.is_empty() {
            data.name.clone()
        } else {
            format!("{}_{}", data.name, files.len())
        };
        files.push((name, FilePlan::default()));
    }
    let last = files.len() - 1;
    let (name, file) = &mut files[last];
    let offset = start(file);
    file.push_bytes(&vec![0; (offset - file.length) as usize]);
    file.push_bytes(&tensor.raw_data.take().unwrap_or_default());
    tensor
        .pieces
        .drain(..)
        .for_each(|piece| file.push_piece(piece));
    if let Some(expression) = tensor.expression.take() {
        file.push_derived(*expression);
    }
    tensor.set_data_location(DataLocation::External);
    tensor.external_data = [
        ("location", name.clone()),
        ("offset", offset.to_string()),
        ("length", length.to_string()),
    ]
    .map(|(key, value)| StringStringEntryProto {
        key: Some(key.to_owned()),
        value: Some(value),
    })
    .into();
}

/// Copies an encoded message, turning each tensor's list of pieces into a `raw_data` field made of them.
fn splice(mut bytes: &[u8], message: Message) -> Result<FilePlan> {
    let (mut plan, mut data) = (FilePlan::default(), FilePlan::default());
    while !bytes.is_empty() {
        let field = bytes;
        let (number, wire_type) = decode_key(&mut bytes)?;
        let size = match wire_type {
            WireType::Varint => decode_varint(&mut bytes).map(|_| 0)?,
            WireType::LengthDelimited => decode_varint(&mut bytes)? as usize,
            WireType::ThirtyTwoBit => 4,
            _ => 8,
        };
        let (content, rest) = bytes
            .split_at_checked(size)
            .context("a stored graph is cut short")?;
        bytes = rest;
        match message.field(number.into()) {
            None if number == PIECES => data.push_piece(Piece::decode(content)?),
            None if number == EXPRESSION => data.push_derived(Expression::decode(content)?),
            Some(Field::Message(inner)) if inner != Message::ValueInfoProto => {
                plan.push_field(number, splice(content, inner)?);
            }
            _ => plan.push_bytes(&field[..field.len() - rest.len()]),
        }
    }
    if data.length > 0 {
        plan.push_field(RAW_DATA, data);
    }
    Ok(plan)
}
