//! The terms of all constant expressions of a graph. Equal terms are one, however the graph spelled
//! them. Each method checks its operands' shapes and gives `None` if they do not fit, so every term
//! in the table can be evaluated.

use std::collections::BTreeSet;

use indexmap::IndexSet;

use crate::onnx::{DataType, ValueId};
use crate::tensors::{
    BinaryOperation, Formula, Term, TermOperation, UnaryOperation, broadcast_strides,
};

/// Of one formula. It leaves room for a Concat of some hundred experts.
const MAX_TERMS: usize = 2048;
/// Of one computed term, which is whole in memory.
const MAX_ELEMENTS: usize = 1 << 30;
/// How many times larger than all that its formula reads a term may be.
const MAX_GROWTH: usize = 4;
/// The same for all terms together, which bounds time and memory.
const MAX_WORK: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TermId(usize);

/// In here, a read names its tensor by the number of the graph's value.
#[derive(Default)]
pub struct TermTable {
    terms: IndexSet<Term>,
    /// One for each term.
    costs: Vec<CostBounds>,
}

/// What is known of a term's formula without listing it, in elements.
#[derive(Clone, Copy)]
struct CostBounds {
    least_work: usize,
    most_read: usize,
}

/// A formula, and the constants that its reads are numbered by.
pub struct BoundFormula {
    pub formula: Formula,
    pub stored: Vec<ValueId>,
}

impl TermTable {
    pub fn shape(&self, term: TermId) -> &[usize] {
        &self.terms[term.0].shape
    }

    pub fn element_count(&self, term: TermId) -> usize {
        self.terms[term.0].element_count()
    }

    pub fn literal_values(&self, term: TermId) -> Option<Vec<f32>> {
        match &self.terms[term.0].operation {
            TermOperation::Literal(bits) => {
                Some(bits.iter().copied().map(f32::from_bits).collect())
            }
            _ => None,
        }
    }

    pub fn read(&mut self, constant: ValueId, shape: Vec<usize>) -> Option<TermId> {
        let operation = TermOperation::Read {
            tensor: constant.0,
            first: 0,
        };
        self.add(operation, &[], shape)
    }

    pub fn literal(&mut self, values: &[f32], shape: Vec<usize>) -> Option<TermId> {
        if checked_count(&shape)? != values.len() {
            return None;
        }
        let bits = values.iter().map(|value| value.to_bits()).collect();
        self.add(TermOperation::Literal(bits), &[], shape)
    }

    pub fn number(&mut self, value: f32) -> Option<TermId> {
        self.literal(&[value], Vec::new())
    }

    pub fn reshape(&mut self, operand: TermId, shape: Vec<usize>) -> Option<TermId> {
        if checked_count(&shape)? != self.element_count(operand) {
            return None;
        }
        if shape == self.shape(operand) {
            return Some(operand);
        }
        let term = self.terms[operand.0].clone();
        match term.operation {
            // These give their elements in the same order under any shape.
            TermOperation::Read { .. } | TermOperation::Literal(_) | TermOperation::Reshape => {
                Some(self.insert(Term { shape, ..term }))
            }
            _ => self.add(TermOperation::Reshape, &[operand], shape),
        }
    }

    /// See [`TermOperation::Strided`].
    pub fn strided(
        &mut self,
        mut operand: TermId,
        shape: Vec<usize>,
        mut first: usize,
        strides: Vec<isize>,
    ) -> Option<TermId> {
        let count = checked_count(&shape)?;
        let mut lowest = first;
        let mut highest = first;
        for (size, stride) in shape.iter().zip(&strides) {
            let distance = (size - 1).checked_mul(stride.unsigned_abs())?;
            if *stride < 0 {
                lowest = lowest.checked_sub(distance)?;
            } else {
                highest = highest.checked_add(distance)?;
            }
        }
        if shape.len() != strides.len() || highest >= self.element_count(operand) {
            return None;
        }
        // Many weights may be cut from one stored tensor, and each reads only its own stretch of it.
        if let TermOperation::Read { tensor, first: old } = self.terms[operand.0].operation {
            let stretch = TermOperation::Read {
                tensor,
                first: old + lowest,
            };
            operand = self.add(stretch, &[], vec![highest - lowest + 1])?;
            first -= lowest;
        }
        if count == self.element_count(operand) && keeps_order(&shape, &strides) {
            return self.reshape(operand, shape);
        }
        self.add(TermOperation::Strided { first, strides }, &[operand], shape)
    }

    pub fn expand(&mut self, operand: TermId, shape: Vec<usize>) -> Option<TermId> {
        if broadcast(self.shape(operand), &shape)? != shape {
            return None;
        }
        let strides = broadcast_strides(self.shape(operand), shape.len());
        self.strided(operand, shape, 0, strides)
    }

    pub fn concat(&mut self, parts: &[TermId], axis: usize) -> Option<TermId> {
        let mut shape = self.shape(*parts.first()?).to_vec();
        let mut total: usize = 0;
        for part in parts {
            let size = *self.shape(*part).get(axis)?;
            *shape.get_mut(axis)? = size;
            if self.shape(*part) != shape {
                return None;
            }
            total = total.checked_add(size)?;
        }
        shape[axis] = total;
        self.add(TermOperation::Concat { axis }, parts, shape)
    }

    pub fn gather(&mut self, data: TermId, indices: TermId, axis: usize) -> Option<TermId> {
        let (before, [_, after @ ..]) = self.shape(data).split_at_checked(axis)? else {
            return None;
        };
        let shape = [before, self.shape(indices), after].concat();
        self.add(TermOperation::Gather { axis }, &[data, indices], shape)
    }

