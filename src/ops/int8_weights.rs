//! `int8-weights`: symmetric int8 weights with one scale for each output channel. All arithmetic stays float32.

use std::collections::BTreeMap;

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::op::{Context, Converted, Op};
use super::shared::codes::Encoding;
use super::shared::pass::{LARGE_ELEMENTS, Pass, is_any_float};
use super::shared::selection::{Globs, Selection};
use crate::kernels::int8::weight_only_scale;
use crate::kernels::range::Channels;
use crate::onnx::{DataType, Node, Opset, Slot, ValueId};
use crate::tensors::MatrixView;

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
    fn selection(&self) -> Option<Selection<'_>> {
        Some(Selection {
            exclude: &self.exclude,
            only: &self.only,
        })
    }

    fn apply(&self, model: &[u8], context: &Context) -> Result<Converted> {
        let mut pass = Pass::new(model, context, &self.exclude, &self.only)?;
        let mut weights = Vec::new();
        for (source, axis) in self.axes(&pass) {
            match axis {
                Ok(axis) => weights.push((source, axis)),
                Err(reason) => pass.leave(source, &reason),
            }
        }
        if !weights.is_empty() {
            pass.graph.require_opset(Opset::V13)?;
        }
        let encode = |(source, axis): &(ValueId, usize)| {
            let tensor = pass
                .graph
                .constant(*source)
                .expect("only constants have an axis");
            let shape = tensor.shape();
            let channels = if *axis == 0 {
                Channels::Rows
            } else {
                Channels::Columns
            };
            let matrices = vec![MatrixView::new(tensor, shape[0])];
            let encoding = Encoding {
                tensor,
                matrices,
                channels,
                group: 1,
                signed: true,
                scale_shape: vec![shape[*axis]],
                shape,
            };
            encoding.run(pass.tensors, |_, low, high| {
                (weight_only_scale(low, high), 0)
            })
        };
        for ((source, axis), tensors) in
            pass.convert_each(weights, |(source, _)| *source, encode)?
        {
            pass.count_converted(source);
            let coded = tensors.add_to(&mut pass.graph, source, ["_q", "_scale", "_zp"]);
            let name = format!("{}_dq", pass.graph[source].name);
            pass.graph.add_node(
                Node::new("DequantizeLinear", coded.inputs())
                    .named(name)
                    .with_int("axis", axis as i64),
                [source],
            );
        }
        pass.finish(is_any_float)
    }
}

impl Int8Weights {
    /// For each constant, the axis of its output channels if all readers agree on one, or else why not.
    fn axes(&self, pass: &Pass) -> BTreeMap<ValueId, Result<usize, String>> {
        let graph = &pass.graph;
        let mut axes = BTreeMap::new();
        for (slot, value) in graph.slots() {
            let Some(weight) = graph.weight(value) else {
                continue;
            };
            let tensor = weight.tensor(graph);
            let axis = match slot {
                Slot::Output(..) => Err("a graph output".to_owned()),
                Slot::Input(node, index) => {
                    match (
                        graph[node].standard_op(),
                        index,
                        tensor.dims.len(),
                        pass.veto(node),
                    ) {
                        ("Identity", ..) => continue,
                        (.., Some(veto)) => Err(veto.to_owned()),
                        _ if tensor.element() != DataType::Float => Err("not float32".to_owned()),
                        _ if tensor.element_count() < self.min_elements.max(1) => {
                            Err("below `min_elements`".to_owned())
                        }
                        ("Conv", 1, 4, _) => Ok(0),
                        ("MatMul", 1, 2, _) => Ok(1),
                        ("Gemm", 1, 2, _) => {
                            Ok(usize::from(graph[node].int("transB").unwrap_or(0) == 0))
                        }
                        (op @ ("Conv" | "MatMul"), 1, rank, _) => {
                            Err(format!("{op} weight of {rank} dimensions"))
                        }
                        _ => Err(format!("read by {}", graph[node].op_type())),
                    }
                }
            };
            let agreed = match (axes.remove(&weight.source), axis) {
                (Some(Err(reason)), _) => Err(reason),
                (Some(Ok(first)), Ok(second)) if first != second => {
                    Err("read along both axes".to_owned())
                }
                (_, axis) => axis,
            };
            axes.insert(weight.source, agreed);
        }
        axes
    }
}
