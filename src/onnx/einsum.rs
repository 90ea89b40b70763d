//! Spells an Einsum of an activation and a weight as a MatMul, with the Transposes and Reshapes that it takes.

use super::graph::Graph;
use super::ids::{NodeId, ScopeId, ValueId};
use super::node::Node;
use super::proto::{DataType, TensorProto};
use super::shape::{Dim, Shapes};

/// Stands for a leading `...` among the letters of a term.
const ELLIPSIS: u8 = b'.';

/// The letters of each term of an equation.
struct Equation {
    operands: [Vec<u8>; 2],
    result: Vec<u8>,
}

/// How an equation is one product of matrices. Each order is the `perm` of a Transpose, if one is needed.
struct MatrixProduct {
    activation_order: Option<Vec<i64>>,
    weight_order: Option<Vec<i64>>,
    result_order: Option<Vec<i64>>,
    /// The sizes of the axes that are summed over.
    summed: Vec<i64>,
    /// The sizes of the weight's other axes.
    made: Vec<i64>,
}

impl Equation {
    /// `None` unless it has two operands, no diagonal, and an ellipsis only at the start of terms.
    fn parse(text: &str) -> Option<Self> {
        let text = text.replace(' ', "").replace("...", ".");
        let (operands, result) = match text.split_once("->") {
            Some((operands, result)) => (operands, result.as_bytes().to_vec()),
            None => (text.as_str(), implied_result(&text)),
        };
        let (left, right) = operands.split_once(',')?;
        let operands = [left.as_bytes().to_vec(), right.as_bytes().to_vec()];
        let is_plain = |term: &Vec<u8>| {
            let letters = term.strip_prefix(&[ELLIPSIS]).unwrap_or(term);
            letters
                .iter()
                .all(|letter| letter.is_ascii_alphabetic() && count(letters, *letter) == 1)
        };
        let is_plain = operands.iter().all(is_plain) && is_plain(&result);
        is_plain.then_some(Self { operands, result })
    }

    /// Whether the activation is known to have size one along an axis that it shares with the weight.
    fn broadcasts(&self, weight_index: usize, activation_shape: &[Dim]) -> bool {
        let letters = self.operands[1 - weight_index].iter().rev();
        let mut axes = letters.zip(activation_shape.iter().rev());
        axes.any(|(letter, size)| {
            size.fixed() == Some(1) && self.operands[weight_index].contains(letter)
        })
    }

    /// `None` if the weight is a batch of matrices, or an axis is summed on one side alone.
    fn as_product(&self, weight_index: usize, weight_shape: &[usize]) -> Option<MatrixProduct> {
        let weight = &self.operands[weight_index];
        let activation = &self.operands[1 - weight_index];
        if weight.len() != weight_shape.len() || weight.contains(&ELLIPSIS) {
            return None;
        }
        let summed = shared(activation, weight);
        let kept = shared(&self.result, activation);
        let made = shared(&self.result, weight);
        let sizes = |letters: &[u8]| -> Option<Vec<i64>> {
            letters
                .iter()
                .map(|letter| Some(weight_shape[position(weight, *letter)?] as i64))
                .collect()
        };
        let product = MatrixProduct {
            activation_order: order(activation, &[&kept[..], &summed].concat())?,
            weight_order: order(weight, &[&summed[..], &made].concat())?,
            result_order: order(&[&kept[..], &made].concat(), &self.result)?,
            summed: sizes(&summed)?,
            made: sizes(&made)?,
        };
        // An axis of size one would broadcast.
        let is_matrix = !summed.is_empty() && !made.is_empty() && !product.summed.contains(&1);
        is_matrix.then_some(product)
    }
}

/// Any ellipsis, and then the letters that occur once, in order.
fn implied_result(operands: &str) -> Vec<u8> {
    let all = operands.as_bytes();
    let mut result = all.to_vec();
    result.retain(|letter| *letter == ELLIPSIS || (*letter != b',' && count(all, *letter) == 1));
    result.sort_unstable();
    result.dedup();
    result
}

fn count(letters: &[u8], wanted: u8) -> usize {
    letters.iter().filter(|letter| **letter == wanted).count()
}

fn position(letters: &[u8], wanted: u8) -> Option<usize> {
    letters.iter().position(|letter| *letter == wanted)
}

/// The letters of `term` that `other` has too.
fn shared(term: &[u8], other: &[u8]) -> Vec<u8> {
    term.iter()
        .copied()
        .filter(|letter| other.contains(letter))
        .collect()
}

/// The `perm` that turns one term into another, if they differ. The outer `None` says that there is none.
fn order(from: &[u8], to: &[u8]) -> Option<Option<Vec<i64>>> {
    if from == to {
        return Some(None);
    }
    let is_permutation = from.len() == to.len() && from.iter().all(|letter| to.contains(letter));
    if !is_permutation || from.contains(&ELLIPSIS) {
        return None;
    }
    let axes = to
        .iter()
        .map(|letter| Some(position(from, *letter)? as i64));
    Some(Some(axes.collect::<Option<_>>()?))
}

