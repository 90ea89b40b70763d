//! A protobuf walker that keeps weights away from prost. It also refuses fields that prost would drop.

use std::io::{BufReader, Read, Seek};

use anyhow::{Result, bail, ensure};
use prost::Message as _;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::pieces::INLINE_BYTES;
use super::proto::FileRange;

#[derive(Clone, Copy)]
pub enum Field {
    Plain,
    Message(Message),
}

include!(concat!(env!("OUT_DIR"), "/fields.rs"));

/// Field numbers of TensorProto.
pub const RAW_DATA: u32 = 9;
pub const PIECES: u32 = 2000;
const EMBEDDED: u32 = 2001;
pub const EXPRESSION: u32 = 2002;
const FLOAT_DATA: u32 = 4;
const DOUBLE_DATA: u32 = 10;

/// Protobuf's own limit. A subgraph takes three levels.
const MAX_DEPTH: usize = 100;
const MAX_MESSAGES: usize = 10_000_000;
const MAX_GRAPH_BYTES: u64 = 1 << 30;

#[derive(Debug, thiserror::Error)]
#[error(
    "it is cut short: a field needs {needed} bytes, and the file has {actual}; download or copy it again"
)]
pub struct Truncated {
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
    scanner.message(Message::ModelProto, length, 0)?;
    Ok(scanner.output)
}

struct Scanner<R> {
    input: BufReader<R>,
    length: u64,
    position: u64,
    messages: usize,
    output: Vec<u8>,
}

impl<R: Read + Seek> Scanner<R> {
    fn message(&mut self, message: Message, end: u64, depth: usize) -> Result<()> {
        ensure!(
            depth < MAX_DEPTH,
            "its subgraphs or types nest deeper than protobuf's limit of {MAX_DEPTH} messages"
        );
        self.messages += 1;
        ensure!(
            self.messages <= MAX_MESSAGES,
            "it has more than {MAX_MESSAGES} nodes, attributes and other parts"
        );
        let (mut has_data, mut lifted) = (false, false);
        while self.position < end {
            let start = self.position;
            let key = self.varint(end)?;
            let (number, wire_type) = (key >> 3, key & 7);
            let Some(field) = message.field(number) else {
                bail!(
                    "{message:?} has an unknown field {number} at byte {start}: the file is damaged, not ONNX, \
                     or from a newer ONNX than this qbuild knows"
                );
            };
            let is_data = message == Message::TensorProto
                && [RAW_DATA, FLOAT_DATA, DOUBLE_DATA].contains(&(number as u32));
            let size = match wire_type {
                0 => {
                    let value = self.varint(end)?;
                    encode_varint(key, &mut self.output);
                    encode_varint(value, &mut self.output);
                    continue;
                }
                1 => 8,
                2 => self.varint(end)?,
                5 => 4,
                _ => bail!(
                    "the field at byte {start} is not valid protobuf: the file is damaged or not ONNX"
                ),
            };
            self.require(size, end)?;
            ensure!(
                !(is_data && lifted && size > 0),
                "the tensor at byte {start} holds its data twice"
            );
            match field {
                Field::Message(inner) if wire_type == 2 => self.nested(key, inner, size, depth)?,
                _ if is_data && !has_data && size > INLINE_BYTES as u64 => {
                    self.lift(size)?;
                    lifted = true;
                }
                _ => self.copy(key, size)?,
            }
            has_data |= is_data && size > 0;
        }
        Ok(())
    }

    fn nested(&mut self, key: u64, message: Message, size: u64, depth: usize) -> Result<()> {
        // The new length is known only afterwards. A varint padded to five bytes holds any.
        encode_varint(key, &mut self.output);
        let prefix = self.output.len();
        self.output.extend([0; 5]);
        self.message(message, self.position + size, depth + 1)?;
        let length = (self.output.len() - prefix - 5) as u64;
        for (index, byte) in self.output[prefix..prefix + 5].iter_mut().enumerate() {
            *byte = (length >> (7 * index)) as u8 & 0x7f | if index < 4 { 0x80 } else { 0 };
        }
        Ok(())
    }

    /// Packed `float_data` and `double_data` are the same bytes as `raw_data`.
    fn lift(&mut self, size: u64) -> Result<()> {
        encode_key(EMBEDDED, WireType::LengthDelimited, &mut self.output);
        FileRange {
            offset: self.position,
            length: size,
        }
        .encode_length_delimited(&mut self.output)?;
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
        if key & 7 == 2 {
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
