//! Decides which constants are converted, and along which axis each gets its scales.

use std::collections::BTreeMap;

use anyhow::Result;

use super::options::{Int8Weights, has_weights, is_weight_input};
use crate::analysis::roles::{self, Roles};
use crate::kernels::int8::Scheme;
use crate::onnx::{DataType, Flow, Node, NodeId, Slot, ValueId, Weight};
use crate::ops::shared::codes::{Granularity, Int8Form};
use crate::ops::shared::fragile::FragileLayers;
use crate::ops::shared::pass::Pass;
use crate::ops::shared::tables::Tables;

const SCHEME: Scheme = Scheme {
    signed: true,
    symmetric: true,
    reduced: false,
    wide: false,
};

/// The axis of a weight's output channels, or the reason to leave it in float.
type AxisOrReason = Result<usize, String>;

struct AxisFinder<'a> {
    pass: &'a Pass<'a>,
    options: &'a Int8Weights,
    fragile: FragileLayers,
    roles: &'a Roles,
    tables: Tables<'a>,
}

pub fn forms(pass: &mut Pass, options: &Int8Weights) -> Result<Vec<Int8Form>> {
    let flow = Flow::of(&pass.graph);
    let roles = Roles::of(&pass.graph, &flow);
    let finder = AxisFinder {
        pass,
        options,
        fragile: FragileLayers::find(pass, &flow, &roles)?,
        roles: &roles,
        tables: Tables::new(pass, &flow, &roles),
    };
    let mut forms = Vec::new();
    for (constant, axis) in finder.agreed_axes()? {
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

impl AxisFinder<'_> {
    /// For each constant, the axis that its readers want, or else the first reason against one.
    fn agreed_axes(&self) -> Result<BTreeMap<ValueId, AxisOrReason>> {
        let graph = &self.pass.graph;
        let takes_every_kind = self.options.takes_every_kind();
        let mut axes: BTreeMap<ValueId, AxisOrReason> = BTreeMap::new();
        for (slot, value) in graph.slots() {
            let Some(weight) = graph.weight(value) else {
                continue;
            };
            // The readers of such a node's result speak for it, and a shape stays what it was.
            if let Slot::Input(node, _) = slot
                && (self.passes_weight_on(node)
                    || (takes_every_kind && graph[node].standard_op() == "Shape"))
            {
                continue;
            }
            let mut wanted = self.wanted_axis(slot, weight)?;
            if weight.transposed {
                wanted = wanted.map(|axis| 1 - axis);
            }
            let agreed = match (axes.get(&weight.source), wanted) {
                (Some(Err(_)), _) => continue,
                (Some(Ok(_)), Ok(_)) if takes_every_kind => continue,
                (Some(Ok(earlier)), Ok(axis)) if *earlier != axis => {
                    Err("read along both axes".to_owned())
                }
                (_, wanted) => wanted,
            };
            axes.insert(weight.source, agreed);
        }
        Ok(axes)
    }

    fn wanted_axis(&self, slot: Slot, weight: Weight) -> Result<AxisOrReason> {
        let Slot::Input(reader, index) = slot else {
            return Ok(Err("a graph output".to_owned()));
        };
        if let Some(reason) = self.reason_to_leave(reader, weight) {
            return Ok(Err(reason.to_owned()));
        }
        let node = &self.pass.graph[reader];
        let op = node.op_type();
        let rank = weight.shape(&self.pass.graph).len();
        if !self.options.takes_every_kind() {
            return Ok(match (node.standard_op(), index, rank) {
                ("Conv", 1, 4) | ("MatMul" | "Gemm", 1, 2) => Ok(output_axis(node, index, rank)),
                ("Conv" | "MatMul", 1, _) => Err(format!("{op} weight of {rank} dimensions")),
                _ => Err(format!("read by {op}")),
            });
        }

        // An operator without weights gets here by being in `ops`, and then any of its constants is meant.
        let is_weight = is_weight_input(node, index) || !has_weights(node);
        if !self.options.takes_weights_of(node) || !is_weight || rank < 2 {
            return Ok(Err(format!("read by {op}")));
        }
        if node.standard_op() == "Gather"
            && let Err(reason) = self.tables.of(reader)?
        {
            return Ok(Err(reason.to_owned()));
        }
        if node
            .output(0)
            .is_some_and(|output| self.roles.exact[output.0])
        {
            return Ok(Err(roles::EXACT.to_owned()));
        }
        if !has_weights(node) && self.tables.has_mask_values(weight)? {
            return Ok(Err("a mask".to_owned()));
        }
        let axis = output_axis(node, index, rank);
        // One scale for all would serve worse than those of the other axis.
        let is_single = weight.shape(&self.pass.graph)[axis] == 1;
        Ok(Ok(if is_single && rank > 2 {
            1 - axis
        } else {
            axis
        }))
    }

    fn reason_to_leave(&self, reader: NodeId, weight: Weight) -> Option<&'static str> {
        let tensor = weight.tensor(&self.pass.graph);
        let is_convertible = match tensor.element() {
            DataType::Float => true,
            element => element.widens_to_float() && self.options.takes_every_kind(),
        };
        if let Some(reason) = self.pass.veto(reader) {
            Some(reason)
        } else if !is_convertible {
            Some("not float32")
        } else if tensor.element_count() < self.options.min_elements.max(1) {
            Some("below `min_elements`")
        } else {
            self.fragile
                .reason_to_leave(self.pass.graph[reader].output(0)?)
        }
    }

    /// Whether a node is an Identity, or a Transpose or Cast on a weight's way that the recipe allows.
    fn passes_weight_on(&self, node: NodeId) -> bool {
        let graph = &self.pass.graph;
        if graph[node].standard_op() == "Identity" {
            return true;
        }
        let result = graph[node].output(0);
        self.pass.veto(node).is_none()
            && result.is_some_and(|result| graph.weight(result).is_some())
    }
}

/// The first or the second axis of a weight: that of its output channels, or else of its rows.
fn output_axis(node: &Node, index: usize, rank: usize) -> usize {
    match (node.op_type(), index) {
        ("ConvTranspose" | "GRU" | "LSTM" | "RNN", _) => 1,
        ("Gather", _) => usize::from(node.int("axis") == Some(1)),
        (op, 1) if rank == 2 && !op.contains("Conv") => usize::from(!node.is_set("transB")),
        ("MatMul", _) if rank > 2 => 1,
        _ => usize::from(index == 0 && node.is_set("transA")),
    }
}
