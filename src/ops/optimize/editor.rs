//! The graph that the rewrites work on, with the nodes that they may change and an account of what they did.

use anyhow::Result;

use crate::onnx::{Graph, GraphSize, NodeId};
use crate::ops::op::Converted;
use crate::ops::remarks::{Remarks, tally};
use crate::ops::shared::folding::FoldPlan;
use crate::ops::shared::selection::Selection;
use crate::tensors::Evaluator;

pub struct Editor<'a> {
    pub graph: Graph,
    pub tensors: Evaluator<'a>,
    vetoes: Vec<Option<&'static str>>,
    input_size: GraphSize,
    notes: Vec<String>,
    near_misses: Vec<NearMisses>,
}

/// The nodes that look like one pattern, and are left for one reason.
struct NearMisses {
    pattern: &'static str,
    reason: String,
    first_node: String,
    count: usize,
}

impl<'a> Editor<'a> {
    pub fn open(model: &[u8], tensors: Evaluator<'a>, selection: Selection) -> Result<Self> {
        let graph = Graph::decode(model)?;
        Ok(Self {
            vetoes: selection.vetoes(&graph, &FoldPlan::of(&graph).aliases(&graph))?,
            input_size: graph.size(),
            graph,
            tensors,
            notes: Vec::new(),
            near_misses: Vec::new(),
        })
    }

    pub fn may_change(&self, node: NodeId) -> bool {
        self.vetoes.get(node.0).is_none_or(Option::is_none)
    }

    /// Notes what was done, with `{}` standing for a tally of `subjects`. With no subjects, nothing was.
    pub fn report(&mut self, text: &str, subjects: &[impl AsRef<str>]) {
        if !subjects.is_empty() {
            let tally = tally(subjects.iter().map(AsRef::as_ref));
            self.note(text.replace("{}", &tally));
        }
    }

    pub fn note(&mut self, text: String) {
        self.notes.push(text);
    }

    /// Notes that a node looks like a part of `pattern`, and why it stays.
    pub fn near_miss(&mut self, pattern: &'static str, node: NodeId, reason: &str) {
        let mut known = self.near_misses.iter_mut();
        match known.find(|misses| misses.pattern == pattern && misses.reason == reason) {
            Some(misses) => misses.count += 1,
            None => self.near_misses.push(NearMisses {
                pattern,
                reason: reason.to_owned(),
                first_node: self.graph.label(node).to_owned(),
                count: 1,
            }),
        }
    }

    pub fn finish(mut self, source: &[u8]) -> Result<Converted> {
        for misses in self.near_misses {
            let others = match misses.count - 1 {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            self.notes.push(format!(
                "left what looks like {} at `{}`{others}: {}",
                misses.pattern, misses.first_node, misses.reason
            ));
        }
        if self.notes.is_empty() {
            self.notes.push("found nothing to fold or fuse".to_owned());
        }
        self.graph.shorten_names_since(self.input_size, source)?;
        Ok(Converted {
            model: self.graph.encode()?,
            coverage: None,
            remarks: Remarks {
                notes: self.notes,
                ..Remarks::default()
            },
        })
    }
}