impl Graph {
    /// Returns whether the node is now a MatMul, which keeps its label. It takes a weight of `min_elements` or more.
    pub fn lower_einsum(&mut self, id: NodeId, shapes: &Shapes, min_elements: usize) -> bool {
        self.try_lower_einsum(id, shapes, min_elements).is_some()
    }

    fn try_lower_einsum(&mut self, id: NodeId, shapes: &Shapes, min_elements: usize) -> Option<()> {
        let node = &self[id];
        let equation = Equation::parse(str::from_utf8(node.text("equation")?).ok()?)?;
        let operands = [node.input(0)?, node.input(1)?];
        let output = node.output(0)?;
        let (weight_index, weight) = match operands.map(|operand| self.weight(operand)) {
            [None, Some(weight)] => (1, weight),
            [Some(weight), None] => (0, weight),
            _ => return None,
        };
        if !weight.element.widens_to_float() || weight.tensor(self).element_count() < min_elements {
            return None;
        }
        let product = equation.as_product(weight_index, &weight.shape(self))?;

        let activation_shape = shapes.of(operands[1 - weight_index]).unwrap_or_default();
        if equation.broadcasts(weight_index, activation_shape) {
            return None;
        }

        if self[id].name().is_empty() {
            let label = self.label(id).to_owned();
            self[id].name = Some(self.node_names.fresh(&label).into());
        }
        let mut builder = EinsumBuilder {
            scope: self[id].scope,
            name: format!("{}_product", self[output].name),
            element: weight.element,
            graph: self,
        };
        let rows = builder.rows(operands[1 - weight_index], &product);
        let matrix = builder.matrix(operands[weight_index], &product);
        let flat = builder.make_matmul(id, [rows, matrix]);
        let result = builder.result(flat, &product);
        let last = self[result].producer?;
        self[last].outputs = vec![Some(output)];
        self[output].producer = Some(last);
        self[result].producer = None;
        Some(())
    }
}

struct EinsumBuilder<'a> {
    graph: &'a mut Graph,
    scope: ScopeId,
    name: String,
    element: DataType,
}

impl EinsumBuilder<'_> {
    fn rows(&mut self, activation: ValueId, product: &MatrixProduct) -> ValueId {
        let mut ordered = self.transpose(activation, product.activation_order.as_deref());
        // An Einsum broadcasts an axis of size one. A MatMul would refuse it, but a Reshape might mix up the rows.
        if product.summed.len() > 1 {
            let sizes = self.ints(&product.summed);
            ordered = self.emit(Node::new("Expand", [ordered, sizes]), self.element);
        }
        self.reshape_last_axes(
            ordered,
            product.summed.len(),
            &[product.summed.iter().product()],
        )
    }

    fn matrix(&mut self, weight: ValueId, product: &MatrixProduct) -> ValueId {
        let ordered = self.transpose(weight, product.weight_order.as_deref());
        if product.summed.len() + product.made.len() == 2 {
            return ordered;
        }
        let shape = self.ints(&[
            product.summed.iter().product(),
            product.made.iter().product(),
        ]);
        self.emit(Node::new("Reshape", [ordered, shape]), self.element)
    }

    fn make_matmul(&mut self, einsum: NodeId, operands: [ValueId; 2]) -> ValueId {
        let flat = self.graph.add_value(self.scope, &self.name, self.element);
        self.graph[flat].producer = Some(einsum);
        let node = &mut self.graph[einsum];
        node.set_op_type("MatMul");
        node.take_attribute("equation");
        node.inputs = operands.map(Some).to_vec();
        node.outputs = vec![Some(flat)];
        flat
    }

    fn result(&mut self, flat: ValueId, product: &MatrixProduct) -> ValueId {
        let unflattened = self.reshape_last_axes(flat, 1, &product.made);
        self.transpose(unflattened, product.result_order.as_deref())
    }

    fn transpose(&mut self, value: ValueId, order: Option<&[i64]>) -> ValueId {
        match order {
            Some(order) => self.emit(Node::transpose(value, order), self.element),
            None => value,
        }
    }

    fn reshape_last_axes(&mut self, value: ValueId, axis_count: usize, sizes: &[i64]) -> ValueId {
        if axis_count == 1 && sizes.len() == 1 {
            return value;
        }
        let shape = self.emit(Node::new("Shape", [value]), DataType::Int64);
        let (start, end) = (self.ints(&[0]), self.ints(&[-(axis_count as i64)]));
        let leading = self.emit(Node::new("Slice", [shape, start, end]), DataType::Int64);
        let last = self.ints(sizes);
        let new_shape = self.emit(
            Node::new("Concat", [leading, last]).with_int("axis", 0),
            DataType::Int64,
        );
        self.emit(Node::new("Reshape", [value, new_shape]), self.element)
    }

    fn ints(&mut self, values: &[i64]) -> ValueId {
        self.graph
            .add_initializer(self.scope, &self.name, TensorProto::from_ints(values))
    }

    fn emit(&mut self, node: Node, element: DataType) -> ValueId {
        self.graph.emit(self.scope, node, &self.name, element)
    }
}
