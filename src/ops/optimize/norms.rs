//! Finds layer norms and RMS norms that are spelled out.

use super::fusion::{FusedOperator, Fusion, Match};
use crate::onnx::{DataType, Graph, Node, NodeId, Shapes, Type, Uses, ValueId};

const LAYER_NORM: FusedOperator = FusedOperator {
    name: "LayerNormalization",
    opset: 17,
};
const RMS_NORM: FusedOperator = FusedOperator {
    name: "RMSNormalization",
    opset: 23,
};

struct NormFinder<'a> {
    graph: &'a Graph,
    uses: Uses,
    shapes: Shapes,
}

/// The mean of a square, with an epsilon, under a root.
struct Spread<'a> {
    root: ValueId,
    /// Whether `root` is the reciprocal of the root.
    is_inverse: bool,
    epsilon: f32,
    mean: &'a Node,
    squared: ValueId,
}

/// A value less its mean.
struct Centring<'a> {
    input: ValueId,
    mean: &'a Node,
}

pub fn find(graph: &Graph) -> Vec<Match> {
    let finder = NormFinder {
        graph,
        uses: graph.uses(),
        shapes: graph.shapes(),
    };
    let mut matches = Vec::new();
    for anchor in graph.node_ids() {
        if let Some(spread) = finder.spread_at(anchor) {
            let centring = finder.centring(spread.squared);
            let operator = if centring.is_some() {
                LAYER_NORM
            } else {
                RMS_NORM
            };
            matches.push(Match {
                operator,
                anchor,
                fusion: finder.fusion(operator, &spread, centring),
            });
        }
    }
    matches
}

impl<'a> NormFinder<'a> {
    fn spread_at(&self, anchor: NodeId) -> Option<Spread<'a>> {
        let graph = self.graph;
        let node = &graph[anchor];
        let is_inverse = match (node.standard_op(), self.exponent(node)) {
            ("Sqrt", _) | ("Pow", Some(0.5)) => false,
            ("Pow", Some(-0.5)) => true,
            _ => return None,
        };
        let sum = graph.producer_of_kind(node.input(0)?, "Add")?;
        let (variance, epsilon) = match graph.scalar(sum.input(1)?) {
            Some(epsilon) => (sum.input(0)?, epsilon),
            None => (sum.input(1)?, graph.scalar(sum.input(0)?)?),
        };
        let mean = graph.producer_of_kind(variance, "ReduceMean")?;
        let square = graph.producer(mean.input(0)?)?;
        let is_square = match square.standard_op() {
            "Pow" => self.exponent(square) == Some(2.0),
            "Mul" => square.input(0) == square.input(1),
            _ => false,
        };
        is_square.then_some(Spread {
            root: node.output(0)?,
            is_inverse,
            epsilon,
            mean,
            squared: square.input(0)?,
        })
    }

    fn exponent(&self, power: &Node) -> Option<f32> {
        self.graph.scalar(power.input(1)?)
    }

    fn centring(&self, value: ValueId) -> Option<Centring<'a>> {
        let difference = self.graph.producer_of_kind(value, "Sub")?;
        let input = difference.input(0)?;
        let mean = self
            .graph
            .producer_of_kind(difference.input(1)?, "ReduceMean")?;
        (mean.input(0) == Some(input)).then_some(Centring { input, mean })
    }

    fn fusion(
        &self,
        operator: FusedOperator,
        spread: &Spread,
        centring: Option<Centring>,
    ) -> Result<Fusion, &'static str> {
        let input = centring
            .as_ref()
            .map_or(spread.squared, |centring| centring.input);
        if self.graph[input].ty != Type::FLOAT {
            return Err("it is not in float32");
        }
        let mut means = [spread.mean]
            .into_iter()
            .chain(centring.as_ref().map(|centring| centring.mean));
        if !means.all(|mean| self.is_over_last_axis(mean, input)) {
            return Err("its mean is not over the last axis alone");
        }
        // Some exporters subtract the mean twice, once for the variance and once for the result.
        let is_dividend = |value: ValueId| match (&centring, self.centring(value)) {
            (Some(_), Some(other)) => {
                other.input == input && self.is_over_last_axis(other.mean, input)
            }
            _ => value == spread.squared,
        };
        let mut output = self
            .quotient(spread.root, spread.is_inverse, &is_dividend)
            .ok_or("its root does not divide the value that it was taken from")?;

        let width = self
            .shapes
            .of(input)
            .and_then(|shape| shape.last()?.fixed());
        let mut inputs = vec![Some(input), None];
        if let Some((gain, scaled)) = self.vector_after(output, "Mul", width) {
            inputs[1] = Some(gain);
            output = scaled;
        }
        let width = width.or_else(|| self.graph.constant(inputs[1]?)?.dims.last().copied());
        let width = width.ok_or("it has no gain, and its width is not known")?;
        if centring.is_some()
            && let Some((bias, shifted)) = self.vector_after(output, "Add", Some(width))
        {
            inputs.push(Some(bias));
            output = shifted;
        }
        let missing_gain = inputs[1].is_none().then_some(width as usize);
        let mut node = Node::new(operator.name, inputs).with_int("axis", -1);
        node.set_float("epsilon", spread.epsilon);
        Ok(Fusion {
            node,
            output,
            missing_gain,
        })
    }

    fn is_over_last_axis(&self, mean: &Node, input: ValueId) -> bool {
        let axes = match mean.input(1) {
            Some(axes) => self.shapes.ints(axes),
            None => mean.ints("axes").map(<[i64]>::to_vec),
        };
        let rank = self.shapes.of(input).map(|shape| shape.len() as i64);
        let is_last =
            matches!(axes.as_deref(), Some(&[axis]) if axis == -1 || Some(axis + 1) == rank);
        is_last && mean.int("keepdims") != Some(0)
    }

    /// The result of dividing by a root, or of multiplying by its reciprocal.
    fn quotient(
        &self,
        root: ValueId,
        is_inverse: bool,
        is_dividend: &dyn Fn(ValueId) -> bool,
    ) -> Option<ValueId> {
        let (reader, index) = self.uses.sole_reader(root)?;
        let node = &self.graph[reader];
        let result = node.output(0)?;
        let other = node.input(1 - index.min(1));
        let is_other_one = other.and_then(|other| self.graph.scalar(other)) == Some(1.0);
        match (node.standard_op(), index, is_inverse) {
            ("Reciprocal", _, false) => self.quotient(result, true, is_dividend),
            ("Div", 1, false) if is_other_one => self.quotient(result, true, is_dividend),
            ("Div", 1, false) | ("Mul", _, true) => is_dividend(other?).then_some(result),
            _ => None,
        }
    }

    /// If only an `op` with a constant vector reads `value`: that vector, and the result.
    fn vector_after(
        &self,
        value: ValueId,
        op: &str,
        width: Option<i64>,
    ) -> Option<(ValueId, ValueId)> {
        let (reader, index) = self.uses.sole_reader(value)?;
        let node = &self.graph[reader];
        let vector = node.input(1 - index.min(1))?;
        let tensor = self.graph.constant(vector)?;
        let fits = match (&tensor.dims[..], width) {
            ([length], Some(width)) => *length == width,
            ([length], None) => *length > 1,
            _ => false,
        };
        let is_same_scope = node.scope == self.graph[value].scope;
        (node.standard_op() == op && fits && is_same_scope && tensor.element() == DataType::Float)
            .then_some((vector, node.output(0)?))
    }
}
