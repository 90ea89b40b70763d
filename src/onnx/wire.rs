//! A protobuf walker that keeps weights away from prost. It also refuses fields that prost would drop.

use std::io::{BufReader, Read, Seek};

use anyhow::{Result, bail, ensure};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::pieces::INLINE_BYTES;
use super::proto::FileRange;
use super::schema::{FieldKind, MessageKind, number};

/// Protobuf's own limit. A subgraph takes three levels.
const MAX_DEPTH: usize = 100;
const MAX_MESSAGES: usize = 10_000_000;
const MAX_GRAPH_BYTES: u64 = 1 << 30;

#[derive(Debug, thiserror::Error)]
#[error(
    "it is cut short: a field needs {needed} bytes, and the file has {actual}; download or copy it again"
)]
struct Truncated {
    needed: u64,
    actual: u64,
}

/// Encodes the model in `file` again, with each large tensor payload replaced by its place in the file.
pub fn strip_weights(file: impl Read + Seek, length: u64) -> Result<Vec<u8>> {
    let input = BufReader::with_capacity(1 << 15, file);
    let mut scanner = Scanner {
        input,
        length,
        position: 0,
        messages: 0,
        output: Vec::new(),
    };
    scanner.message(MessageKind::ModelProto, length, 0)?;
    Ok(scanner.output)
}

struct Scanner<R> {
    input: BufReader<R>,
    /// Of the whole file.
    length: u64,
    position: u64,
    /// How many have been read so far.
    messages: usize,
    output: Vec<u8>,
}

/// What the fields of a tensor that have been read so far did with its data.
#[derive(Clone, Copy, PartialEq)]
enum Payload {
    NotSeen,
    Copied,
    LeftInFile,
}

impl<R: Read + Seek> Scanner<R> {
    /// Reads the fields of a message that ends at the position `end`.
    fn message(&mut self, message: MessageKind, end: u64, depth: usize) -> Result<()> {
        ensure!(
            depth < MAX_DEPTH,
            "its subgraphs or types nest deeper than protobuf's limit of {MAX_DEPTH} messages"
        );
        self.messages += 1;
        ensure!(
            self.messages <= MAX_MESSAGES,
            "it has more than {MAX_MESSAGES} nodes, attributes and other parts"
        );
        let mut payload = Payload::NotSeen;
        while self.position < end {
            let start = self.position;
            let key = self.varint(end)?;
            let field_number = key >> 3;
            let Some(field) = message.field(field_number) else {
                bail!(
                    "{message:?} has an unknown field {field_number} at byte {start}: the file is damaged, \
                     not ONNX, or from a newer ONNX than this qbuild knows"
                );
            };
            let size = match WireType::try_from(key & 7) {
                Ok(WireType::Varint) => {
                    let value = self.varint(end)?;
                    encode_varint(key, &mut self.output);
                    encode_varint(value, &mut self.output);
                    continue;
                }
                Ok(WireType::SixtyFourBit) => 8,
                Ok(WireType::LengthDelimited) => self.varint(end)?,
                Ok(WireType::ThirtyTwoBit) => 4,
                _ => bail!(
                    "the field at byte {start} is not valid protobuf: the file is damaged or not ONNX"
                ),
            };
            self.require(size, end)?;

            if size > 0 && is_payload(message, field_number) {
                ensure!(
                    payload != Payload::LeftInFile,
                    "the tensor at byte {start} holds its data twice"
                );
                if payload == Payload::NotSeen && size > INLINE_BYTES as u64 {
                    self.leave_in_file(size)?;
                    payload = Payload::LeftInFile;
                    continue;
                }
                payload = Payload::Copied;
            }
            match field {
                FieldKind::Message(inner) if is_delimited(key) => {
                    self.nested(key, inner, size, depth)?;
                }
                _ => self.copy(key, size)?,
            }
        }
        Ok(())
    }

    fn nested(&mut self, key: u64, message: MessageKind, size: u64, depth: usize) -> Result<()> {
        // The new length is known only afterwards. A varint padded to five bytes holds any.
        const PADDED_ZERO: [u8; 5] = [0x80, 0x80, 0x80, 0x80, 0];
        encode_varint(key, &mut self.output);
        let prefix = self.output.len();
        self.output.extend(PADDED_ZERO);
        let content = self.output.len();
        self.message(message, self.position + size, depth + 1)?;
        let mut length = self.output.len() - content;
        for byte in &mut self.output[prefix..content] {
            *byte |= (length & 0x7f) as u8;
            length >>= 7;
        }
        Ok(())
    }

    /// Skips a tensor's data, and writes down where it lies.
    fn leave_in_file(&mut self, size: u64) -> Result<()> {
        let range = FileRange {
            offset: self.position,
            length: size,
        };
        encode_key(
            number::TENSOR_EMBEDDED,
            WireType::LengthDelimited,
            &mut self.output,
        );
        range.encode_length_delimited(&mut self.output)?;
        self.input.seek_relative(size.try_into()?)?;
        self.position += size;
        Ok(())
    }

    fn copy(&mut self, key: u64, size: u64) -> Result<()> {
        ensure!(
            self.output.len() as u64 + size <= MAX_GRAPH_BYTES,
            "it holds more than 1 GiB besides raw and float tensor data; save its tensors as raw_data"
        );
        encode_varint(key, &mut self.output);
        if is_delimited(key) {
            encode_varint(size, &mut self.output);
        }
        let start = self.output.len();
        self.output.resize(start + size as usize, 0);
        self.input.read_exact(&mut self.output[start..])?;
        self.position += size;
        Ok(())
    }

    fn varint(&mut self, end: u64) -> Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            self.require(1, end)?;
            let mut byte = [0];
            self.input.read_exact(&mut byte)?;
            self.position += 1;
            value |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(value);
            }
        }
        bail!(
            "the number before byte {} is not valid protobuf: the file is damaged or not ONNX",
            self.position
        )
    }

    /// Checks that `size` more bytes lie within a message that ends at `end`.
    fn require(&self, size: u64, end: u64) -> Result<()> {
        let needed = self.position.saturating_add(size);
        ensure!(
            needed <= end || end < self.length,
            Truncated {
                needed,
                actual: self.length
            }
        );
        ensure!(
            needed <= end,
            "the field at byte {} overruns its message: the file is damaged",
            self.position
        );
        Ok(())
    }
}

fn is_delimited(key: u64) -> bool {
    key & 7 == WireType::LengthDelimited as u64
}

/// Packed `float_data` and `double_data` are the same bytes as `raw_data`.
fn is_payload(message: MessageKind, field_number: u64) -> bool {
    let payloads = [
        number::TENSOR_RAW_DATA,
        number::TENSOR_FLOAT_DATA,
        number::TENSOR_DOUBLE_DATA,
    ];
    message == MessageKind::TensorProto && payloads.map(u64::from).contains(&field_number)
}
