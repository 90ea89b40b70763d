//! Chooses the activations and constants to quantize, node by node, by the rules of ONNX Runtime's QDQ quantizer.
//!
//! The methods that mark a node or an activation return whether it is now quantized.

use std::collections::{BTreeMap, HashSet};

use super::marks::{BoundedFunction, CodeRange, MarkedBias, QdqMarks, ScaleSource};
use super::operands::{channel_axis, clamp_bounds};
use super::options::{Int8Static, NodeFormat, Placement};
use super::placement::{PlacementRule, QdqExtent};
use super::protect::ProtectedValues;
use crate::analysis::operators::QdqRule;
use crate::analysis::roles::is_matrix;
use crate::onnx::{Graph, Node, NodeId, ScopeId, Type, Uses, ValueId};
use crate::ops::shared::codes::{Granularity, Int8Form, ScaleAndZeroPoint};
use crate::ops::shared::folding::ConstantValues;
use crate::ops::shared::pass::Pass;
use crate::ops::shared::tables::embeddings;
use crate::tensors::ValueRange;

/// QNN refuses a narrower range.
const LEAST_QNN_RANGE: f32 = 1e-4;
const PROBABILITIES: ValueRange = ValueRange {
    low: 0.0,
    high: 1.0,
};

struct QdqMarker<'a> {
    pass: &'a Pass<'a>,
    graph: &'a Graph,
    options: &'a Int8Static,
    placement: PlacementRule<'a>,
    ranges: BTreeMap<ValueId, ValueRange>,
    protected: ProtectedValues,
    embeddings: HashSet<ValueId>,
    constants: ConstantValues,
    uses: Uses,
    marks: QdqMarks,
}

/// `formats` has an entry for each node of the graph.
pub fn mark(
    pass: &mut Pass,
    options: &Int8Static,
    formats: &[NodeFormat],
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
        placement: PlacementRule::new(graph, options.placement()),
        ranges,
        protected,
        embeddings: embeddings(graph, &HashSet::new()),
        constants: ConstantValues::independent_of_inputs(graph),
        uses: graph.uses(),
        marks: QdqMarks::new(formats, options.format(&[]).activations),
    };
    for node in sturdy {
        let extent = marker.placement.extent(&graph[node], &marker.marks);
        if extent != QdqExtent::Nothing && marker.mark_node(node, extent) {
            marker.marks.nodes[node.0].reads_codes = true;
            marker.marks.nodes[node.0].writes_codes = extent == QdqExtent::InputsAndOutputs;
        }
    }
    if options.quantize_io {
        let outputs = graph[ScopeId::MAIN].outputs.iter().copied();
        for value in graph.required_inputs().into_iter().chain(outputs) {
            if marker.mark_activation(value) {
                marker.marks.interface.insert(value);
            }
        }
    }
    marker.marks
}

