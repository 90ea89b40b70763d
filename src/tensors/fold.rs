//! Turns a formula into a stored tensor.
//!
//! Unlike a `Function`, a formula cannot be evaluated a part at a time: one row of a weight norm may
//! depend on all of its source. So it is evaluated once, whole, and the result is remembered.

use anyhow::{Context, Result};

use super::arithmetic::{self, TermValues};
use super::evaluator::{Evaluator, tensor_digest, without_name};
use super::formula::{Formula, Term, TermOperation};
use super::matrix::MatrixView;
use crate::digest::Digest;
use crate::kernels::Region;
use crate::onnx::TensorProto;

/// Raise this, and the versions of the ops, whenever a formula's bytes change.
const VERSION: u32 = 1;

impl Evaluator<'_> {
    /// The result of `formula`, whose reads are numbered as `stored` is.
    pub fn fold(&self, formula: &Formula, stored: &[&TensorProto]) -> Result<TensorProto> {
        if let Some(tensor) = only_reshaped(formula, stored) {
            return Ok(tensor);
        }
        let digests: Vec<Digest> = stored.iter().copied().map(tensor_digest).collect();
        let element = i32::from(formula.element);
        let key = Digest::of_json(&("fold", VERSION, &formula.terms, element, digests))?;
        if let Some((mut found, _)) = self.recall_tensors(key)
            && let Some(tensor) = found.pop()
        {
            return Ok(tensor);
        }

        let result = formula.terms.last().context("a formula has no terms")?;
        let mut values = self.evaluate_terms(&formula.terms, stored)?;
        // CPUs differ in the sign and payload of the NaN that they compute.
        for value in values.iter_mut().filter(|value| value.is_nan()) {
            *value = f32::NAN;
        }
        let bytes = formula.element.encode(&values);
        drop(values);
        let tensor = self.store(formula.element, &result.shape, &bytes)?;
        if !tensor.pieces.is_empty() {
            self.remember_tensors(key, std::slice::from_ref(&tensor), 0)?;
        }
        Ok(tensor)
    }

    /// The values of the last term. Those of the others are freed after their last reader.
    fn evaluate_terms(&self, terms: &[Term], stored: &[&TensorProto]) -> Result<Vec<f32>> {
        let mut last_readers = vec![0; terms.len()];
        for (index, term) in terms.iter().enumerate() {
            for operand in &term.operands {
                last_readers[*operand] = index;
            }
        }
        let mut results: Vec<Vec<f32>> = Vec::new();
        for (index, term) in terms.iter().enumerate() {
            let mut operands = Vec::new();
            for operand in &term.operands {
                operands.push(TermValues {
                    shape: &terms[*operand].shape,
                    values: &results[*operand],
                });
            }
            let values = self.evaluate_term(term, &operands, stored)?;
            results.push(values);
            for operand in &term.operands {
                if last_readers[*operand] == index {
                    results[*operand] = Vec::new();
                }
            }
        }
        Ok(results.pop().unwrap_or_default())
    }

    fn evaluate_term(
        &self,
        term: &Term,
        operands: &[TermValues],
        stored: &[&TensorProto],
    ) -> Result<Vec<f32>> {
        let shape = &term.shape;
        Ok(match &term.operation {
            TermOperation::Read { tensor, first } => {
                self.read_run(stored[*tensor], *first, term.element_count())?
            }
            TermOperation::Literal(bits) => bits.iter().copied().map(f32::from_bits).collect(),
            TermOperation::Reshape => operands[0].values.to_vec(),
            TermOperation::Strided { first, strides } => {
                arithmetic::strided(operands[0].values, shape, *first, strides)
            }
            TermOperation::Concat { axis } => arithmetic::concat(operands, *axis),
            TermOperation::Gather { axis } => {
                arithmetic::gather(operands[0], operands[1].values, *axis)?
            }
            TermOperation::Unary(operation) => arithmetic::unary(*operation, operands[0].values),
            TermOperation::Binary(operation) => {
                arithmetic::binary(*operation, operands[0], operands[1], shape)
            }
            TermOperation::Reduce(operation) => arithmetic::reduce(*operation, operands[0], shape),
            TermOperation::MatMul => arithmetic::matmul(operands[0], operands[1]),
        })
    }

    /// Consecutive elements of a float or integer tensor.
    fn read_run(&self, tensor: &TensorProto, first: usize, count: usize) -> Result<Vec<f32>> {
        if tensor.element().widens_to_float() {
            let region = Region {
                rows: 0..1,
                columns: first..first + count,
            };
            return self.read_region(tensor, MatrixView::new(tensor, 1), &region);
        }
        let mut bytes = vec![0; tensor.byte_length() as usize];
        self.read_bytes(tensor, 0, &mut bytes)?;
        let integers = TensorProto::inline(tensor.element(), &tensor.shape(), bytes).small_ints();
        let integers = integers.context("it is computed from integers that are too large")?;
        let run = &integers[first..first + count];
        Ok(run.iter().map(|integer| *integer as f32).collect())
    }
}

/// A stored tensor under other dimensions, if that is all that the formula asks for.
fn only_reshaped(formula: &Formula, stored: &[&TensorProto]) -> Option<TensorProto> {
    let ([term], [source]) = (&formula.terms[..], stored) else {
        return None;
    };
    if source.element() != formula.element || source.element_count() != term.element_count() {
        return None;
    }
    Some(without_name(source).reshaped(&term.shape))
}
