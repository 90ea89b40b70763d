//! Reads any range of any tensor, evaluating expressions on the way.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use prost::Message;

use super::buffer::aligned;
use super::function::{Function, Part, narrow};
use super::matrix::{Matrix, MatrixView, OpenTensor, TensorBytes};
use super::scaled::ScaledBytes;
use super::storage::{PieceReader, TensorStorage};
use crate::digest::Digest;
use crate::kernels::Region;
use crate::onnx::{Expression, Piece, TensorProto};

const OUT_OF_RANGE: &str = "read past the end of a tensor";

/// A function with its operands. The expressions of its results all share one.
pub struct Call<'a> {
    pub id: Digest,
    pub function: Function,
    pub operands: &'a [TensorProto],
    pub parts: Vec<Part>,
}

impl<'a> Call<'a> {
    pub fn of(expression: &'a Expression) -> Result<Self> {
        let function = Function::decode(&expression.function)?;
        let source = expression.source()?;
        let mut id = blake3::Hasher::new();
        id.update(expression.function.as_bytes());
        for operand in &expression.operands {
            id.update(&operand.encode_length_delimited_to_vec());
        }
        Ok(Self {
            id: id.finalize().into(),
            parts: function.parts(source),
            function,
            operands: &expression.operands,
        })
    }
}

/// The bytes of one part in each result of a call.
pub type PartBytes = Rc<Vec<Vec<u8>>>;

/// Reads tensors on one thread.
pub struct TensorReader<'a> {
    storage: &'a dyn TensorStorage,
    /// Pieces that several expressions read, and that were therefore loaded once for all.
    loaded: &'a [u8],
    loaded_places: HashMap<&'a [u8], Range<usize>>,
    /// The part of each call that was evaluated last, with its index.
    recent: RefCell<HashMap<Digest, (usize, PartBytes)>>,
}

impl<'a> TensorReader<'a> {
    pub fn new(storage: &'a dyn TensorStorage) -> Self {
        Self {
            storage,
            loaded: &[],
            loaded_places: HashMap::new(),
            recent: RefCell::default(),
        }
    }

    /// A reader that first loads `pieces` into `buffer`, one after the other.
    pub fn with_loaded(
        storage: &'a dyn TensorStorage,
        pieces: &[&'a Piece],
        buffer: &'a mut Vec<u8>,
    ) -> Result<Self> {
        let mut reader = Self::new(storage);
        let total: u64 = pieces.iter().map(|piece| piece.length).sum();
        let buffer = aligned(buffer, total as usize);
        let mut start = 0;
        for piece in pieces {
            let end = start + piece.length as usize;
            storage.open(piece)?.read_at(0, &mut buffer[start..end])?;
            reader.loaded_places.insert(&piece.digest, start..end);
            start = end;
        }
        reader.loaded = buffer;
        Ok(reader)
    }

    pub fn loaded(&self, piece: &Piece) -> Option<&[u8]> {
        let place = self.loaded_places.get(&piece.digest[..])?;
        Some(&self.loaded[place.clone()])
    }

    /// Keeps the part, since other results of the call, or tensors derived from them, may need it next.
    pub fn evaluate(&self, call: &Call, index: usize) -> Result<PartBytes> {
        let recent = self.recent.borrow_mut().remove(&call.id);
        let bytes = match recent {
            Some((recent, bytes)) if recent == index => bytes,
            _ => Rc::new(self.evaluate_once(call, index, Vec::new())?),
        };
        self.recent
            .borrow_mut()
            .insert(call.id, (index, bytes.clone()));
        Ok(bytes)
    }

    /// `spare` is memory to use again.
    pub fn evaluate_once(&self, call: &Call, index: usize, spare: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let part = &call.parts[index];
        let results = call.function.evaluate(self, call.operands, part, spare)?;
        let lengths = results.iter().map(|result| result.len() as u64);
        ensure!(
            lengths.eq(part.lengths.iter().copied()),
            "{:?} gave another size than it forecast",
            call.function
        );
        Ok(results)
    }
}

impl OpenTensor for TensorReader<'_> {
    fn open<'a>(&'a self, tensor: &'a TensorProto) -> Result<Box<dyn TensorBytes + 'a>> {
        if let Some(bytes) = &tensor.raw_data {
            return Ok(Box::new(InlineBytes(bytes)));
        }
        let Some(expression) = &tensor.expression else {
            return Ok(Box::new(StoredBytes {
                reader: self,
                pieces: &tensor.pieces,
                runs: Runs::new(tensor.pieces.iter().map(|piece| piece.length)),
                open_piece: None,
            }));
        };
        let call = Call::of(expression)?;
        if let Function::Float16 = call.function {
            let source = &call.operands[0];
            let matrix = Matrix::open(self, source, MatrixView::new(source, 1))?;
            return Ok(Box::new(NarrowedBytes(matrix)));
        }
        if let Function::Scale { run } = call.function {
            return Ok(Box::new(ScaledBytes::open(self, call.operands, run)?));
        }
        let result = expression.result as usize;
        Ok(Box::new(DerivedBytes {
            reader: self,
            runs: Runs::new(call.parts.iter().map(|part| part.lengths[result])),
            call,
            result,
        }))
    }
}

