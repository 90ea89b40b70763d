//! Writes the integer form of each planned node, under the names that ONNX Runtime's quantizer uses.
//!
//! A node that lacks a required input stays as it is, for the runtime's checker to name.

use std::collections::{BTreeMap, HashMap};

use super::options::DynamicOperator;
use super::replacement::DynamicReplacement;
use crate::onnx::{DataType, Graph, Node, ScopeId, TensorProto, Type, ValueId, Weight};
use crate::ops::shared::codes::{Int8Form, QuantizedValue};

struct DynamicEmitter<'a> {
    graph: &'a mut Graph,
    weights: BTreeMap<Int8Form, QuantizedValue>,
    /// The tables that Gathers read, for Transposes of the same.
    tables: HashMap<Weight, QuantizedValue>,
    /// Values that are moved out of a quantized table, and so exist as codes.
    moved: HashMap<ValueId, QuantizedValue>,
    /// Activations are quantized once in each scope that needs them, so a branch not taken costs nothing.
    activations: HashMap<(ValueId, ScopeId), QuantizedValue>,
}

pub fn emit(
    graph: &mut Graph,
    replacements: Vec<DynamicReplacement>,
    weights: BTreeMap<Int8Form, QuantizedValue>,
) {
    let mut emitter = DynamicEmitter {
        graph,
        weights,
        tables: HashMap::new(),
        moved: HashMap::new(),
        activations: HashMap::new(),
    };
    for plan in &replacements {
        let node = emitter.graph[plan.node].clone();
        match plan.operator {
            DynamicOperator::MatMul | DynamicOperator::Gemm => {
                emitter.product(plan, &node, "MatMulInteger");
            }
            DynamicOperator::Conv => emitter.product(plan, &node, "ConvInteger"),
            DynamicOperator::Gather | DynamicOperator::Transpose => emitter.move_codes(plan, &node),
            DynamicOperator::Lstm => emitter.lstm(plan, &node),
            DynamicOperator::Attention => emitter.attention(plan, &node),
            DynamicOperator::EmbedLayerNormalization => emitter.embed_layer_norm(plan, &node),
        }
    }
}

/// An operator of ONNX Runtime's own that does all that `original` does, and has its attributes.
fn fused_node(op: &str, inputs: Vec<Option<ValueId>>, original: &Node) -> Node {
    Node::microsoft(op, inputs)
        .named_after(original, "_quant")
        .with_attributes_of(original)
}

