//! Stores the packed weights, and replaces each site with a node that reads them.

use std::collections::BTreeMap;

use anyhow::Result;

use super::pack::Packer;
use super::sites::{Job, Site};
use crate::onnx::{DataType, Graph, Node, NodeId, Opset, TensorProto, ValueId};
use crate::ops::shared::pass::Pass;

/// The first IR version with 4-bit tensors.
const FOUR_BIT_TYPES: i64 = 10;

pub fn emit(pass: &mut Pass, sites: &[Site], packer: &Packer, accuracy_level: u8) -> Result<()> {
    let mut stored: BTreeMap<Job, Vec<ValueId>> =
        sites.iter().map(|site| (site.job, Vec::new())).collect();
    for (job, values) in &mut stored {
        let Job { weight, format, .. } = *job;
        pass.count_converted(weight.source);
        let codes = format!("_Q{}", format.bits);
        let named = [codes.as_str(), "_scales", "_zero_points"]
            .into_iter()
            .zip(packer.tensors(job).to_vec());
        values.extend(named.map(|(name, tensor)| {
            pass.graph
                .derive_initializer(weight.source, &weight.suffix(name), tensor)
        }));
    }
    let graph = &mut pass.graph;
    if sites
        .iter()
        .any(|site| site.product.is_none() && is_padded(graph, site.job))
    {
        graph.require_opset(Opset::V11)?;
    }
    for site in sites {
        let (format, tensors) = (site.job.format, &stored[&site.job]);
        let Some(product) = &site.product else {
            look_up(graph, site.origin, site.job, tensors);
            continue;
        };
        let (original, (rows, columns)) = (graph[product.node].clone(), product.size(graph));
        product.replace(graph, |activation| {
            let node = Node::microsoft("MatMulNBits", [&[activation][..], tensors].concat())
                .named_after(&original, &format!("_Q{}", format.bits))
                .with_int("K", rows as i64)
                .with_int("N", columns as i64)
                .with_int("bits", format.bits as i64)
                .with_int("block_size", format.block_size as i64);
            if accuracy_level == 0 {
                node
            } else {
                node.with_int("accuracy_level", accuracy_level.into())
            }
        });
    }
    Ok(())
}

/// Whether a lookup gives rows that are filled up to whole blocks.
fn is_padded(graph: &Graph, job: Job) -> bool {
    !job.is_table && !job.weight.shape(graph)[0].is_multiple_of(job.format.block_size)
}

fn look_up(graph: &mut Graph, gather: NodeId, job: Job, tensors: &[ValueId]) {
    let (original, format, shape) = (graph[gather].clone(), job.format, job.weight.shape(graph));
    let Some(output) = original.output(0) else {
        return;
    };
    let (scope, name) = (original.scope, graph[output].name.clone());
    let ints = |graph: &mut Graph, values: &[i64]| {
        graph.derive_initializer(output, "_dims", TensorProto::from_ints(values))
    };
    let mut inputs: Vec<Option<ValueId>> = tensors.iter().copied().map(Some).collect();
    inputs.insert(1, original.input(1));
    if job.is_table {
        graph.require_ir_version(FOUR_BIT_TYPES);
    } else {
        let flatten = Node::new("Reshape", [tensors[0], ints(graph, &[shape[1] as i64, -1])]);
        inputs[0] = Some(graph.emit(scope, flatten, &format!("{name}_codes"), DataType::Uint8));
    }
    let mut node = Node::microsoft("GatherBlockQuantized", inputs)
        .named_after(&original, &format!("_Q{}", format.bits))
        .with_int("gather_axis", 0)
        .with_int("quantize_axis", 1)
        .with_int("block_size", format.block_size as i64);
    // Runtimes from before 8-bit tables do not know the attribute.
    if format.bits == 8 {
        node.set_int("bits", 8);
    }
    if is_padded(graph, job) {
        let padded = graph.emit(scope, node, &format!("{name}_padded"), job.weight.element);
        node = Node::new(
            "Slice",
            [
                padded,
                ints(graph, &[0]),
                ints(graph, &[shape[0] as i64]),
                ints(graph, &[-1]),
            ],
        );
    }
    graph.add_node(node, [output]);
}
