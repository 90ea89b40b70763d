//! Finds the nodes to convert, and the form in which each will read its weight.

use anyhow::Result;

use super::block_weight::{BlockLayout, BlockWeight};
use super::options::{BlockOperator, NBits};
use crate::analysis::roles::Roles;
use crate::kernels::nbits::Format;
use crate::onnx::{DataType, Flow, Graph, NodeId, ScopeId, Weight};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::products::{self, MIN_CHANNELS, Product, ProductOperators};
use crate::ops::shared::tables::Tables;
use crate::ops::shared::views::matrix_view;
use crate::targets::Target;

/// How many columns of two weights are compared at a time.
const COMPARED_COLUMNS: usize = 1024;

/// A node that will read a weight in blocks.
pub struct WeightUse {
    pub reader: WeightReader,
    pub blocks: BlockWeight,
    pub accuracy_level: u8,
    /// Whether an override states the bits, which a budget must then leave alone.
    pub has_stated_bits: bool,
}

pub enum WeightReader {
    Product(Product),
    Lookup(RowLookup),
}

/// A Gather of a table's rows.
#[derive(Clone, Copy)]
pub struct RowLookup {
    pub gather: NodeId,
    pub table: Weight,
}

impl WeightReader {
    /// The node as the model had it.
    pub fn origin(&self) -> NodeId {
        match self {
            Self::Product(product) => product.origin,
            Self::Lookup(lookup) => lookup.gather,
        }
    }

    /// The node that reads the weight now.
    pub fn node(&self) -> NodeId {
        match self {
            Self::Product(product) => product.node,
            Self::Lookup(lookup) => lookup.gather,
        }
    }

    /// Its weight as the right operand of a product. An output layer has its table transposed.
    pub fn matrix(&self) -> Weight {
        match self {
            Self::Product(product) => product.weight,
            Self::Lookup(lookup) => lookup.table.transpose(),
        }
    }
}

/// The products, and then the lookups.
pub fn weight_uses(pass: &mut Pass, options: &NBits) -> Result<Vec<WeightUse>> {
    let formats = NodeFormats::new(pass, options)?;
    let takes_all_tables = options.ops.contains(&BlockOperator::Gather);
    let shares_tables = options.share_tables.unwrap_or(takes_all_tables);
    let lookups = if takes_all_tables || shares_tables {
        find_lookups(pass)?
    } else {
        Vec::new()
    };
    let operators = ProductOperators {
        matmul: options.ops.contains(&BlockOperator::MatMul),
        gemm: options.ops.contains(&BlockOperator::Gemm),
        conv: options.ops.contains(&BlockOperator::Conv),
    };
    let gathers = lookups.iter().map(|lookup| lookup.gather).collect();

    let mut uses = Vec::new();
    for product in products::find(pass, operators, &gathers)? {
        uses.push(formats.use_by(WeightReader::Product(product)));
    }
    let layer_weights: Vec<BlockWeight> = uses.iter().map(|found| found.blocks).collect();
    for lookup in lookups {
        let mut lookup_use = formats.use_by(WeightReader::Lookup(lookup));
        let own = lookup_use.blocks;
        let mut choices = Vec::new();
        if shares_tables {
            choices.extend(tied_layer(pass, own, &layer_weights)?);
        }
        if takes_all_tables {
            if own.format.bits == 4 {
                choices.push(BlockWeight {
                    weight: lookup.table,
                    layout: BlockLayout::Table,
                    ..own
                });
            }
            choices.push(own);
        }
        if choices.is_empty() {
            pass.leave_node(
                lookup.gather,
                "no output layer shares it, and `ops` lacks \"Gather\"",
            );
            continue;
        }
        match best_table(&pass.graph, &choices, pass.target) {
            Some(blocks) => {
                lookup_use.blocks = blocks;
                uses.push(lookup_use);
            }
            None => pass.leave_node(lookup.gather, "the target cannot read it in blocks"),
        }
    }
    Ok(uses)
}

/// The first of the choices that the target has least against.
fn best_table(
    graph: &Graph,
    choices: &[BlockWeight],
    target: Option<Target>,
) -> Option<BlockWeight> {
    let Some(target) = target else {
        return choices.first().copied();
    };
    let usable = choices.iter().filter_map(|blocks| {
        let forms = blocks.table_format(graph, Some(target)).forms();
        Some((target.warning_count(&forms)?, *blocks))
    });
    let (_, best) = usable.min_by_key(|(warnings, _)| *warnings)?;
    Some(best)
}

