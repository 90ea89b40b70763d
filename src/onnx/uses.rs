//! The places that read each value.

use super::graph::Graph;
use super::ids::{NodeId, ScopeId, Slot, ValueId};
use super::lists::Lists;

/// The readers of all values at one moment. Later edits of the graph do not show in it.
pub struct Uses(Lists<Slot>);

impl Uses {
    /// The inputs of nodes in the order of the nodes, then the outputs of scopes.
    pub fn of(&self, value: ValueId) -> &[Slot] {
        self.0.get(value.0)
    }

    /// The node that reads a value, with the input's position, if nothing else does.
    pub fn sole_reader(&self, value: ValueId) -> Option<(NodeId, usize)> {
        match self.of(value) {
            [Slot::Input(node, index)] => Some((*node, *index)),
            _ => None,
        }
    }
}

impl Graph {
    /// Who reads each value. A node that has been replaced does not count as a reader.
    pub fn uses(&self) -> Uses {
        let is_current = |slot: &Slot| match slot {
            Slot::Input(node, _) => self.is_current(*node),
            Slot::Output(..) => true,
        };
        Uses(Lists::group(self.value_ids().len(), || {
            self.reads()
                .filter(|(slot, _)| is_current(slot))
                .map(|(slot, value)| (value.0, slot))
        }))
    }

    pub fn read_by(&self, slot: Slot) -> Option<ValueId> {
        match slot {
            Slot::Input(node, index) => self[node].input(index),
            Slot::Output(scope, index) => self[scope].outputs.get(index).copied(),
        }
    }

    pub fn scope_of(&self, slot: Slot) -> ScopeId {
        match slot {
            Slot::Input(node, _) => self[node].scope,
            Slot::Output(scope, _) => scope,
        }
    }

    pub fn redirect(&mut self, slot: Slot, value: ValueId) {
        match slot {
            Slot::Input(node, index) => self[node].inputs[index] = Some(value),
            Slot::Output(scope, index) => self[scope].outputs[index] = value,
        }
    }

    /// Every place that reads a value, with that value.
    pub fn slots(&self) -> Vec<(Slot, ValueId)> {
        self.reads().collect()
    }

    pub(super) fn reads(&self) -> impl Iterator<Item = (Slot, ValueId)> {
        let inputs = self.node_ids().flat_map(|node| self.input_slots(node));
        let outputs = self.scope_ids().flat_map(|scope| self.output_slots(scope));
        inputs
            .chain(outputs)
            .filter_map(|slot| Some((slot, self.read_by(slot)?)))
    }

    pub(super) fn input_slots(&self, node: NodeId) -> impl Iterator<Item = Slot> + use<> {
        (0..self[node].inputs.len()).map(move |index| Slot::Input(node, index))
    }

    fn output_slots(&self, scope: ScopeId) -> impl Iterator<Item = Slot> + use<> {
        (0..self[scope].outputs.len()).map(move |index| Slot::Output(scope, index))
    }
}
