//! `int8-weights`: symmetric int8 weights with one scale for each output channel. All arithmetic stays float32.

use std::collections::BTreeMap;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::op::{Advice, Context, Converted, Op};
use super::shared::codes::{
    Granularity, Int8Encoder, Int8Form, ScaleAndZeroPoint, first_axis_as_rows,
};
use super::shared::folding::FoldFor;
use super::shared::fragile::FragileLayers;
use super::shared::pass::{LARGE_ELEMENTS, Pass};
use super::shared::selection::{Globs, Selection};
use crate::kernels::int8::{Scheme, weight_only_scale};
use crate::onnx::{DataType, Node, NodeId, Opset, Slot, TensorProto, ValueId};

const SCHEME: Scheme = Scheme {
    signed: true,
    symmetric: true,
    reduced: false,
};

const ENCODER: Int8Encoder = Int8Encoder {
    suffixes: ["_q", "_scale", "_zp"],
    view: first_axis_as_rows,
    fit: |_, range| ScaleAndZeroPoint {
        scale: weight_only_scale(range.low, range.high),
        zero_point: 0,
    },
};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Int8Weights {
    /// Smaller weights stay in float.
    min_elements: usize,
    exclude: Globs,
    only: Globs,
}

impl Default for Int8Weights {
    fn default() -> Self {
        Self {
            min_elements: LARGE_ELEMENTS,
            exclude: Globs::default(),
            only: Globs::default(),
        }
    }
}

impl Op for Int8Weights {
    fn advice(&self) -> Option<Advice> {
        Some(Advice {
            usual_error: Advice::EIGHT_BIT_ERROR,
            cure_for_errors: "`qbuild rank` to find the nodes to `exclude`",
            cure_for_slowness: None,
            cure_for_size: "`int8-dynamic` or `fp16`, which take more kinds of weights",
        })
    }

    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection::new(&self.exclude, &self.only))
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let purpose =
            FoldFor::Quantizing(&|node| matches!(node.standard_op(), "Conv" | "Gemm" | "MatMul"));
        let selection = Selection::new(&self.exclude, &self.only);
        Pass::run(model, context, selection, purpose, |pass| {
            let forms = self.plan(pass)?;
            if !forms.is_empty() {
                pass.graph.require_opset(Opset::V13)?;
            }
            // The DequantizeLinear takes the constant's place, so its readers stay as they are.
            for (form, quantized) in ENCODER.store(pass, forms)? {
                let constant = form.weight.source;
                let name = format!("{}_dq", pass.graph[constant].name);
                let mut dequantize = Node::new("DequantizeLinear", quantized.values()).named(name);
                if let Some(axis) = form.granularity.axis() {
                    dequantize.set_int("axis", axis as i64);
                }
                pass.graph.add_node(dequantize, [constant]);
            }
            Ok(())
        })
    }
}

/// The axis of a weight's output channels, or the reason to leave it in float.
type AxisOrReason = Result<usize, String>;

impl Int8Weights {
    fn plan(&self, pass: &mut Pass) -> Result<Vec<Int8Form>> {
        let mut forms = Vec::new();
        for (constant, axis) in self.agreed_axes(pass, &FragileLayers::of(pass)?) {
            let Some(weight) = pass.graph.weight(constant) else {
                continue;
            };
            match axis {
                Ok(axis) => forms.push(Int8Form {
                    weight,
                    scheme: SCHEME,
                    granularity: Granularity::PerChannel { axis },
                }),
                Err(reason) => pass.leave(constant, &reason),
            }
        }
        Ok(forms)
    }

    /// For each constant, the axis that all its readers want, or else the first reason against one.
    fn agreed_axes(&self, pass: &Pass, fragile: &FragileLayers) -> BTreeMap<ValueId, AxisOrReason> {
        let graph = &pass.graph;
        let mut axes: BTreeMap<ValueId, AxisOrReason> = BTreeMap::new();
        for (slot, value) in graph.slots() {
            let Some(weight) = graph.weight(value) else {
                continue;
            };
            // The readers of such a node's result speak for it.
            if matches!(slot, Slot::Input(node, _) if passes_weight_on(pass, node)) {
                continue;
            }
            let mut wanted = self.wanted_axis(pass, fragile, slot, weight.tensor(graph));
            if weight.transposed {
                wanted = wanted.map(|axis| 1 - axis);
            }
            let agreed = match (axes.get(&weight.source), wanted) {
                (Some(Err(_)), _) => continue,
                (Some(Ok(earlier)), Ok(axis)) if *earlier != axis => {
                    Err("read along both axes".to_owned())
                }
                (_, wanted) => wanted,
            };
            axes.insert(weight.source, agreed);
        }
        axes
    }

