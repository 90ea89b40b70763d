//! Writes the integer form of each planned node, under the names that ONNX Runtime's quantizer uses.

use std::collections::{BTreeMap, HashMap};

use super::Target;
use super::plan::Site;
use super::request::{Layout, Request};
use crate::onnx::{DataType, Graph, Node, ScopeId, TensorProto, Type, ValueId, Weight};
use crate::ops::shared::codes::Coded;

struct Emitter<'a> {
    graph: &'a mut Graph,
    weights: BTreeMap<Request, Coded<ValueId>>,
    /// The tables that Gathers read, for Transposes of the same.
    tables: HashMap<Weight, Coded<ValueId>>,
    /// Values that are picked from a quantized table, and so exist as codes.
    picked: HashMap<ValueId, Coded<ValueId>>,
    /// Activations are quantized once in each scope that needs them, so a branch not taken costs nothing.
    activations: HashMap<(ValueId, ScopeId), Coded<ValueId>>,
}

pub fn emit(graph: &mut Graph, sites: &[Site], encoded: BTreeMap<Request, Coded<TensorProto>>) {
    let add = |(request, tensors): (Request, Coded<TensorProto>)| {
        let suffixes =
            ["_quantized", "_scale", "_zero_point"].map(|suffix| request.weight.suffix(suffix));
        (
            request,
            tensors.add_to(graph, request.weight.source, suffixes),
        )
    };
    let weights = encoded.into_iter().map(add).collect();
    let mut emitter = Emitter {
        graph,
        weights,
        tables: HashMap::new(),
        picked: HashMap::new(),
        activations: HashMap::new(),
    };
    for site in sites {
        let node = emitter.graph[site.node].clone();
        // A node that lacks a required input is left for the checker to name.
        let _ = match site.target {
            Target::MatMul | Target::Gemm | Target::Conv => emitter.product(site, &node),
            Target::Gather | Target::Transpose => emitter.pick(site, &node),
            Target::Lstm => emitter.lstm(site, &node),
            Target::Attention => emitter.attention(site, &node),
            Target::EmbedLayerNormalization => emitter.embed_layer_norm(site, &node),
        };
    }
}

