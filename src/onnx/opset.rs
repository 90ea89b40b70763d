//! Moves a model to a newer standard opset, one version at a time.

use anyhow::{Context, Result, ensure};

use super::graph::Graph;
use super::ids::NodeId;
use super::node::{STANDARD, canonical_domain};
use super::proto::OperatorSetIdProto;
use super::raise::IMPLIED_OPSET;
use super::shape::OLDEST_OPSET;
use super::upgrade::{NodeUpgrade, needs_shapes};

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot move the model from opset {current} to {wanted}; export it with opset {wanted} or newer"
)]
pub struct OpsetRefused {
    current: i64,
    wanted: i64,
}

/// An opset that a model can be moved to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Opset(i64);

impl Opset {
    pub const V11: Self = Self(11);
    pub const V13: Self = Self(13);
    /// The last one whose changes `upgrade` knows.
    pub const NEWEST: Self = Self(23);

    pub fn new(version: i64) -> Result<Self> {
        ensure!(
            (Self::V11.0..=Self::NEWEST.0).contains(&version),
            "qbuild can move a model to opsets {} to {}, and not to {version}",
            Self::V11.0,
            Self::NEWEST.0
        );
        Ok(Self(version))
    }

    /// The IR version of the ONNX release that brought this opset.
    fn ir_version(self) -> i64 {
        match self.0 {
            ..=11 => 6,
            12..=14 => 7,
            15..=18 => 8,
            19..=20 => 9,
            21..=22 => 10,
            _ => 11,
        }
    }
}

impl Graph {
    /// Converts each node whose form or meaning changed on the way to `target`. A newer model stays as it is.
    pub fn require_opset(&mut self, target: Opset) -> Result<()> {
        let current = self.opset(STANDARD).unwrap_or(IMPLIED_OPSET);
        let wanted = target.0;
        if current >= wanted {
            return Ok(());
        }
        let advice = OpsetRefused { current, wanted };
        ensure!(current >= OLDEST_OPSET, advice);
        self.upgrade_nodes(current, target).context(advice)?;

        let imports = &mut self.model.opset_import;
        imports.retain(|import| canonical_domain(import.domain()) != STANDARD);
        let import = OperatorSetIdProto {
            domain: Some(String::new()),
            version: Some(wanted),
        };
        imports.insert(0, import);
        self.require_ir_version(target.ir_version());
        Ok(())
    }

    fn upgrade_nodes(&mut self, current: i64, target: Opset) -> Result<()> {
        // Shapes save nodes. Up to opset 13 they are not used, since the bytes of those results are in caches.
        let mut shapes = None;
        if target > Opset::V13 && self.nodes.iter().any(|node| needs_shapes(node, current)) {
            shapes = Some(self.shapes());
        }
        for version in current + 1..=target.0 {
            for node in self.node_ids() {
                if self.is_replaced(node) {
                    continue;
                }
                let mut upgrade = NodeUpgrade {
                    graph: self,
                    id: node,
                    shapes: shapes.as_ref(),
                };
                upgrade.convert_to(version).with_context(|| {
                    format!("{} node `{}`", self[node].op_type(), self.label(node))
                })?;
            }
        }
        Ok(())
    }

    /// Whether other nodes have taken over all outputs of this one.
    fn is_replaced(&self, node: NodeId) -> bool {
        let mut outputs = self[node].outputs.iter().flatten();
        !self.is_current(node) && outputs.all(|output| self[*output].producer != Some(node))
    }
}
