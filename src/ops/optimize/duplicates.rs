//! Stores equal weights once, as an export has them that repeats a tied table, or a layer in both branches of an If.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use bytesize::ByteSize;
use indexmap::IndexMap;

use super::editor::Editor;
use crate::onnx::{Node, ScopeId, Slot, TensorProto, ValueId};
use crate::ops::shared::tables::embeddings;
use crate::tensors::{Evaluator, MatrixView, tensor_digest};

/// A smaller constant saves next to nothing, and a later step may want to scale one of its copies.
const MIN_BYTES: u64 = 4096;

pub fn merge(editor: &mut Editor) -> Result<()> {
    let saved_bytes = merge_equal(editor) + merge_transposed(editor)?;
    if saved_bytes > 0 {
        let saved = ByteSize(saved_bytes).display().si();
        editor.note(format!("stored equal weights once, which saves {saved}"));
    }
    Ok(())
}

/// Those that are large enough to matter, and whose readers may all change.
fn movable_constants(editor: &Editor) -> Vec<ValueId> {
    let graph = &editor.graph;
    let uses = graph.uses();
    let may_move =
        |slot: &Slot| matches!(slot, Slot::Input(reader, _) if editor.may_change(*reader));
    let is_movable = |value: &ValueId| {
        let readers = uses.of(*value);
        let is_large = |tensor: &TensorProto| tensor.byte_length() >= MIN_BYTES;
        !readers.is_empty()
            && readers.iter().all(may_move)
            && graph.fixed_constant(*value).is_some_and(is_large)
    };
    graph.value_ids().filter(is_movable).collect()
}

/// Returns the bytes saved.
fn merge_equal(editor: &mut Editor) -> u64 {
    let mut by_content: IndexMap<_, Vec<ValueId>> = IndexMap::new();
    for value in movable_constants(editor) {
        let digest = editor.graph.constant(value).map(tensor_digest);
        by_content.entry(digest).or_default().push(value);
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
        saved_bytes += graph.constant_bytes(kept) * (copies.len() as u64 - 1);
        kept_for.extend(copies.into_iter().map(|copy| (copy, kept)));
    }
    for (slot, value) in graph.slots() {
        if let Some(kept) = kept_for.get(&value) {
            graph.redirect(slot, *kept);
        }
    }
    saved_bytes
}

/// PyTorch exports an output layer that is tied to a table as a transposed copy. Returns the bytes saved.
fn merge_transposed(editor: &mut Editor) -> Result<u64> {
    let constants = movable_constants(editor);
    let mut tables = Vec::from_iter(embeddings(&editor.graph, &HashSet::new()));
    tables.sort();
    let mut saved_bytes = 0;
    for table in tables {
        for &copy in &constants {
            let graph = &editor.graph;
            if let (Some(rows), Some(columns)) = (graph.fixed_constant(table), graph.constant(copy))
                && (graph[table].scope == ScopeId::MAIN || graph[table].scope == graph[copy].scope)
                && copy != table
                && is_transpose(editor.tensors, rows, columns)?
            {
                saved_bytes += columns.byte_length();
                editor
                    .graph
                    .add_node(Node::transpose(table, &[1, 0]), [copy]);
            }
        }
    }
    Ok(saved_bytes)
}

/// Compares a band at a time, so that most other pairs part at the first.
fn is_transpose(tensors: Evaluator, first: &TensorProto, second: &TensorProto) -> Result<bool> {
    const BAND_ROWS: usize = 2048;
    let &[rows, columns] = &first.shape()[..] else {
        return Ok(false);
    };
    if second.shape() != [columns, rows]
        || first.element() != second.element()
        || !first.element().widens_to_float()
    {
        return Ok(false);
    }
    let view = MatrixView::new(first, rows);
    let flipped = MatrixView::new(second, columns).transposed();
    for band in view.whole().split(BAND_ROWS, columns) {
        if tensors.read_region(first, view, &band)?
            != tensors.read_region(second, flipped, &band)?
        {
            return Ok(false);
        }
    }
    Ok(true)
}