impl PieceReader {
    /// `offset` counts from the piece's start.
    pub(super) fn read_at(&mut self, offset: u64, target: &mut [u8]) -> Result<()> {
        self.file.seek(SeekFrom::Start(self.start + offset))?;
        self.file.read_exact(target).context("cannot read a tensor")
    }
}

/// The consecutive runs, pieces or parts, that a tensor's bytes consist of.
struct Runs {
    ends: Vec<u64>,
}

/// Where a byte of a tensor lies.
struct RunPosition {
    run: usize,
    offset: usize,
    /// The bytes from there to the end of the run.
    left: usize,
}

impl Runs {
    fn new(lengths: impl Iterator<Item = u64>) -> Self {
        let mut ends = Vec::new();
        let mut end = 0;
        for length in lengths {
            end += length;
            ends.push(end);
        }
        Self { ends }
    }

    fn find(&self, offset: u64) -> Option<RunPosition> {
        let run = self.ends.partition_point(|end| *end <= offset);
        let start = if run == 0 { 0 } else { self.ends[run - 1] };
        Some(RunPosition {
            run,
            offset: (offset - start) as usize,
            left: (self.ends.get(run)? - offset) as usize,
        })
    }

    /// Calls `fill` for each stretch of `target` that lies in one run.
    fn read(
        &self,
        mut offset: u64,
        mut target: &mut [u8],
        mut fill: impl FnMut(RunPosition, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        while !target.is_empty() {
            let position = self.find(offset).context(OUT_OF_RANGE)?;
            let (head, tail) = target.split_at_mut(target.len().min(position.left));
            fill(position, head)?;
            offset += head.len() as u64;
            target = tail;
        }
        Ok(())
    }
}

struct InlineBytes<'a>(&'a [u8]);

impl TensorBytes for InlineBytes<'_> {
    fn read(&mut self, offset: u64, target: &mut [u8]) -> Result<()> {
        target.copy_from_slice(self.in_memory(offset, target.len()).context(OUT_OF_RANGE)?);
        Ok(())
    }

    fn in_memory(&self, offset: u64, length: usize) -> Option<&[u8]> {
        self.0.get(offset as usize..offset as usize + length)
    }
}

struct StoredBytes<'a> {
    reader: &'a TensorReader<'a>,
    pieces: &'a [Piece],
    runs: Runs,
    /// The piece that was read last, with its index.
    open_piece: Option<(usize, PieceReader)>,
}

impl TensorBytes for StoredBytes<'_> {
    fn read(&mut self, offset: u64, target: &mut [u8]) -> Result<()> {
        self.runs.read(offset, target, |position, target| {
            let piece = &self.pieces[position.run];
            if let Some(bytes) = self.reader.loaded(piece) {
                target.copy_from_slice(&bytes[position.offset..][..target.len()]);
                return Ok(());
            }
            let mut file = match self.open_piece.take() {
                Some((index, file)) if index == position.run => file,
                _ => self.reader.storage.open(piece)?,
            };
            file.read_at(position.offset as u64, target)?;
            self.open_piece = Some((position.run, file));
            Ok(())
        })
    }

    fn in_memory(&self, offset: u64, length: usize) -> Option<&[u8]> {
        let position = self.runs.find(offset)?;
        let piece = self.reader.loaded(&self.pieces[position.run])?;
        piece.get(position.offset..position.offset + length)
    }
}

/// Each half depends on one float alone, so any range is narrowed without evaluating a whole part.
struct NarrowedBytes<'a>(Matrix<'a>);

impl TensorBytes for NarrowedBytes<'_> {
    fn read(&mut self, offset: u64, target: &mut [u8]) -> Result<()> {
        let first = offset as usize / 2;
        let region = Region {
            rows: 0..1,
            columns: first..first + target.len() / 2,
        };
        narrow(&mut self.0, &region, target)
    }
}

struct DerivedBytes<'a> {
    reader: &'a TensorReader<'a>,
    call: Call<'a>,
    result: usize,
    runs: Runs,
}

impl TensorBytes for DerivedBytes<'_> {
    fn read(&mut self, offset: u64, target: &mut [u8]) -> Result<()> {
        self.runs.read(offset, target, |position, target| {
            let part = self.reader.evaluate(&self.call, position.run)?;
            target.copy_from_slice(&part[self.result][position.offset..][..target.len()]);
            Ok(())
        })
    }
}
