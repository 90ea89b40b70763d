//! Makes new tensors: as expressions where they are quick to derive, and stored where they are not.

use std::ops::Range;

use anyhow::{Context, Result};
use prost::Message;
use rayon::ThreadPool;
use rayon::prelude::*;

use super::function::{BlockFormat, Function};
use super::matrix::{Matrix, MatrixView, OpenTensor};
use super::reader::{Call, TensorReader};
use super::storage::TensorStorage;
use crate::digest::Digest;
use crate::kernels::Region;
use crate::kernels::nbits::Packed;
use crate::onnx::{
    DataType, Expression, INLINE_BYTES, PIECE_BYTES, Piece, TensorProto, map_tensors,
};

#[derive(Clone, Copy)]
pub struct Evaluator<'a> {
    pub(super) storage: &'a dyn TensorStorage,
    /// All arithmetic runs here, whichever thread asks for it.
    pub pool: &'a ThreadPool,
}

/// Identifies a tensor's type, shape and values, whatever its name.
pub fn tensor_digest(tensor: &TensorProto) -> Digest {
    Digest::of(&without_name(tensor).encode_to_vec())
}

pub(super) fn without_name(tensor: &TensorProto) -> TensorProto {
    TensorProto {
        dims: tensor.dims.clone(),
        data_type: tensor.data_type,
        raw_data: tensor.raw_data.clone(),
        pieces: tensor.pieces.clone(),
        expression: tensor.expression.clone(),
        ..TensorProto::default()
    }
}

fn is_inline(tensor: &TensorProto) -> bool {
    tensor.byte_length() <= INLINE_BYTES as u64
}

impl<'a> Evaluator<'a> {
    pub fn new(storage: &'a dyn TensorStorage, pool: &'a ThreadPool) -> Self {
        Self { storage, pool }
    }

    /// The results of `function`. Those that are small enough to stay in the graph are computed now,
    /// and the others are expressions, for which nothing is read.
    pub fn derive(
        &self,
        function: &Function,
        operands: &[&TensorProto],
    ) -> Result<Vec<TensorProto>> {
        let mut results = function.results(operands[0]);
        let operands: Vec<TensorProto> = operands.iter().copied().map(without_name).collect();
        if results.iter().any(is_inline) {
            self.compute_inline(function, &operands, &mut results)?;
        }
        for (index, result) in results.iter_mut().enumerate() {
            if !is_inline(result) {
                result.expression = Some(Box::new(Expression {
                    function: function.encode()?,
                    operands: operands.clone(),
                    result: index as u32,
                    length: result.byte_length(),
                }));
            }
        }
        Ok(results)
    }

    fn compute_inline(
        &self,
        function: &Function,
        operands: &[TensorProto],
        results: &mut [TensorProto],
    ) -> Result<()> {
        for result in results.iter_mut().filter(|result| is_inline(result)) {
            result.raw_data = Some(Vec::with_capacity(result.byte_length() as usize));
        }
        let reader = TensorReader::new(self.storage);
        for part in function.parts(&operands[0]) {
            let part_bytes = function.evaluate(&reader, operands, &part, Vec::new())?;
            for (result, bytes) in results.iter_mut().zip(part_bytes) {
                if let Some(inline) = &mut result.raw_data {
                    inline.extend(bytes);
                }
            }
        }
        Ok(())
    }

    /// A tensor with these bytes.
    pub fn store(&self, element: DataType, shape: &[usize], bytes: &[u8]) -> Result<TensorProto> {
        let mut tensor = TensorProto::outline(element, shape);
        if is_inline(&tensor) {
            tensor.raw_data = Some(bytes.to_vec());
            return Ok(tensor);
        }
        for chunk in bytes.chunks(PIECE_BYTES) {
            tensor.pieces.push(self.put(chunk)?);
        }
        Ok(tensor)
    }

    pub fn store_floats(&self, shape: &[usize], values: &[f32]) -> Result<TensorProto> {
        self.store(DataType::Float, shape, &DataType::Float.encode(values))
    }

