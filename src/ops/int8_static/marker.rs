//! Chooses the activations and constants to quantize, node by node, as ONNX Runtime's QDQ quantizer does.
//!
//! The methods that mark a node or an activation return whether it is now quantized.

use std::collections::{BTreeMap, HashSet};

use super::marks::{MarkedBias, QdqMarks, ScaleSource};
use super::options::Int8Static;
use super::protect::ProtectedValues;
use crate::analysis::operators::QdqRule;
use crate::analysis::roles::is_matrix;
use crate::onnx::{Graph, Node, NodeId, ScopeId, Slot, Type, Uses, ValueId};
use crate::ops::shared::codes::{Granularity, Int8Form, ScaleAndZeroPoint};
use crate::ops::shared::folding::ConstantValues;
use crate::ops::shared::pass::Pass;
use crate::ops::shared::products;
use crate::tensors::ValueRange;

const PROBABILITIES: ValueRange = ValueRange {
    low: 0.0,
    high: 1.0,
};

struct QdqMarker<'a> {
    pass: &'a Pass<'a>,
    graph: &'a Graph,
    options: &'a Int8Static,
    ranges: BTreeMap<ValueId, ValueRange>,
    protected: ProtectedValues,
    embeddings: HashSet<ValueId>,
    constants: ConstantValues,
    uses: Uses,
    marks: QdqMarks,
}

pub fn mark(
    pass: &mut Pass,
    options: &Int8Static,
    nodes: Vec<NodeId>,
    ranges: BTreeMap<ValueId, ValueRange>,
    protected: ProtectedValues,
) -> QdqMarks {
    let mut sturdy = Vec::new();
    for node in nodes {
        let output = pass.graph[node].output(0);
        match output.and_then(|output| protected.layers.reason_to_leave(output)) {
            Some(reason) => pass.leave_node(node, reason),
            None => sturdy.push(node),
        }
    }
    let graph = &pass.graph;
    let mut marker = QdqMarker {
        pass,
        graph,
        options,
        ranges,
        protected,
        embeddings: products::embeddings(graph, &HashSet::new()),
        constants: ConstantValues::independent_of_inputs(graph),
        uses: graph.uses(),
        marks: QdqMarks::new(graph.node_ids().count()),
    };
    for node in sturdy {
        marker.marks.is_quantized[node.0] = marker.mark_node(node);
    }
    marker.marks
}