impl Emitter<'_> {
    fn name(&self, value: ValueId, suffix: &str) -> String {
        format!("{}{suffix}", self.graph[value].name)
    }

    fn weight(&self, site: &Site, index: usize) -> Option<Coded<ValueId>> {
        site.weights
            .iter()
            .find(|(position, _)| *position == index)
            .map(|(_, request)| self.weights[request])
    }

    fn operand(&mut self, site: &Site, node: &Node, index: usize) -> Option<Coded<ValueId>> {
        let value = node.input(index)?;
        // Integer kernels want their left operand unsigned.
        let usable = |coded: &Coded<ValueId>| {
            index > 0 || self.graph[coded.codes].ty == Type::Tensor(DataType::Uint8)
        };
        let known = self
            .weight(site, index)
            .or(self.picked.get(&value).copied().filter(usable));
        Some(known.unwrap_or_else(|| self.quantize(value, node.scope, site.element)))
    }

    fn quantize(&mut self, value: ValueId, scope: ScopeId, element: DataType) -> Coded<ValueId> {
        if let Some(coded) = self.activations.get(&(value, scope)) {
            return *coded;
        }
        let input = match element {
            DataType::Float => value,
            _ => self.graph.emit(
                scope,
                Node::cast(value, DataType::Float),
                &self.name(value, "_fp32"),
                DataType::Float,
            ),
        };
        let outputs = [
            ("_quantized", DataType::Uint8),
            ("_scale", DataType::Float),
            ("_zero_point", DataType::Uint8),
        ];
        let outputs = outputs.map(|(suffix, element)| {
            self.graph
                .add_value(scope, &self.name(value, suffix), element)
        });
        self.graph.add_node(
            Node::new("DynamicQuantizeLinear", [input]).named(self.name(value, "_QuantizeLinear")),
            outputs,
        );
        let coded = Coded {
            codes: outputs[0],
            scale: outputs[1],
            zero_point: outputs[2],
        };
        self.activations.insert((value, scope), coded);
        coded
    }

    /// Makes `node`, which yields float32, the producer of `output`, through a Cast if that has another type.
    fn produce(&mut self, node: Node, output: ValueId, element: DataType) {
        if element == DataType::Float {
            self.graph.add_node(node, [output]);
        } else {
            let wide = self.graph.emit(
                self.graph[output].scope,
                node,
                &self.name(output, "_fp32"),
                DataType::Float,
            );
            self.graph.add_node(Node::cast(wide, element), [output]);
        }
    }

    fn product(&mut self, site: &Site, node: &Node) -> Option<()> {
        let (left, right) = (self.operand(site, node, 0)?, self.operand(site, node, 1)?);
        let (scope, output) = (node.scope, site.output);
        let op = if site.target == Target::Conv {
            "ConvInteger"
        } else {
            "MatMulInteger"
        };
        let integer = Node::new(
            op,
            [left.codes, right.codes, left.zero_point, right.zero_point],
        );
        let integer = integer.named_after(node, "_quant").with_attributes_of(node);
        let sums = self.graph.emit(
            scope,
            integer,
            &self.name(output, "_output_quantized"),
            DataType::Int32,
        );
        let cast = Node::cast(sums, DataType::Float).named(self.name(sums, "_cast"));
        let floats = self.graph.emit(
            scope,
            cast,
            &self.name(sums, "_cast_output"),
            DataType::Float,
        );
        let name = match node.name() {
            "" => self.name(
                left.scale,
                &format!("_{}_mul", self.graph[right.scale].name),
            ),
            name => format!("{name}_quant_scales_mul"),
        };
        let scales = Node::new("Mul", [left.scale, right.scale]).named(&name);
        let scale = self
            .graph
            .emit(scope, scales, &format!("{name}:0"), DataType::Float);
        let scaled = Node::new("Mul", [floats, scale]).named_after(node, "_quant_output_scale_mul");

        let Some(bias) = node.input(2) else {
            self.produce(scaled, output, site.element);
            return Some(());
        };
        let unbiased = self.graph.add_value(
            scope,
            &self.name(output, "quant_scaled_output"),
            site.element,
        );
        self.produce(scaled, unbiased, site.element);
        let rank = self.graph.constant(right.codes)?.dims.len();
        let shape: Vec<i64> = (0..rank)
            .map(|axis| if axis == 1 { -1 } else { 1 })
            .collect();
        let shape = self.graph.derive_initializer(
            output,
            "_bias_reshape_shape",
            TensorProto::from_ints(&shape),
        );
        let reshape = Node::new("Reshape", [bias, shape]).named(self.name(output, "_bias_reshape"));
        let column = self.graph.emit(
            scope,
            reshape,
            &self.name(output, "_bias_reshape_output"),
            site.element,
        );
        self.graph.add_node(
            Node::new("Add", [unbiased, column]).named(self.name(output, "_bias_add")),
            [output],
        );
        Some(())
    }

    /// Runs a Gather or Transpose on codes. Its DequantizeLinear stays only if something needs the floats.
    fn pick(&mut self, site: &Site, node: &Node) -> Option<()> {
        let input = node.input(0)?;
        let source = match site.weights.first() {
            Some((_, request)) if request.layout == Layout::PerTensor => *self
                .tables
                .entry(request.weight)
                .insert_entry(self.weights[request])
                .get(),
            _ => *self
                .picked
                .get(&input)
                .or_else(|| self.tables.get(&self.graph.weight(input)?))?,
        };
        let mut picker = node.clone().named("").named_after(node, "_quant");
        picker.inputs[0] = Some(source.codes);
        let element = self.graph[source.codes].ty.element()?;
        let codes = self.graph.emit(
            node.scope,
            picker,
            &self.name(site.output, "_quantized"),
            element,
        );
        // ONNX Runtime's fusions look for a DequantizeLinear's parameters in its own graph only.
        let [scale, zero_point] = [source.scale, source.zero_point]
            .map(|value| self.graph.constant_in(node.scope, value));
        let coded = Coded {
            codes,
            scale,
            zero_point,
        };
        self.picked.insert(site.output, coded);
        let dequantize = Node::new("DequantizeLinear", coded.inputs())
            .named(self.name(site.output, "_DequantizeLinear"));
        self.produce(dequantize, site.output, site.element);
        Some(())
    }

    fn lstm(&mut self, site: &Site, node: &Node) -> Option<()> {
        let (input, recurrent) = (self.weight(site, 1)?, self.weight(site, 2)?);
        let mut inputs: Vec<Option<ValueId>> = (0..8).map(|index| node.input(index)).collect();
        (inputs[1], inputs[2]) = (Some(input.codes), Some(recurrent.codes));
        inputs.extend(
            [
                input.scale,
                input.zero_point,
                recurrent.scale,
                recurrent.zero_point,
            ]
            .map(Some),
        );
        self.replace(
            node,
            "DynamicQuantizeLSTM",
            inputs,
            node.outputs.clone(),
            "layout",
        )
    }

    fn attention(&mut self, site: &Site, node: &Node) -> Option<()> {
        let (input, weight) = (self.operand(site, node, 0)?, self.weight(site, 1)?);
        let inputs = vec![
            Some(input.codes),
            Some(weight.codes),
            node.input(2),
            Some(input.scale),
            Some(weight.scale),
            node.input(3),
            Some(input.zero_point),
            Some(weight.zero_point),
            node.input(4),
        ];
        self.replace(node, "QAttention", inputs, node.outputs.clone(), "")
    }

    fn embed_layer_norm(&mut self, site: &Site, node: &Node) -> Option<()> {
        let weights: Vec<Option<Coded<ValueId>>> =
            (2..=6).map(|index| self.weight(site, index)).collect();
        let each =
            |part: fn(Coded<ValueId>) -> ValueId| weights.iter().map(move |coded| coded.map(part));
        let inputs = [node.input(0), node.input(1)]
            .into_iter()
            .chain(each(|coded| coded.codes))
            .chain([node.input(7)]);
        let inputs = inputs
            .chain(each(|coded| coded.scale))
            .chain(each(|coded| coded.zero_point))
            .collect();
        // The quantized operator always returns the mask's lengths.
        let name = self.name(site.output, "_mask_index");
        let lengths = node
            .output(1)
            .unwrap_or_else(|| self.graph.add_value(node.scope, &name, DataType::Int32));
        self.replace(
            node,
            "QEmbedLayerNormalization",
            inputs,
            vec![node.output(0), Some(lengths)],
            "mask_index_type",
        )
    }

    fn replace(
        &mut self,
        node: &Node,
        op: &str,
        inputs: Vec<Option<ValueId>>,
        outputs: Vec<Option<ValueId>>,
        dropped: &str,
    ) -> Option<()> {
        let mut fused = Node::microsoft(op, inputs)
            .named_after(node, "_quant")
            .with_attributes_of(node);
        fused.take_attribute(dropped);
        self.graph.add_node(fused, outputs);
        Some(())
    }
}