/// Gives each node its format, from the step's options and their overrides.
struct NodeFormats<'a> {
    options: &'a NBits,
    /// For each override and each node, whether they match.
    matches: Vec<Vec<bool>>,
}

impl<'a> NodeFormats<'a> {
    fn new(pass: &Pass, options: &'a NBits) -> Result<Self> {
        let mut matches = Vec::new();
        for entry in &options.overrides {
            matches.push(pass.matching_nodes(&entry.patterns, "overrides")?);
        }
        Ok(Self { options, matches })
    }

    fn use_by(&self, reader: WeightReader) -> WeightUse {
        let mut stated_bits = None;
        let mut stated_block_size = None;
        let mut accuracy_level = self.options.accuracy_level;
        for (entry, is_match) in self.options.overrides.iter().zip(&self.matches) {
            if is_match[reader.origin().0] {
                stated_bits = entry.bits.or(stated_bits);
                stated_block_size = entry.block_size.or(stated_block_size);
                accuracy_level = entry.accuracy_level.unwrap_or(accuracy_level);
            }
        }
        let weight = reader.matrix();
        let format = Format {
            bits: stated_bits.unwrap_or(self.options.bits),
            block_size: stated_block_size.unwrap_or(self.options.block_size),
            symmetric: self.options.symmetric,
            half_scales: weight.element == DataType::Float16,
        };
        WeightUse {
            reader,
            blocks: BlockWeight {
                weight,
                format,
                layout: BlockLayout::Product,
            },
            accuracy_level,
            has_stated_bits: stated_bits.is_some(),
        }
    }
}

fn find_lookups(pass: &mut Pass) -> Result<Vec<RowLookup>> {
    let gathers = pass.select(|graph, node| graph[node].standard_op() == "Gather");
    let flow = Flow::of(&pass.graph);
    let roles = Roles::of(&pass.graph, &flow);
    let tables = Tables::new(pass, &flow, &roles);
    let mut lookups = Vec::new();
    let mut refusals = Vec::new();
    for gather in gathers {
        let table = tables.of(gather)?;
        match table.and_then(|table| row_lookup(&pass.graph, gather, table)) {
            Ok(lookup) => lookups.push(lookup),
            Err(reason) => refusals.push((gather, reason)),
        }
    }
    for (gather, reason) in refusals {
        pass.leave_node(gather, reason);
    }
    Ok(lookups)
}

/// The lookup, or the reason why GatherBlockQuantized cannot do it.
fn row_lookup(graph: &Graph, gather: NodeId, table: Weight) -> Result<RowLookup, &'static str> {
    let shape = table.shape(graph);
    let axis = graph[gather].int("axis").unwrap_or(0);
    if shape.len() != 2 || !matches!(axis, 0 | -2) {
        return Err("not a lookup of a matrix's rows");
    }
    if shape[1] < MIN_CHANNELS {
        return Err("its rows are too short to fill a block");
    }
    Ok(RowLookup { gather, table })
}

/// The blocks of an output layer that has a lookup's table as its weight, so that both can read them.
/// Exporters often store a transposed copy for the layer, so values are compared too.
fn tied_layer(
    pass: &Pass,
    table: BlockWeight,
    layers: &[BlockWeight],
) -> Result<Option<BlockWeight>> {
    let table_scope = pass.graph[table.weight.source].scope;
    for layer in layers {
        let scope = pass.graph[layer.weight.source].scope;
        let is_visible = scope == ScopeId::MAIN || scope == table_scope;
        if is_visible
            && layer.format == table.format
            && layer.weight.element == table.weight.element
            && have_same_values(pass, layer.weight, table.weight)?
        {
            return Ok(Some(*layer));
        }
    }
    Ok(None)
}

fn have_same_values(pass: &Pass, one: Weight, other: Weight) -> Result<bool> {
    let graph = &pass.graph;
    if one == other {
        return Ok(true);
    }
    if one.shape(graph) != other.shape(graph) {
        return Ok(false);
    }
    let view = matrix_view(graph, one);
    let other_view = matrix_view(graph, other);
    let tensors = pass.tensors;
    for region in view.whole().split(view.rows, COMPARED_COLUMNS) {
        let values = tensors.read_region(one.tensor(graph), view, &region)?;
        if values != tensors.read_region(other.tensor(graph), other_view, &region)? {
            return Ok(false);
        }
    }
    Ok(true)
}