impl QdqMarker<'_> {
    fn mark_node(&mut self, id: NodeId) -> bool {
        let node = &self.graph[id];
        let Some(rule) = self.options.rule_for(node) else {
            return false;
        };
        let (Some(input), Some(output)) = (node.input(0), node.output(0)) else {
            return false;
        };
        if rule == QdqRule::Weighted {
            return self.mark_layer(id, input, output);
        }
        if !self.may_quantize_data(node, rule, output) {
            return false;
        }
        // The runtime computes a constant expression once, in float. Only a table gains from codes.
        let is_lookup = matches!(node.standard_op(), "Gather" | "GatherElements");
        if self.constants.contains(output) && !is_lookup {
            return false;
        }
        match node.standard_op() {
            "Relu" | "Clip" => self.mark_clamp(id, input, output),
            "Where" => self.mark_where(node, output),
            "Split" | "Pad" => self.mark_split_or_pad(node, input, output),
            "Gather" | "GatherElements" => match self.constant(id, 0) {
                Some(table) => self.mark_lookup(id, table, output),
                None => self.share_scale(input, output),
            },
            // A fill value need not lie in the input's range.
            "Resize" if node.float("extrapolation_value").unwrap_or(0.0) != 0.0 => false,
            _ if rule == QdqRule::KeepsRange => self.share_scale(input, output),
            _ => {
                for index in 0..node.inputs.len() {
                    self.mark_operand(id, index);
                }
                self.mark_activation(output);
                true
            }
        }
    }

    /// Whether a node without a weight works on floats, none of which is protected.
    fn may_quantize_data(&self, node: &Node, rule: QdqRule, output: ValueId) -> bool {
        let data = if rule == QdqRule::OwnRanges || node.standard_op() == "Where" {
            &node.inputs[..]
        } else {
            &node.inputs[..1]
        };
        let mut has_floats = false;
        for &value in data.iter().flatten().chain([&output]) {
            if self.graph[value].ty != Type::FLOAT {
                continue;
            }
            if self.protected.always[value.0] || self.protected.discrete[value.0] {
                return false;
            }
            has_floats = true;
        }
        has_floats
    }

    fn mark_layer(&mut self, id: NodeId, input: ValueId, output: ValueId) -> bool {
        let weight = self.constant(id, 1);
        // A product with a matrix takes 8-bit operands even if its result stays in float, as masked scores do.
        let has_matrix = weight.is_some_and(|form| is_matrix(form.weight.tensor(self.graph)));
        if self.graph[output].ty != Type::FLOAT || (self.protected.always[output.0] && !has_matrix)
        {
            return false;
        }
        self.mark_operand(id, 0);
        self.mark_activation(output);

        let Some(Int8Form { weight, .. }) = weight else {
            self.mark_operand(id, 1);
            return true;
        };
        // A runtime fuses a layer only with a DequantizeLinear of its own subgraph. But beside a float operand,
        // ONNX Runtime tries to rewrite the weight, and fails to load if that belongs to an outer graph.
        let scope = if self.marks.activations.contains_key(&input) {
            self.graph[id].scope
        } else {
            self.graph[weight.source].scope
        };
        if weight.transposed && self.embeddings.contains(&weight.source) {
            self.mark_tied_weight(id, scope);
            return true;
        }
        let rank = weight.shape(self.graph).len();
        let granularity = match channel_axis(&self.graph[id], rank) {
            Some(axis) if self.options.per_channel && axis < rank => {
                Granularity::PerChannel { axis }
            }
            _ => Granularity::WholeTensor,
        };
        let form = Int8Form {
            weight,
            scheme: self.options.weight_scheme(),
            granularity,
        };
        self.marks.add_constant(id, 1, form, scope);
        self.mark_bias(id, input, form);
        true
    }

    /// An output layer that is tied to an embedding transposes the embedding's one copy.
    fn mark_tied_weight(&mut self, layer: NodeId, scope: ScopeId) {
        if let Some(operand) = self.graph[layer].input(1)
            && let Some(transpose) = self.graph[operand].producer
            && self.graph[transpose].standard_op() == "Transpose"
            && let Some(table) = self.constant(transpose, 0)
        {
            let stands_with_layer = self.graph[transpose].scope == scope;
            let scope = if stands_with_layer {
                scope
            } else {
                self.graph[table.weight.source].scope
            };
            self.marks.add_constant(transpose, 0, table, scope);
        }
    }

    /// A bias is added to the integer sums, so it needs their scale: one for each of the weight's.
    fn mark_bias(&mut self, layer: NodeId, input: ValueId, weight: Int8Form) {
        let Some(Int8Form { weight: bias, .. }) = self.constant(layer, 2) else {
            return;
        };
        let node = &self.graph[layer];
        let is_scaled =
            node.float("alpha").unwrap_or(1.0) != 1.0 || node.float("beta").unwrap_or(1.0) != 1.0;
        if is_scaled || bias.transposed || !self.marks.activations.contains_key(&input) {
            return;
        }
        if let Some(axis) = weight.granularity.axis() {
            let channels = weight.weight.shape(self.graph)[axis];
            if bias.shape(self.graph) != [channels] {
                return;
            }
        }
        self.marks.biases.push(MarkedBias {
            slot: Slot::Input(layer, 2),
            bias,
            input,
            weight,
        });
    }

    /// A Relu or Clip is dropped if quantizing its output clamps at least as tightly.
    fn mark_clamp(&mut self, id: NodeId, input: ValueId, output: ValueId) -> bool {
        if !self.marks.activations.contains_key(&input) {
            return false;
        }
        let is_marked = self.mark_activation(output);
        if !is_marked {
            return false;
        }
        // The input's producer will write the output, so it must stay, and nothing else may read the input.
        let producer = self.graph[input].producer;
        let can_bypass = producer.is_some_and(|producer| !self.marks.is_folded[producer.0])
            && self.uses.of(input).len() == 1
            && self.graph[input].scope == self.graph[output].scope;
        if can_bypass && self.codes_stay_within_bounds(&self.graph[id], output) {
            self.marks.activations.remove(&input);
            self.marks.is_folded[id.0] = true;
        }
        true
    }

    /// Whether the lowest and highest codes of a clamp's output lie within half a step of its bounds.
    fn codes_stay_within_bounds(&self, clamp: &Node, output: ValueId) -> bool {
        let Some(bounds) = clamp_bounds(self.graph, clamp) else {
            return false;
        };
        let ScaleAndZeroPoint { scale, zero_point } = self.marks.scales[&output];
        let (first_code, last_code) = if self.options.activation_scheme().signed {
            (-128, 127)
        } else {
            (0, 255)
        };
        let lowest = (first_code - zero_point) as f32 * scale;
        let highest = (last_code - zero_point) as f32 * scale;
        lowest >= bounds.low - scale / 2.0 && highest <= bounds.high + scale / 2.0
    }

    /// A Where is quantized only if both its branches are already.
    fn mark_where(&mut self, node: &Node, output: ValueId) -> bool {
        let (Some(first), Some(second)) = (node.input(1), node.input(2)) else {
            return false;
        };
        let activations = &self.marks.activations;
        if !activations.contains_key(&first) || !activations.contains_key(&second) {
            return false;
        }
        self.mark_activation(output)
    }

    fn mark_split_or_pad(&mut self, node: &Node, input: ValueId, output: ValueId) -> bool {
        let is_marked = self.mark_activation(input);
        if !is_marked {
            return false;
        }
        // Every range includes zero, but any other fill value may lie outside the input's.
        if node.standard_op() == "Pad"
            && let Some(fill) = node.input(2)
            && small_constant(self.graph, fill) != Some(vec![0.0])
        {
            return self.mark_activation(output);
        }
        for &part in node.outputs.iter().flatten() {
            self.share_scale(input, part);
        }
        true
    }

    /// What is gathered from a constant table keeps the table's scale.
    fn mark_lookup(&mut self, id: NodeId, table: Int8Form, output: ValueId) -> bool {
        if table.weight.shape(self.graph).len() < 2 {
            return false;
        }
        self.marks.add_constant(id, 0, table, self.graph[id].scope);
        let source = ScaleSource::Table(table);
        self.marks.activations.insert(output, source);
        true
    }

    /// Gives an output the scale of an input, if that is quantized.
    fn share_scale(&mut self, input: ValueId, output: ValueId) -> bool {
        let Some(&source) = self.marks.activations.get(&input) else {
            return false;
        };
        self.marks.activations.insert(output, source);
        true
    }

    fn mark_operand(&mut self, id: NodeId, index: usize) {
        if let Some(form) = self.constant(id, index) {
            self.marks
                .add_constant(id, index, form, self.graph[id].scope);
        } else if let Some(value) = self.graph[id].input(index) {
            self.mark_activation(value);
        }
    }

    /// Marks an activation, with a scale of its own unless it shares one already.
    fn mark_activation(&mut self, value: ValueId) -> bool {
        if self.graph[value].ty != Type::FLOAT || self.protected.always[value.0] {
            return false;
        }
        // Of the constants, only the rows of a quantized table have a scale.
        if self.constants.contains(value) && !self.marks.activations.contains_key(&value) {
            return false;
        }
        let Some(range) = self.range_of(value) else {
            return false;
        };
        let scale = ScaleAndZeroPoint::fit(self.options.activation_scheme(), range);
        self.marks.scales.insert(value, scale);
        let source = self.marks.activations.entry(value);
        source.or_insert(ScaleSource::Activation(value));
        true
    }

    fn range_of(&self, activation: ValueId) -> Option<ValueRange> {
        if let Some(producer) = self.graph.producer(activation)
            && producer.standard_op() == "Softmax"
            && self.options.rule_for(producer).is_some()
        {
            return Some(PROBABILITIES);
        }
        self.ranges.get(&activation).copied()
    }

    /// A float32 constant that may be quantized, in the form that activations have.
    fn constant(&self, id: NodeId, index: usize) -> Option<Int8Form> {
        let value = self.graph[id].input(index)?;
        let weight = self.pass.float_weight(id, index)?;
        if self.graph[value].ty != Type::FLOAT || self.protected.always[value.0] {
            return None;
        }
        // Some exporters list every weight as an input too. Anything smaller may be meant to be fed.
        if self.graph.is_overridable(weight.source) && !is_matrix(weight.tensor(self.graph)) {
            return None;
        }
        Some(Int8Form {
            weight,
            scheme: self.options.activation_scheme(),
            granularity: Granularity::WholeTensor,
        })
    }
}

