//! Stores equal weights once, as an export has them that repeats a tied table, or a layer in both branches of an If.

use std::collections::HashMap;

use bytesize::ByteSize;
use indexmap::IndexMap;

use super::editor::Editor;
use crate::onnx::{ScopeId, Slot, ValueId};
use crate::tensors::tensor_digest;

/// A smaller constant saves next to nothing, and a later step may want to scale one of its copies.
const MIN_BYTES: u64 = 4096;

pub fn merge(editor: &mut Editor) {
    let graph = &editor.graph;
    let uses = graph.uses();
    let may_move =
        |slot: &Slot| matches!(slot, Slot::Input(reader, _) if editor.may_change(*reader));
    let mut by_content: IndexMap<_, Vec<ValueId>> = IndexMap::new();
    for value in graph.value_ids() {
        let readers = uses.of(value);
        if !readers.is_empty()
            && readers.iter().all(may_move)
            && let Some(tensor) = graph.fixed_constant(value)
            && tensor.byte_length() >= MIN_BYTES
        {
            by_content
                .entry(tensor_digest(tensor))
                .or_default()
                .push(value);
        }
    }

    let graph = &mut editor.graph;
    let mut kept_for = HashMap::new();
    let mut saved_bytes = 0;
    for copies in by_content.into_values().filter(|copies| copies.len() > 1) {
        let first = copies[0];
        let in_main = copies
            .iter()
            .find(|copy| graph[**copy].scope == ScopeId::MAIN);
        let kept = match in_main {
            Some(copy) => *copy,
            None if copies
                .iter()
                .all(|copy| graph[*copy].scope == graph[first].scope) =>
            {
                first
            }
            None => graph.constant_in(ScopeId::MAIN, first),
        };
        let bytes = graph
            .constant(kept)
            .map_or(0, |tensor| tensor.byte_length());
        saved_bytes += bytes * (copies.len() as u64 - 1);
        kept_for.extend(copies.into_iter().map(|copy| (copy, kept)));
    }
    for (slot, value) in graph.slots() {
        if let Some(kept) = kept_for.get(&value) {
            graph.redirect(slot, *kept);
        }
    }
    if saved_bytes > 0 {
        let saved = ByteSize(saved_bytes).display().si();
        editor.note(format!("stored equal weights once, which saves {saved}"));
    }
}
