//! Spells the nodes that compute from constants as terms. A node that is malformed, or that has no
//! exact spelling, gives no term and so stays in the graph.

use std::collections::{HashMap, HashSet};

use super::terms::{TermId, TermTable};
use super::translator::Translator;
use crate::onnx::{Graph, OLDEST_OPSET, STANDARD, Shapes, ValueId};

pub struct Translation {
    pub shapes: Shapes,
    pub table: TermTable,
    /// For each computed value that has a term.
    pub terms: HashMap<ValueId, TermId>,
}

/// Each of the `computed` values comes after those that it depends on.
pub fn translate(graph: &Graph, computed: &[ValueId]) -> Translation {
    let mut translator = Translator {
        graph,
        shapes: graph.shapes(),
        table: TermTable::default(),
        terms: HashMap::new(),
        codes: HashSet::new(),
    };
    if graph.opset(STANDARD) >= Some(OLDEST_OPSET) {
        for value in computed {
            if let Some(term) = translator.term_of(*value) {
                translator.terms.insert(*value, term);
            }
        }
    }
    Translation {
        shapes: translator.shapes,
        table: translator.table,
        terms: translator.terms,
    }
}

impl Translator<'_> {
    fn term_of(&mut self, value: ValueId) -> Option<TermId> {
        let node = self.graph.producer(value)?;
        let element = self.graph[value].ty.element()?;
        if element.widens_to_float() {
            return self
                .rearranged(node, value)
                .or_else(|| self.computed(node, value));
        }
        let term = match node.standard_op() {
            "QuantizeLinear" => self.quantize(node, element),
            _ if !self.codes.contains(&node.input(0)?) => None,
            "Clip" => self.clip(node),
            _ => self.rearranged(node, value),
        }?;
        self.codes.insert(value);
        Some(term)
    }
}