/// The axis along which a layer's weight has its output channels, if one axis has them all.
pub fn channel_axis(layer: &Node, weight_rank: usize) -> Option<usize> {
    match layer.standard_op() {
        "Conv" => Some(0),
        "ConvTranspose" if layer.int("group").unwrap_or(1) == 1 => Some(1),
        "Gemm" if layer.int("transB").unwrap_or(0) == 0 => Some(1),
        "Gemm" => Some(0),
        "MatMul" if weight_rank == 2 => Some(1),
        _ => None,
    }
}

/// The bounds of a Relu or Clip, unless one of them is computed.
fn clamp_bounds(graph: &Graph, clamp: &Node) -> Option<ValueRange> {
    let mut bounds = ValueRange {
        low: f32::MIN,
        high: f32::MAX,
    };
    if clamp.standard_op() == "Relu" {
        bounds.low = 0.0;
        return Some(bounds);
    }
    if let Some(low) = clamp.input(1) {
        bounds.low = *small_constant(graph, low)?.first()?;
    }
    if let Some(high) = clamp.input(2) {
        bounds.high = *small_constant(graph, high)?.first()?;
    }
    Some(bounds)
}

fn small_constant(graph: &Graph, value: ValueId) -> Option<Vec<f32>> {
    graph.weight(value)?.tensor(graph).small_values()
}