impl DynamicEmitter<'_> {
    /// Multiplies the codes, and then the integer sums by both scales.
    fn product(&mut self, plan: &DynamicReplacement, node: &Node, integer_op: &str) {
        let Some(left) = self.operand(plan, node, 0) else {
            return;
        };
        let Some(right) = self.operand(plan, node, 1) else {
            return;
        };
        let scope = node.scope;
        let inputs = [left.codes, right.codes, left.zero_point, right.zero_point];
        let integer = Node::new(integer_op, inputs)
            .named_after(node, "_quant")
            .with_attributes_of(node);
        let name = self.name(plan.output, "_output_quantized");
        let sums = self.graph.emit(scope, integer, &name, DataType::Int32);

        let cast = Node::cast(sums, DataType::Float).named(self.name(sums, "_cast"));
        let name = self.name(sums, "_cast_output");
        let unscaled = self.graph.emit(scope, cast, &name, DataType::Float);
        let scale = self.multiply_scales(node, left.scale, right.scale);
        let rescale =
            Node::new("Mul", [unscaled, scale]).named_after(node, "_quant_output_scale_mul");

        let Some(bias) = node.input(2) else {
            self.produce(rescale, plan.output, plan.element);
            return;
        };
        let name = self.name(plan.output, "quant_scaled_output");
        let unbiased = self.graph.add_value(scope, &name, plan.element);
        self.produce(rescale, unbiased, plan.element);
        if let Some(kernel) = self.graph.constant(right.codes) {
            let rank = kernel.dims.len();
            self.add_conv_bias(plan, unbiased, bias, rank);
        }
    }

    fn multiply_scales(&mut self, product: &Node, left: ValueId, right: ValueId) -> ValueId {
        let name = match product.name() {
            "" => format!("{}_{}_mul", self.graph[left].name, self.graph[right].name),
            name => format!("{name}_quant_scales_mul"),
        };
        let multiply = Node::new("Mul", [left, right]).named(&name);
        let name = format!("{name}:0");
        self.graph
            .emit(product.scope, multiply, &name, DataType::Float)
    }

    /// ConvInteger takes no bias, so an Add follows it, with the bias turned to the channels' axis.
    fn add_conv_bias(
        &mut self,
        plan: &DynamicReplacement,
        unbiased: ValueId,
        bias: ValueId,
        rank: usize,
    ) {
        let output = plan.output;
        let sizes: Vec<i64> = (0..rank)
            .map(|axis| if axis == 1 { -1 } else { 1 })
            .collect();
        let sizes = TensorProto::from_ints(&sizes);
        let shape = self
            .graph
            .derive_initializer(output, "_bias_reshape_shape", sizes);
        let reshape = Node::new("Reshape", [bias, shape]).named(self.name(output, "_bias_reshape"));
        let name = self.name(output, "_bias_reshape_output");
        let scope = self.graph[output].scope;
        let reshaped = self.graph.emit(scope, reshape, &name, plan.element);
        let add = Node::new("Add", [unbiased, reshaped]).named(self.name(output, "_bias_add"));
        self.graph.add_node(add, [output]);
    }

    /// Runs a Gather or Transpose on codes. Its DequantizeLinear stays only if something needs the floats.
    fn move_codes(&mut self, plan: &DynamicReplacement, node: &Node) {
        let Some(source) = self.codes_to_move(plan, node) else {
            return;
        };
        let Some(element) = self.graph[source.codes].ty.element() else {
            return;
        };
        let mut mover = node.clone().named("").named_after(node, "_quant");
        mover.inputs[0] = Some(source.codes);
        let name = self.name(plan.output, "_quantized");
        let moved = QuantizedValue {
            codes: self.graph.emit(node.scope, mover, &name, element),
            // ONNX Runtime's fusions look for a DequantizeLinear's parameters in its own graph only.
            scale: self.graph.constant_in(node.scope, source.scale),
            zero_point: self.graph.constant_in(node.scope, source.zero_point),
        };
        self.moved.insert(plan.output, moved);
        let name = self.name(plan.output, "_DequantizeLinear");
        let dequantize = Node::new("DequantizeLinear", moved.values()).named(name);
        self.produce(dequantize, plan.output, plan.element);
    }

    /// A Gather has a table of its own. A Transpose has codes only if it reads a table or a part of one.
    fn codes_to_move(&mut self, plan: &DynamicReplacement, node: &Node) -> Option<QuantizedValue> {
        let input = node.input(0)?;
        if let Some(table) = plan.weights.first() {
            let quantized = self.weights[&table.form];
            self.tables.insert(table.form.weight, quantized);
            return Some(quantized);
        }
        if let Some(moved) = self.moved.get(&input) {
            return Some(*moved);
        }
        self.tables.get(&self.graph.weight(input)?).copied()
    }

    fn lstm(&mut self, plan: &DynamicReplacement, node: &Node) {
        let (Some(input), Some(recurrent)) = (self.weight(plan, 1), self.weight(plan, 2)) else {
            return;
        };
        let mut inputs: Vec<Option<ValueId>> = (0..8).map(|index| node.input(index)).collect();
        inputs[1] = Some(input.codes);
        inputs[2] = Some(recurrent.codes);
        for weight in [input, recurrent] {
            inputs.push(Some(weight.scale));
            inputs.push(Some(weight.zero_point));
        }
        let mut fused = fused_node("DynamicQuantizeLSTM", inputs, node);
        fused.take_attribute("layout");
        self.graph.add_node(fused, node.outputs.iter().copied());
    }

    fn attention(&mut self, plan: &DynamicReplacement, node: &Node) {
        let (Some(input), Some(weight)) = (self.operand(plan, node, 0), self.weight(plan, 1))
        else {
            return;
        };
        let bias = node.input(2);
        let mask = node.input(3);
        let past = node.input(4);
        let inputs = vec![
            Some(input.codes),
            Some(weight.codes),
            bias,
            Some(input.scale),
            Some(weight.scale),
            mask,
            Some(input.zero_point),
            Some(weight.zero_point),
            past,
        ];
        let fused = fused_node("QAttention", inputs, node);
        self.graph.add_node(fused, node.outputs.iter().copied());
    }

    fn embed_layer_norm(&mut self, plan: &DynamicReplacement, node: &Node) {
        let mut codes = Vec::new();
        let mut scales = Vec::new();
        let mut zero_points = Vec::new();
        for index in 2..=6 {
            let weight = self.weight(plan, index);
            codes.push(weight.map(|weight| weight.codes));
            scales.push(weight.map(|weight| weight.scale));
            zero_points.push(weight.map(|weight| weight.zero_point));
        }
        let ids = vec![node.input(0), node.input(1)];
        let mask = vec![node.input(7)];
        let inputs = [ids, codes, mask, scales, zero_points].concat();

        // The quantized operator always returns the mask's lengths.
        let lengths = match node.output(1) {
            Some(lengths) => lengths,
            None => {
                let name = self.name(plan.output, "_mask_index");
                self.graph.add_value(node.scope, &name, DataType::Int32)
            }
        };
        let mut fused = fused_node("QEmbedLayerNormalization", inputs, node);
        fused.take_attribute("mask_index_type");
        self.graph.add_node(fused, [node.output(0), Some(lengths)]);
    }

    fn weight(&self, plan: &DynamicReplacement, index: usize) -> Option<QuantizedValue> {
        let input = plan.weights.iter().find(|input| input.index == index)?;
        Some(self.weights[&input.form])
    }

    /// An input as codes: a weight's, those that were moved out of a table, or ones made as the model runs.
    fn operand(
        &mut self,
        plan: &DynamicReplacement,
        node: &Node,
        index: usize,
    ) -> Option<QuantizedValue> {
        let value = node.input(index)?;
        if let Some(weight) = self.weight(plan, index) {
            return Some(weight);
        }
        if let Some(&moved) = self.moved.get(&value) {
            // Integer kernels want their left operand unsigned.
            let is_unsigned = self.graph[moved.codes].ty == Type::Tensor(DataType::Uint8);
            if index > 0 || is_unsigned {
                return Some(moved);
            }
        }
        Some(self.quantize_activation(value, node.scope, plan.element))
    }

    fn quantize_activation(
        &mut self,
        value: ValueId,
        scope: ScopeId,
        element: DataType,
    ) -> QuantizedValue {
        if let Some(quantized) = self.activations.get(&(value, scope)) {
            return *quantized;
        }
        let mut input = value;
        if element != DataType::Float {
            let cast = Node::cast(value, DataType::Float);
            let name = self.name(value, "_fp32");
            input = self.graph.emit(scope, cast, &name, DataType::Float);
        }
        let quantized = QuantizedValue {
            codes: self.add_value(scope, value, "_quantized", DataType::Uint8),
            scale: self.add_value(scope, value, "_scale", DataType::Float),
            zero_point: self.add_value(scope, value, "_zero_point", DataType::Uint8),
        };
        let name = self.name(value, "_QuantizeLinear");
        let quantize = Node::new("DynamicQuantizeLinear", [input]).named(name);
        self.graph.add_node(quantize, quantized.values());
        self.activations.insert((value, scope), quantized);
        quantized
    }

    /// Makes `node`, which yields float32, the producer of `output`, through a Cast if that has another type.
    fn produce(&mut self, node: Node, output: ValueId, element: DataType) {
        if element == DataType::Float {
            self.graph.add_node(node, [output]);
            return;
        }
        let name = self.name(output, "_fp32");
        let scope = self.graph[output].scope;
        let wide = self.graph.emit(scope, node, &name, DataType::Float);
        self.graph.add_node(Node::cast(wide, element), [output]);
    }

    fn add_value(
        &mut self,
        scope: ScopeId,
        named_after: ValueId,
        suffix: &str,
        element: DataType,
    ) -> ValueId {
        let name = self.name(named_after, suffix);
        self.graph.add_value(scope, &name, element)
    }

    fn name(&self, value: ValueId, suffix: &str) -> String {
        format!("{}{suffix}", self.graph[value].name)
    }
}