    pub fn unary(&mut self, operation: UnaryOperation, operand: TermId) -> Option<TermId> {
        let shape = self.shape(operand).to_vec();
        self.add(TermOperation::Unary(operation), &[operand], shape)
    }

    pub fn binary(
        &mut self,
        operation: BinaryOperation,
        left: TermId,
        right: TermId,
    ) -> Option<TermId> {
        let shape = broadcast(self.shape(left), self.shape(right))?;
        self.add(TermOperation::Binary(operation), &[left, right], shape)
    }

    /// The reduced axes stay, with a size of one.
    pub fn reduce(
        &mut self,
        operation: BinaryOperation,
        operand: TermId,
        axes: &[usize],
    ) -> Option<TermId> {
        let mut shape = self.shape(operand).to_vec();
        for axis in axes {
            *shape.get_mut(*axis)? = 1;
        }
        self.add(TermOperation::Reduce(operation), &[operand], shape)
    }

    pub fn matmul(&mut self, left: TermId, right: TermId) -> Option<TermId> {
        match (self.shape(left), self.shape(right)) {
            (&[rows, inner], &[height, columns]) if inner == height => {
                self.add(TermOperation::MatMul, &[left, right], vec![rows, columns])
            }
            _ => None,
        }
    }

    /// All that `result` depends on, unless that is too much to evaluate.
    pub fn formula(&self, result: TermId, element: DataType) -> Option<BoundFormula> {
        // Every term of a long chain may be asked for, and this refuses each at once.
        let cost = self.costs[result.0];
        if cost.least_work > cost.most_read.saturating_mul(MAX_WORK) {
            return None;
        }
        let needed = self.dependencies(result)?;
        let mut stored = IndexSet::new();
        let mut terms = Vec::new();
        for index in &needed {
            let mut term = self.terms[*index].clone();
            for operand in &mut term.operands {
                *operand = needed.binary_search(operand).ok()?;
            }
            if let TermOperation::Read { tensor, .. } = &mut term.operation {
                *tensor = stored.insert_full(ValueId(*tensor)).0;
            }
            terms.push(term);
        }
        if !is_in_proportion(&terms) {
            return None;
        }
        Some(BoundFormula {
            formula: Formula { terms, element },
            stored: stored.into_iter().collect(),
        })
    }

    /// In ascending order, in which operands come before their readers.
    fn dependencies(&self, result: TermId) -> Option<Vec<usize>> {
        let mut needed = BTreeSet::new();
        let mut stack = vec![result.0];
        while let Some(index) = stack.pop() {
            if needed.insert(index) {
                stack.extend(&self.terms[index].operands);
            }
            if needed.len() > MAX_TERMS {
                return None;
            }
        }
        Some(needed.into_iter().collect())
    }

    fn add(
        &mut self,
        operation: TermOperation,
        operands: &[TermId],
        shape: Vec<usize>,
    ) -> Option<TermId> {
        let count = checked_count(&shape)?;
        if count > MAX_ELEMENTS && !operands.is_empty() {
            return None;
        }
        Some(self.insert(Term {
            operation,
            operands: operands.iter().map(|operand| operand.0).collect(),
            shape,
        }))
    }

    fn insert(&mut self, term: Term) -> TermId {
        let cost = self.cost_of(&term);
        let (index, is_new) = self.terms.insert_full(term);
        if is_new {
            self.costs.push(cost);
        }
        TermId(index)
    }

    /// Operands may share terms, so their work does not add up.
    fn cost_of(&self, term: &Term) -> CostBounds {
        let count = term.element_count();
        let mut work_before = 0;
        let mut most_read = if term.operands.is_empty() { count } else { 0 };
        for operand in &term.operands {
            let cost = self.costs[*operand];
            work_before = work_before.max(cost.least_work);
            most_read = most_read.saturating_add(cost.most_read);
        }
        CostBounds {
            least_work: work_before.saturating_add(count),
            most_read,
        }
    }
}

/// The number of elements, unless it is zero or overflows.
fn checked_count(shape: &[usize]) -> Option<usize> {
    let mut count: usize = 1;
    for size in shape {
        count = count.checked_mul(*size)?;
    }
    if count == 0 { None } else { Some(count) }
}

/// Whether the strides walk over consecutive elements.
fn keeps_order(shape: &[usize], strides: &[isize]) -> bool {
    let mut expected = 1;
    for (size, stride) in shape.iter().zip(strides).rev() {
        if *size > 1 && *stride != expected as isize {
            return false;
        }
        expected *= size;
    }
    true
}

fn broadcast(left: &[usize], right: &[usize]) -> Option<Vec<usize>> {
    if left.len() < right.len() {
        return broadcast(right, left);
    }
    let mut shape = left.to_vec();
    for (size, other) in shape.iter_mut().rev().zip(right.iter().rev()) {
        if *size == 1 {
            *size = *other;
        } else if *other != 1 && other != size {
            return None;
        }
    }
    Some(shape)
}

/// Whether the work is in proportion to what is read. A small file must not ask for gigabytes.
fn is_in_proportion(terms: &[Term]) -> bool {
    let mut read: usize = 0;
    let mut work: usize = 0;
    let mut largest = 0;
    for term in terms {
        if term.operands.is_empty() {
            read = read.saturating_add(term.element_count());
        }
        work = work.saturating_add(term.element_count());
        largest = largest.max(term.element_count());
    }
    largest <= read.saturating_mul(MAX_GROWTH) && work <= read.saturating_mul(MAX_WORK)
}
