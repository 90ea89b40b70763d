//! Replaces each product and each lookup with a node that reads its weight in blocks.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use anyhow::Result;

use super::block_weight::{BlockLayout, BlockWeight};
use super::find::{WeightReader, WeightUse};
use crate::onnx::{DataType, Graph, Node, NodeId, Opset, TensorProto, ValueId, Weight};
use crate::ops::shared::products::Product;
use crate::targets::{TableFormat, Target};
use crate::tensors::Evaluator;

/// The first IR version with 4-bit tensors.
const FOUR_BIT_TYPES: i64 = 10;

/// Raising the opset converts every node, so it must come before any node of the newer form is added.
pub fn require_opset(graph: &mut Graph, uses: &[WeightUse]) -> Result<()> {
    for weight_use in uses {
        if let WeightReader::Lookup(_) = weight_use.reader
            && has_padded_rows(graph, weight_use.blocks)
        {
            graph.require_opset(Opset::V11)?;
        }
    }
    Ok(())
}

/// Has a copy of the graph, which is only to be watched, read one weight in blocks.
pub fn in_probe(
    probe: &mut Graph,
    evaluator: Evaluator,
    uses: &[WeightUse],
    blocks: BlockWeight,
    tensors: Vec<TensorProto>,
) -> Result<()> {
    let mut values = Vec::new();
    for (suffix, tensor) in blocks.with_suffixes(tensors) {
        values.push(probe.derive_initializer(blocks.weight.source, &suffix, tensor));
    }
    let readers = uses.iter().filter(|reader| reader.blocks == blocks);
    nodes(
        probe,
        evaluator,
        None,
        readers,
        &BTreeMap::from([(blocks, values)]),
    )
}

pub fn nodes<'a>(
    graph: &mut Graph,
    evaluator: Evaluator,
    target: Option<Target>,
    uses: impl IntoIterator<Item = &'a WeightUse>,
    initializers: &BTreeMap<BlockWeight, Vec<ValueId>>,
) -> Result<()> {
    let mut stated_zero_points = BTreeMap::new();
    for WeightUse {
        reader,
        blocks,
        accuracy_level,
        ..
    } in uses
    {
        let tensors = &initializers[blocks];
        match reader {
            WeightReader::Product(product) => {
                replace_product(graph, product, *blocks, tensors, *accuracy_level);
            }
            WeightReader::Lookup(lookup) => {
                let mut tensors = tensors.clone();
                let format = blocks.table_format(graph, target);
                if format.has_zero_points && blocks.format.symmetric {
                    let stated = match stated_zero_points.entry(*blocks) {
                        Entry::Occupied(entry) => *entry.get(),
                        Entry::Vacant(entry) => *entry.insert(add_middle_zero_points(
                            graph,
                            evaluator,
                            blocks.weight,
                            format,
                        )?),
                    };
                    tensors.push(stated);
                }
                replace_gather(graph, lookup.gather, *blocks, &tensors);
            }
        }
    }
    Ok(())
}

fn replace_product(
    graph: &mut Graph,
    product: &Product,
    blocks: BlockWeight,
    tensors: &[ValueId],
    accuracy_level: u8,
) {
    let mut node = product
        .packed_node(graph, "MatMulNBits", &blocks.suffix(), tensors)
        .with_int("bits", blocks.format.bits as i64)
        .with_int("block_size", blocks.format.block_size as i64);
    if accuracy_level != 0 {
        node.set_int("accuracy_level", accuracy_level.into());
    }
    product.replace(graph, node);
}

fn replace_gather(graph: &mut Graph, gather: NodeId, blocks: BlockWeight, tensors: &[ValueId]) {
    let gather = graph[gather].clone();
    let Some(output) = gather.output(0) else {
        return;
    };
    let name = graph[output].name.clone();
    let shape = blocks.weight.shape(graph);

    let mut codes = tensors[0];
    match blocks.layout {
        BlockLayout::Table => graph.require_ir_version(FOUR_BIT_TYPES),
        // MatMulNBits has an axis for the blocks of each row, and the lookup needs whole rows.
        BlockLayout::Product => {
            let rows = add_ints(graph, output, &[shape[1] as i64, -1]);
            let flatten = Node::new("Reshape", [codes, rows]);
            let name = format!("{name}_codes");
            codes = graph.emit(gather.scope, flatten, &name, DataType::Uint8);
        }
    }
    let mut inputs = vec![Some(codes), gather.input(1)];
    inputs.extend(tensors[1..].iter().copied().map(Some));
    let mut node = Node::microsoft("GatherBlockQuantized", inputs)
        .named_after(&gather, &blocks.suffix())
        .with_int("gather_axis", 0)
        .with_int("quantize_axis", 1)
        .with_int("block_size", blocks.format.block_size as i64);
    // Runtimes from before 8-bit tables do not know the attribute.
    if blocks.format.bits == 8 {
        node.set_int("bits", 8);
    }

    if has_padded_rows(graph, blocks) {
        let name = format!("{name}_padded");
        let padded = graph.emit(gather.scope, node, &name, blocks.weight.element);
        let start = add_ints(graph, output, &[0]);
        let end = add_ints(graph, output, &[shape[0] as i64]);
        let last_axis = add_ints(graph, output, &[-1]);
        node = Node::new("Slice", [padded, start, end, last_axis]);
    }
    graph.add_node(node, [output]);
}

/// The zero points that a symmetric packed table implies: the middle code, for each block.
fn add_middle_zero_points(
    graph: &mut Graph,
    evaluator: Evaluator,
    matrix: Weight,
    format: TableFormat,
) -> Result<ValueId> {
    let rows = matrix.shape(graph)[1];
    let row_bytes = (format.width / format.block_size * format.bits).div_ceil(8);
    let middle_codes = if format.bits == 4 { 0x88 } else { 0x80 };
    let bytes = vec![middle_codes; rows * row_bytes];
    let tensor = evaluator.store(DataType::Uint8, &[rows, row_bytes], &bytes)?;
    Ok(graph.derive_initializer(matrix.source, &matrix.suffix("_zero_points"), tensor))
}

/// Whether a lookup gives rows that are filled up to whole blocks.
fn has_padded_rows(graph: &Graph, blocks: BlockWeight) -> bool {
    blocks.layout == BlockLayout::Product
        && !blocks.weight.shape(graph)[0].is_multiple_of(blocks.format.block_size)
}

fn add_ints(graph: &mut Graph, beside: ValueId, values: &[i64]) -> ValueId {
    graph.derive_initializer(beside, "_dims", TensorProto::from_ints(values))
}