    fn wanted_axis(
        &self,
        pass: &Pass,
        fragile: &FragileLayers,
        slot: Slot,
        tensor: &TensorProto,
    ) -> AxisOrReason {
        let Slot::Input(reader, index) = slot else {
            return Err("a graph output".to_owned());
        };
        if let Some(reason) = pass.veto(reader) {
            return Err(reason.to_owned());
        }
        if tensor.element() != DataType::Float {
            return Err("not float32".to_owned());
        }
        if tensor.element_count() < self.min_elements.max(1) {
            return Err("below `min_elements`".to_owned());
        }
        let node = &pass.graph[reader];
        if let Some(reason) = node
            .output(0)
            .and_then(|output| fragile.reason_to_leave(output))
        {
            return Err(reason.to_owned());
        }
        let op = node.op_type();
        let rank = tensor.dims.len();
        match (node.standard_op(), index) {
            ("Conv", 1) if rank == 4 => Ok(0),
            ("MatMul", 1) if rank == 2 => Ok(1),
            ("Gemm", 1) if rank == 2 => match node.int("transB") {
                None | Some(0) => Ok(1),
                Some(_) => Ok(0),
            },
            ("Conv" | "MatMul", 1) => Err(format!("{op} weight of {rank} dimensions")),
            _ => Err(format!("read by {op}")),
        }
    }
}

/// Whether a node is an Identity, or a Transpose or Cast on a weight's way that the recipe allows.
fn passes_weight_on(pass: &Pass, node: NodeId) -> bool {
    let graph = &pass.graph;
    if graph[node].standard_op() == "Identity" {
        return true;
    }
    let result = graph[node].output(0);
    pass.veto(node).is_none() && result.is_some_and(|result| graph.weight(result).is_some())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Int8Weights;
    use crate::onnx::DataType::{Float, Int8};
    use crate::onnx::builder::GraphBuilder;
    use crate::ops::shared::trial::{Trial, two_layers};

    #[test]
    fn a_dequantize_takes_each_weights_place_and_no_codes_are_stored() {
        let trial = Trial::of::<Int8Weights>(&two_layers(), json!({}));
        assert_eq!(
            trial.ops(),
            "DequantizeLinear DequantizeLinear MatMul Relu MatMul"
        );
        assert_eq!(trial.inputs_for("w1"), ["w1_q", "w1_scale", "w1_zp"]);
        assert_eq!(trial.element("w1_q"), Int8);
        assert!(trial.tensor("w1_q").expression.is_some());
        assert_eq!(trial.bytes_stored, 0);
        assert_eq!(trial.coverage.converted, 2);
    }

    #[test]
    fn each_output_channel_reaches_127() {
        let cases = [
            (0, 1, [2.0, 1.0], [64, 127, 127, -127]),
            (1, 0, [1.0, 2.0], [127, 127, 127, -64]),
        ];
        for (transposes, axis, scales, codes) in cases {
            let mut builder = GraphBuilder::new();
            builder.input("x", Float, "1, 2").output("y", Float, "1, 2");
            builder.floats("w", &[2, 2], &[127.0, 127.0, 254.0, -127.0]);
            let gemm = builder.node("Gemm", &["x", "w"], &["y"]);
            gemm.int("transB", transposes);
            let trial = Trial::of::<Int8Weights>(&builder, json!({"min_elements": 1}));
            assert_eq!(trial.producer("w").int("axis"), Some(axis));
            assert_eq!(trial.tensor("w_scale").small_values().unwrap(), scales);
            let bytes = codes.map(i8::cast_unsigned).to_vec();
            assert_eq!(trial.tensor("w_q").raw_data, Some(bytes));
        }
    }

    #[test]
    fn one_reader_that_cannot_take_the_codes_keeps_a_weight_in_float() {
        let mut other_axis = two_layers();
        let gemm = other_axis.node("Gemm", &["b", "w1"], &["z"]);
        gemm.int("transB", 1);
        other_axis.output("z", Float, "*");
        let mut other_operator = two_layers();
        other_operator.node("Abs", &["w1"], &["z"]);
        other_operator.output("z", Float, "*");
        let mut output = two_layers();
        output.output("w1", Float, "*");

        let cases = [
            (other_axis, "read along both axes"),
            (other_operator, "read by Abs"),
            (output, "a graph output"),
        ];
        for (builder, reason) in cases {
            let trial = Trial::of::<Int8Weights>(&builder, json!({}));
            assert_eq!(trial.reason("w1"), Some(reason));
            assert_eq!(trial.count("DequantizeLinear"), 1);
        }
    }

    #[test]
    fn a_model_with_only_small_weights_keeps_its_opset() {
        let mut builder = two_layers();
        builder.opset(11);
        let trial = Trial::of::<Int8Weights>(&builder, json!({"min_elements": 20000}));
        assert_eq!(trial.reason("w1"), Some("below `min_elements`"));
        assert_eq!(trial.graph.opset("ai.onnx"), Some(11));
    }
}
