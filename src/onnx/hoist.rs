//! Moves the large constants of subgraphs and functions to the main graph. onnxruntime-web finds external data only there.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use prost::Message;

use super::encoded::{EncodedModel, has_nested_attribute, main_nodes};
use super::graph::{Graph, UNLISTED_INITIALIZERS};
use super::ids::{ScopeId, Slot, ValueId};
use super::node::{Node, subgraphs_mut};
use super::proto::{ModelProto, NodeProto, TensorProto};
use super::visit::each_tensor;

/// The encoded canonical model with the constants that `is_large` picks moved, or `None` if it has none.
pub fn hoist_constants(
    model: &[u8],
    is_large: fn(&TensorProto) -> bool,
) -> Result<Option<Vec<u8>>> {
    // Decoding inlines functions, which brings their constants into a graph.
    let has_function_constants = has_function_constants(model, is_large)?;
    if !has_function_constants && !has_subgraphs(model)? {
        return Ok(None);
    }
    let mut graph = Graph::decode(model)?;
    let mut name_counts: HashMap<String, usize> = HashMap::new();
    for value in graph.value_ids() {
        *name_counts.entry(graph[value].name.clone()).or_default() += 1;
    }

    let mut moved: BTreeMap<ValueId, ValueId> = BTreeMap::new();
    for value in graph.value_ids() {
        if graph[value].scope == ScopeId::MAIN {
            continue;
        }
        let Some(tensor) = graph
            .fixed_constant(value)
            .filter(|tensor| is_large(tensor))
            .cloned()
        else {
            continue;
        };
        let name = graph[value].name.clone();
        let copy = graph.add_initializer(ScopeId::MAIN, &name, tensor);
        if name_counts[&name] == 1 {
            graph.hand_over_name(value, copy, "_moved");
        }
        moved.insert(value, copy);
    }
    if moved.is_empty() && !has_function_constants {
        return Ok(None);
    }

    graph.require_ir_version(UNLISTED_INITIALIZERS);
    for (slot, value) in graph.slots() {
        let Some(&(mut copy)) = moved.get(&value) else {
            continue;
        };
        // A subgraph's output must be made inside it.
        if let Slot::Output(scope, _) = slot {
            let name = graph[value].name.clone();
            let element = graph
                .constant(copy)
                .map(TensorProto::element)
                .unwrap_or_default();
            copy = graph.emit(scope, Node::new("Identity", [copy]), &name, element);
        }
        graph.redirect(slot, copy);
    }
    Ok(Some(graph.encode()?))
}

fn has_function_constants(model: &[u8], is_large: fn(&TensorProto) -> bool) -> Result<bool> {
    let functions = ModelProto {
        functions: EncodedModel::split(model)?.rest.functions,
        ..ModelProto::default()
    };
    let mut has_large = false;
    each_tensor(&functions.encode_to_vec(), |tensor| {
        has_large |= is_large(tensor)
    })?;
    Ok(has_large)
}

fn has_subgraphs(model: &[u8]) -> Result<bool> {
    for node in main_nodes(model).filter(|node| has_nested_attribute(node)) {
        if subgraphs_mut(&mut NodeProto::decode(node)?)
            .next()
            .is_some()
        {
            return Ok(true);
        }
    }
    Ok(false)
}