impl QdqMarker<'_> {
    fn mark_node(&mut self, id: NodeId, extent: QdqExtent) -> bool {
        let node = &self.graph[id];
        let Some(rule) = self.options.rule_for(node) else {
            return false;
        };
        let (Some(input), Some(output)) = (node.input(0), node.output(0)) else {
            return false;
        };
        if rule == QdqRule::Weighted {
            return self.mark_layer(id, input, output, extent);
        }
        // Such a node only reads the codes that others have.
        if extent == QdqExtent::Inputs {
            return true;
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
            // A negative number has no power but a whole one.
            "Pow" if self.rounding_changes_exponent(id) => false,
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

    /// Of several constant exponents, some are taken to change.
    fn rounding_changes_exponent(&self, power: NodeId) -> bool {
        let Some(form) = self.constant(power, 1) else {
            return false;
        };
        let Some(exponent) = self.graph.scalar(form.weight.source) else {
            return true;
        };
        let (scale, zero_point) = form.scheme.fit(exponent.min(0.0), exponent.max(0.0));
        form.scheme.rounded(exponent, scale, zero_point) != exponent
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

    fn mark_layer(
        &mut self,
        id: NodeId,
        input: ValueId,
        output: ValueId,
        extent: QdqExtent,
    ) -> bool {
        let weight = self.constant(id, 1);
        // A product with a matrix takes 8-bit operands even if its result stays in float, as masked scores do.
        let has_matrix = weight.is_some_and(|form| is_matrix(form.weight.tensor(self.graph)));
        if self.graph[output].ty != Type::FLOAT || (self.protected.always[output.0] && !has_matrix)
        {
            return false;
        }
        if !self.placement.takes_weights_alone()
            && !self.can_compute_in_integers(id, output, extent)
        {
            return false;
        }
        self.mark_operand(id, 0);
        if extent == QdqExtent::InputsAndOutputs {
            self.mark_activation(output);
        }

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
        if weight.transposed
            && self.embeddings.contains(&weight.source)
            && self.placement.takes_weights_alone()
        {
            self.mark_tied_weight(id, scope);
            return true;
        }
        let rank = weight.shape(self.graph).len();
        let format = self.marks.nodes[id.0].format;
        let needs_one_scale =
            self.options.placement() == Placement::Qnn && self.graph[id].standard_op() == "MatMul";
        let granularity = match channel_axis(&self.graph[id], rank) {
            Some(axis) if format.per_channel && axis < rank && !needs_one_scale => {
                Granularity::PerChannel { axis }
            }
            _ => Granularity::WholeTensor,
        };
        let form = Int8Form {
            weight,
            scheme: format.weights,
            granularity,
        };
        self.marks.add_constant(id, 1, form, scope);
        self.mark_bias(id, input, form);
        true
    }

    fn can_compute_in_integers(&self, layer: NodeId, output: ValueId, extent: QdqExtent) -> bool {
        let has_codes = |index: usize| {
            let input = self.graph[layer].input(index);
            self.constant(layer, index).is_some()
                || input.is_some_and(|input| self.range_of(input).is_some())
        };
        has_codes(0)
            && has_codes(1)
            && (extent == QdqExtent::Inputs || self.range_of(output).is_some())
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
            layer,
            bias,
            input,
            weight,
            stays_in_float: !self.options.quantize_bias,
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
        let can_bypass = producer.is_some_and(|producer| {
            !self.marks.nodes[producer.0].is_folded
                && self.marks.scheme_of(producer) == self.marks.scheme_of(id)
        }) && self.uses.of(input).len() == 1
            && self.graph[input].scope == self.graph[output].scope;
        if can_bypass && self.codes_stay_within_bounds(id, output) {
            self.marks.activations.remove(&input);
            self.marks.nodes[id.0].is_folded = true;
        }
        true
    }

    /// Whether the lowest and highest codes of a clamp's output lie within half a step of its bounds.
    fn codes_stay_within_bounds(&self, clamp: NodeId, output: ValueId) -> bool {
        let Some(bounds) = clamp_bounds(self.graph, &self.graph[clamp]) else {
            return false;
        };
        let scheme = self.marks.scheme_of(clamp);
        let ScaleAndZeroPoint { scale, zero_point } = self.marks.ranges[&output].fit(scheme);
        let (first_code, last_code) = scheme.type_range();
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
            && self.graph.small_weight(fill) != Some(vec![0.0])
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
        let Some(range) = self.range_of(value) else {
            return false;
        };
        self.marks.ranges.insert(value, range);
        let source = self.marks.activations.entry(value);
        source.or_insert(ScaleSource::Activation(value));
        true
    }

    /// `None` for a value that must stay in float.
    fn range_of(&self, value: ValueId) -> Option<CodeRange> {
        if self.graph[value].ty != Type::FLOAT || self.protected.always[value.0] {
            return None;
        }
        // Of the constants, only the rows of a quantized table have a scale.
        if self.constants.contains(value) && !self.marks.activations.contains_key(&value) {
            return None;
        }
        let producer = self
            .graph
            .producer(value)
            .filter(|node| self.options.rule_for(node).is_some());
        let op = producer.map_or("", Node::standard_op);
        let mut range = match op {
            "Softmax" => PROBABILITIES,
            _ => *self.ranges.get(&value)?,
        };
        let mut bounded_by = None;
        if self.options.placement() == Placement::Qnn {
            range.high = range.high.max(range.low + LEAST_QNN_RANGE);
            bounded_by = match op {
                "Sigmoid" => Some(BoundedFunction::Sigmoid),
                "Tanh" => Some(BoundedFunction::Tanh),
                _ => None,
            };
        }
        Some(CodeRange { range, bounded_by })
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
            scheme: self.marks.scheme_of(id),
            granularity: Granularity::WholeTensor,
        })
    }
}