    /// The results of [`Function::Blocks`], with codes that `quantize` chooses. It gets the numbers of
    /// some columns, and all their values, row by row. Such methods are slow, so the results are stored.
    pub fn store_blocks(
        &self,
        blocks: BlockFormat,
        weight: &TensorProto,
        quantize: impl Fn(Range<usize>, &[f32]) -> Option<Packed> + Sync,
    ) -> Result<Vec<TensorProto>> {
        let quantize_strip = |strip: Region| {
            let values = self.read_region(weight, blocks.view, &strip)?;
            blocks.result_bytes(quantize(strip.columns, &values))
        };
        let strips: Vec<Vec<Vec<u8>>> = self.pool.install(|| {
            let strips = blocks.narrow_strips().into_par_iter();
            strips.map(quantize_strip).collect::<Result<_>>()
        })?;
        let mut results = blocks.results(blocks.view.columns);
        for strip in strips {
            for (result, bytes) in results.iter_mut().zip(strip) {
                if is_inline(result) {
                    result.raw_data.get_or_insert_default().extend(bytes);
                } else {
                    result.pieces.push(self.put(&bytes)?);
                }
            }
        }
        Ok(results)
    }

    /// The tensors that were remembered under `key` and their note, if they are still in the cache.
    pub fn recall_tensors(&self, key: Digest) -> Option<(Vec<TensorProto>, u8)> {
        let answer = self.storage.recall(key)?;
        let (note, mut rest) = answer.split_first()?;
        let mut tensors = Vec::new();
        while !rest.is_empty() {
            tensors.push(TensorProto::decode_length_delimited(&mut rest).ok()?);
        }
        Some((tensors, *note))
    }

    /// `key` must cover all that decides these stored tensors. `note` means whatever the caller likes.
    pub fn remember_tensors(&self, key: Digest, tensors: &[TensorProto], note: u8) -> Result<()> {
        let mut answer = vec![note];
        let mut pieces = Vec::new();
        for tensor in tensors {
            tensor.encode_length_delimited(&mut answer)?;
            tensor.collect_pieces(&mut pieces);
        }
        self.storage.remember(key, &answer, &pieces)
    }

    /// Fills `target` with a tensor's bytes from `offset` on.
    pub fn read_bytes(&self, tensor: &TensorProto, offset: u64, target: &mut [u8]) -> Result<()> {
        TensorReader::new(self.storage)
            .open(tensor)?
            .read(offset, target)
    }

    /// All values of a tensor whose type widens to float32.
    pub fn read_floats(&self, tensor: &TensorProto) -> Result<Vec<f32>> {
        let view = MatrixView::new(tensor, 1);
        self.read_region(tensor, view, &view.whole())
    }

    /// The values of a region of a matrix, row by row.
    pub fn read_region(
        &self,
        tensor: &TensorProto,
        view: MatrixView,
        region: &Region,
    ) -> Result<Vec<f32>> {
        let reader = TensorReader::new(self.storage);
        Matrix::open(&reader, tensor, view)?.read(region)
    }

    /// The digest that an encoded model would have if each of its expressions were stored. Two models
    /// with the same bytes have the same one, however their tensors came about.
    pub fn evaluated_digest(&self, model: &[u8]) -> Result<Digest> {
        let key = Digest::of_json(&("evaluated digest", Digest::of(model)))?;
        if let Some(answer) = self.storage.recall(key) {
            return Digest::from_slice(&answer).context("a cached digest has the wrong size");
        }
        let mut has_expressions = false;
        let evaluated = map_tensors(model, |tensor| {
            if let Some(expression) = tensor.expression.take() {
                tensor.pieces = self.hash_parts(&expression)?;
                has_expressions = true;
            }
            Ok(())
        })?;
        let digest = Digest::of(&evaluated);
        if has_expressions {
            self.remember_cheap(key, digest.as_bytes());
        }
        Ok(digest)
    }

    /// For an answer that only saves a read, which a cache that cannot be written may refuse.
    pub(super) fn remember_cheap(&self, key: Digest, answer: &[u8]) {
        let _ = self.storage.remember(key, answer, &[]);
    }

    fn hash_parts(&self, expression: &Expression) -> Result<Vec<Piece>> {
        let call = Call::of(expression)?;
        let hash_part = |index: usize| {
            let part = TensorReader::new(self.storage).evaluate(&call, index)?;
            let bytes = &part[expression.result as usize];
            Ok(Piece::new(Digest::of(bytes), bytes.len() as u64))
        };
        self.pool.install(|| {
            (0..call.parts.len())
                .into_par_iter()
                .map(hash_part)
                .collect()
        })
    }

    fn put(&self, bytes: &[u8]) -> Result<Piece> {
        Ok(Piece::new(self.storage.put(bytes)?, bytes.len() as u64))
    }
}
