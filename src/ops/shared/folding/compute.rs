//! The terms of operators that do arithmetic.

use super::terms::TermId;
use super::translator::{Translator, single_value};
use crate::onnx::{DataType, Node, TensorProto, ValueId, distinct_positions};
use crate::tensors::BinaryOperation::{self, Add, Div, Max, Min, Mul, Sub};
use crate::tensors::UnaryOperation::{self, Abs, Neg, Reciprocal, Round, Sqrt};

/// The largest inner size of a product that is taken for a low-rank update.
const MAX_UPDATE_RANK: usize = 256;

impl Translator<'_> {
    pub fn computed(&mut self, node: &Node, result: ValueId) -> Option<TermId> {
        match node.standard_op() {
            "Cast" | "CastLike" => self.cast(node, result),
            "Abs" => self.unary(Abs, node),
            "Neg" => self.unary(Neg, node),
            "Reciprocal" => self.unary(Reciprocal, node),
            "Round" => self.unary(Round, node),
            "Sqrt" => self.unary(Sqrt, node),
            "Add" | "Sub" | "Mul" | "Div" if node.inputs.len() != 2 => None,
            "Add" | "Sum" => self.combine(Add, node),
            "Sub" => self.combine(Sub, node),
            "Mul" => self.combine(Mul, node),
            "Div" => self.combine(Div, node),
            "Max" => self.combine(Max, node),
            "Min" => self.combine(Min, node),
            "Pow" => self.power(node),
            "Clip" => self.clip(node),
            "LpNormalization" => self.normalize(node),
            "MatMul" => self.low_rank_product(node),
            "DequantizeLinear" => self.dequantize(node),
            op if op.starts_with("Reduce") => {
                let data = self.operand(node, 0)?;
                let reduced = self.reduce(op, data, &self.reduced_axes(node, data)?)?;
                self.table.reshape(reduced, self.shape(result)?)
            }
            _ => None,
        }
    }

    /// Only a Cast rounds to a narrow type. Other arithmetic on halves is float32 throughout, as it is
    /// in ONNX Runtime on a CPU.
    fn cast(&mut self, node: &Node, result: ValueId) -> Option<TermId> {
        let data = self.operand(node, 0)?;
        let from = self.graph[node.input(0)?].ty.element()?;
        let to = self.graph[result].ty.element()?;
        if from == to || to == DataType::Float {
            return Some(data);
        }
        // An exponent must stay a literal.
        if let Some([number]) = self.table.literal_values(data).as_deref() {
            let rounded = single_value(&TensorProto::scalar(to, *number))?;
            return self.table.literal(&[rounded], self.shape(result)?);
        }
        match to {
            DataType::Float16 => self.table.unary(UnaryOperation::RoundToFloat16, data),
            _ => self.table.unary(UnaryOperation::RoundToBfloat16, data),
        }
    }

    fn unary(&mut self, operation: UnaryOperation, node: &Node) -> Option<TermId> {
        let data = self.operand(node, 0)?;
        self.table.unary(operation, data)
    }

    fn combine(&mut self, operation: BinaryOperation, node: &Node) -> Option<TermId> {
        let mut result = self.operand(node, 0)?;
        for index in 1..node.inputs.len() {
            let next = self.operand(node, index)?;
            result = self.table.binary(operation, result, next)?;
        }
        Some(result)
    }

    /// Other exponents would need `powf`, whose last bit differs between systems.
    fn power(&mut self, node: &Node) -> Option<TermId> {
        let base = self.operand(node, 0)?;
        let exponent = self.operand(node, 1)?;
        let [number] = self.table.literal_values(exponent)?[..] else {
            return None;
        };
        if self.table.shape(exponent).len() > self.table.shape(base).len() {
            return None;
        }
        let power = match number.abs() {
            0.5 => self.table.unary(Sqrt, base)?,
            1.0 => base,
            2.0 => self.table.binary(Mul, base, base)?,
            _ => return None,
        };
        if number < 0.0 {
            return self.table.unary(Reciprocal, power);
        }
        Some(power)
    }

    pub fn clip(&mut self, node: &Node) -> Option<TermId> {
        let mut result = self.operand(node, 0)?;
        for (operation, attribute, input) in [(Max, "min", 1), (Min, "max", 2)] {
            let bound = match node.float(attribute) {
                Some(bound) => self.table.number(bound)?,
                None if node.input(input).is_some() => self.operand(node, input)?,
                None => continue,
            };
            let bound = self.table.reshape(bound, Vec::new())?;
            result = self.table.binary(operation, result, bound)?;
        }
        Some(result)
    }

    fn reduced_axes(&self, node: &Node, data: TermId) -> Option<Vec<usize>> {
        let rank = self.table.shape(data).len();
        let axes = self.list(node, "axes", 1)?;
        if !axes.is_empty() {
            return distinct_positions(&axes, rank);
        }
        // Runtimes disagree on whether a reduction over no axes still squares its input.
        if node.is_set("noop_with_empty_axes") {
            return None;
        }
        Some((0..rank).collect())
    }

    fn reduce(&mut self, op: &str, data: TermId, axes: &[usize]) -> Option<TermId> {
        match op {
            "ReduceSum" => self.table.reduce(Add, data, axes),
            "ReduceMax" => self.table.reduce(Max, data, axes),
            "ReduceMin" => self.table.reduce(Min, data, axes),
            "ReduceL1" => {
                let magnitudes = self.table.unary(Abs, data)?;
                self.table.reduce(Add, magnitudes, axes)
            }
            "ReduceSumSquare" => {
                let squares = self.table.binary(Mul, data, data)?;
                self.table.reduce(Add, squares, axes)
            }
            "ReduceL2" => {
                let sums = self.reduce("ReduceSumSquare", data, axes)?;
                self.table.unary(Sqrt, sums)
            }
            "ReduceMean" => {
                let sums = self.table.reduce(Add, data, axes)?;
                let count = self.table.element_count(data) / self.table.element_count(sums);
                let count = self.table.number(count as f32)?;
                self.table.binary(Div, sums, count)
            }
            _ => None,
        }
    }

    fn normalize(&mut self, node: &Node) -> Option<TermId> {
        let data = self.operand(node, 0)?;
        let axis = self.axis(data, node.int("axis").unwrap_or(-1))?;
        let norms = match node.int("p").unwrap_or(2) {
            1 => self.reduce("ReduceL1", data, &[axis])?,
            2 => self.reduce("ReduceL2", data, &[axis])?,
            _ => return None,
        };
        // A vector of zeros stays one.
        let floor = self.table.number(f32::MIN_POSITIVE)?;
        let norms = self.table.binary(Max, norms, floor)?;
        self.table.binary(Div, data, norms)
    }

    /// The two factors of a LoRA update. Any other product of constants is a layer with a constant
    /// input, whose weight is converted as such.
    fn low_rank_product(&mut self, node: &Node) -> Option<TermId> {
        let left = self.operand(node, 0)?;
        let right = self.operand(node, 1)?;
        let (&[rows, rank], &[_, columns]) = (self.table.shape(left), self.table.shape(right))
        else {
            return None;
        };
        if rank > MAX_UPDATE_RANK || 2 * rank > rows.min(columns) {
            return None;
        }
        self.table.matmul(left, right)
    }

    pub fn quantize(&mut self, node: &Node, element: DataType) -> Option<TermId> {
        let (lowest, highest) = code_range(element)?;
        let data = self.operand(node, 0)?;
        let scale = self.along_axis(node, 1, data)?;
        let steps = self.table.binary(Div, data, scale)?;
        let mut codes = self.table.unary(Round, steps)?;
        if node.input(2).is_some() {
            let zero_point = self.along_axis(node, 2, data)?;
            codes = self.table.binary(Add, codes, zero_point)?;
        }
        for (operation, bound) in [(Max, lowest), (Min, highest)] {
            let bound = self.table.number(bound)?;
            codes = self.table.binary(operation, codes, bound)?;
        }
        Some(codes)
    }

    /// A weight that is stored as integers is converted already, and stays as it is.
    fn dequantize(&mut self, node: &Node) -> Option<TermId> {
        if !self.codes.contains(&node.input(0)?) {
            return None;
        }
        let mut steps = self.operand(node, 0)?;
        if node.input(2).is_some() {
            let zero_point = self.along_axis(node, 2, steps)?;
            steps = self.table.binary(Sub, steps, zero_point)?;
        }
        let scale = self.along_axis(node, 1, steps)?;
        self.table.binary(Mul, steps, scale)
    }

    /// A scale or zero point, in a shape that broadcasts over `data`.
    fn along_axis(&mut self, node: &Node, input: usize, data: TermId) -> Option<TermId> {
        if node.int("block_size").unwrap_or(0) != 0 {
            return None;
        }
        let parameter = self.operand(node, input)?;
        if self.table.element_count(parameter) == 1 {
            return self.table.reshape(parameter, Vec::new());
        }
        let axis = self.axis(data, node.int("axis").unwrap_or(1))?;
        let mut shape = vec![1; self.table.shape(data).len()];
        shape[axis] = self.table.shape(data)[axis];
        self.table.reshape(parameter, shape)
    }
}

fn code_range(element: DataType) -> Option<(f32, f32)> {
    match element {
        DataType::Int4 => Some((-8.0, 7.0)),
        DataType::Uint4 => Some((0.0, 15.0)),
        DataType::Int8 => Some((-128.0, 127.0)),
        DataType::Uint8 => Some((0.0, 255.0)),
        DataType::Int16 => Some((-32768.0, 32767.0)),
        DataType::Uint16 => Some((0.0, 65535.0)),
        _ => None,
    }
}
