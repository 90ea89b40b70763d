//! Plans the files of a canonical model as graph bytes with pieces between them. It reads no weight.

use anyhow::{Result, ensure};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::encoded::{field_header, fields, has_nested_attribute};
use super::hoist::hoist_constants;
use super::proto::tensor_proto::DataLocation;
use super::proto::{DataType, Expression, Piece, StringStringEntryProto, TensorProto};
use super::schema::{FieldKind, MessageKind, number};
use super::visit::{Encoding, rewrite_tensors};

/// The largest message that protobuf's C++ parser, and so every ONNX tool, accepts.
const MAX_FILE_BYTES: u64 = i32::MAX as u64 - 16;
/// onnx's own threshold for external data.
const EXTERNAL_FROM_BYTES: u64 = 1024;
/// A run of bytes that is longer than this becomes a segment of its own, and is not copied onto the one before.
const MAX_COPIED_BYTES: usize = 64 << 10;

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
        self.push_bytes(&field_header(number, content.length));
        for segment in content.segments {
            match segment {
                Segment::Bytes(bytes) if bytes.len() <= MAX_COPIED_BYTES => self.push_bytes(&bytes),
                other => {
                    self.length += other.length();
                    self.segments.push(other);
                }
            }
        }
    }

    /// Moves a tensor's content to the end of this file.
    fn push_content(&mut self, tensor: &mut TensorProto) {
        if let Some(bytes) = tensor.raw_data.take() {
            self.push_bytes(&bytes);
        }
        for piece in tensor.pieces.drain(..) {
            self.push_piece(piece);
        }
        if let Some(expression) = tensor.expression.take() {
            self.push_derived(*expression);
        }
    }
}

/// The model file, and each data file with its name, for the encoded canonical model `graph`.
pub fn lay_out(graph: &[u8], data: &DataFiles) -> Result<(FilePlan, Vec<(String, FilePlan)>)> {
    if data.wanted != Some(true) {
        let single = splice(graph, MessageKind::ModelProto)?;
        if single.length <= MAX_FILE_BYTES {
            return Ok((single, Vec::new()));
        }
        ensure!(
            data.wanted.is_none(),
            "as one file it would have {} bytes, and ONNX allows 2 GiB; set `external_data` to \"auto\" or true",
            single.length
        );
    }
    let hoisted = hoist_constants(graph, belongs_outside)?;
    let graph = hoisted.as_deref().unwrap_or(graph);
    let mut data_files = Vec::new();
    let without_weights = rewrite_tensors(graph, Encoding::Canonical, |found| {
        if found.may_be_external && belongs_outside(found.tensor) {
            move_out(found.tensor, data, &mut data_files);
        }
        Ok(())
    })?;
    let model_file = splice(&without_weights, MessageKind::ModelProto)?;
    ensure!(
        model_file.length <= MAX_FILE_BYTES,
        "even without its weights the graph passes ONNX's limit of 2 GiB"
    );
    let names = (0..).map(|index| data.chunk_name(index));
    Ok((model_file, names.zip(data_files).collect()))
}

impl DataFiles {
    fn chunk_name(&self, index: usize) -> String {
        match index {
            0 => self.name.clone(),
            _ => format!("{}_{index}", self.name),
        }
    }

    fn has_room(&self, file: &FilePlan, length: u64) -> bool {
        let end = next_offset(file, length) + length;
        self.chunk_bytes.is_none_or(|limit| end <= limit)
    }
}

fn belongs_outside(tensor: &TensorProto) -> bool {
    // ONNX Runtime needs shapes, axes and split sizes inline to load a model.
    let may_be_shape =
        tensor.element() == DataType::Int64 && tensor.dims.len() <= 1 && tensor.raw_data.is_some();
    tensor.byte_length() >= EXTERNAL_FROM_BYTES && !may_be_shape
}

/// Where in `file` a tensor of `length` bytes would start.
fn next_offset(file: &FilePlan, length: u64) -> u64 {
    // Runtimes map large tensors, and Windows maps at multiples of 64 KiB.
    let alignment = if length > 1 << 20 { 64 << 10 } else { 64 };
    file.length.next_multiple_of(alignment)
}

/// Moves a tensor's content to the last data file, or to a new one if that is full.
fn move_out(tensor: &mut TensorProto, data: &DataFiles, files: &mut Vec<FilePlan>) {
    let length = tensor.byte_length();
    if !files.last().is_some_and(|file| data.has_room(file, length)) {
        files.push(FilePlan::default());
    }
    let index = files.len() - 1;
    let file = &mut files[index];
    let offset = next_offset(file, length);
    file.push_bytes(&vec![0; (offset - file.length) as usize]);
    file.push_content(tensor);

    tensor.set_data_location(DataLocation::External);
    tensor.external_data = vec![
        entry("location", data.chunk_name(index)),
        entry("offset", offset.to_string()),
        entry("length", length.to_string()),
    ];
}

fn entry(key: &str, value: String) -> StringStringEntryProto {
    StringStringEntryProto {
        key: Some(key.to_owned()),
        value: Some(value),
    }
}

/// Copies an encoded message, turning each tensor's pieces or expression into a `raw_data` field made of them.
fn splice(bytes: &[u8], message: MessageKind) -> Result<FilePlan> {
    let mut plan = FilePlan::default();
    let mut raw_data = FilePlan::default();
    for field in fields(bytes) {
        let field = field?;
        match message.field(field.number.into()) {
            None if field.number == number::TENSOR_PIECE => {
                raw_data.push_piece(Piece::decode(field.content)?);
            }
            None if field.number == number::TENSOR_EXPRESSION => {
                raw_data.push_derived(Expression::decode(field.content)?);
            }
            Some(FieldKind::Message(inner)) if may_hold_tensor(field.content, inner) => {
                plan.push_field(field.number, splice(field.content, inner)?);
            }
            _ => plan.push_bytes(field.whole),
        }
    }
    if raw_data.length > 0 {
        plan.push_field(number::TENSOR_RAW_DATA, raw_data);
    }
    Ok(plan)
}

fn may_hold_tensor(bytes: &[u8], message: MessageKind) -> bool {
    match message {
        MessageKind::ValueInfoProto => false,
        MessageKind::NodeProto => has_nested_attribute(bytes),
        _ => true,
    }
}
