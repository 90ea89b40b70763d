//! Finds the nodes to convert, and the form in which each reads its weight.

use anyhow::Result;

use super::{NBits, Target};
use crate::kernels::nbits::Format;
use crate::onnx::{DataType, Flow, Graph, NodeId, ScopeId, Weight};
use crate::ops::shared::pass::{Pass, matrix_view};
use crate::ops::shared::products::{self, Product, Wanted};
use crate::ops::shared::roles::Roles;
use crate::ops::shared::tables::Tables;

pub struct Site {
    /// The node as the model had it.
    pub origin: NodeId,
    /// `None` for a Gather.
    pub product: Option<Product>,
    pub job: Job,
    /// Whether an override states the bits.
    pub is_pinned: bool,
}

/// One quantized form of a weight. All sites with the same job share its tensors.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Job {
    pub weight: Weight,
    pub format: Format,
    /// In GatherBlockQuantized's own 4-bit form, and not in that of MatMulNBits, which it can read too.
    pub is_table: bool,
}

impl Job {
    pub fn blocks(self, graph: &Graph) -> usize {
        let shape = self.weight.shape(graph);
        let height = shape[shape.len() - if self.is_table { 1 } else { 2 }];
        shape.iter().product::<usize>() / height * height.div_ceil(self.format.block_size)
    }

    /// The size of its tensors, if it had this many bits.
    pub fn bytes_at(self, graph: &Graph, bits: usize) -> u64 {
        let Format {
            block_size,
            symmetric,
            half_scales,
            ..
        } = self.format;
        let (count, blocks) = (
            self.weight.tensor(graph).element_count(),
            self.blocks(graph),
        );
        let codes = if self.is_table && bits == 4 {
            count
        } else {
            blocks * block_size
        };
        ((codes * bits
            + blocks * (if half_scales { 16 } else { 32 } + if symmetric { 0 } else { bits }))
            / 8) as u64
    }
}

pub fn find(pass: &mut Pass, options: &NBits) -> Result<Vec<Site>> {
    let matches = options
        .overrides
        .iter()
        .map(|entry| entry.patterns.matching_nodes(&pass.graph, "overrides"));
    let matches: Vec<Vec<bool>> = matches.collect::<Result<_>>()?;
    let site = |origin: NodeId, weight: Weight, product| {
        let entries = options
            .overrides
            .iter()
            .zip(&matches)
            .rev()
            .filter(|(_, matches)| matches[origin.0]);
        let bits = entries.clone().find_map(|(entry, _)| entry.bits);
        let format = Format {
            bits: bits.unwrap_or(options.bits),
            block_size: { entries }
                .find_map(|(entry, _)| entry.block_size)
                .unwrap_or(options.block_size),
            symmetric: options.symmetric,
            half_scales: weight.element == DataType::Float16,
        };
        Site {
            origin,
            product,
            job: Job {
                weight,
                format,
                is_table: false,
            },
            is_pinned: bits.is_some(),
        }
    };

    let wants = |target| options.ops.contains(&target);
    let lookups = if wants(Target::Gather) {
        lookups(pass)?
    } else {
        Vec::new()
    };
    let wanted = Wanted {
        matmul: wants(Target::MatMul),
        gemm: wants(Target::Gemm),
        conv: wants(Target::Conv),
    };
    let products = products::find(
        pass,
        wanted,
        &lookups.iter().map(|(node, _)| *node).collect(),
    )?;
    let mut sites: Vec<Site> = products
        .into_iter()
        .map(|product| site(product.origin, product.weight, Some(product)))
        .collect();
    for (node, table) in lookups {
        let mut lookup = site(node, table.transpose(), None);
        match tied_job(pass, lookup.job, &sites)? {
            Some(job) => lookup.job = job,
            None if lookup.job.format.bits == 4 => {
                (lookup.job.weight, lookup.job.is_table) = (table, true)
            }
            None => {}
        }
        sites.push(lookup);
    }
    Ok(sites)
}

fn lookups(pass: &mut Pass) -> Result<Vec<(NodeId, Weight)>> {
    let gathers = pass.select(|graph, node| graph[node].standard_op() == "Gather");
    let (graph, flow) = (&pass.graph, Flow::of(&pass.graph));
    let roles = Roles::of(graph, &flow);
    let tables = Tables::new(pass, &flow, &roles);
    let judge = |node: NodeId| {
        let by_rows = graph[node]
            .int("axis")
            .is_none_or(|axis| matches!(axis, 0 | -2));
        let fits = |table: Weight| match table.shape(graph)[..] {
            [_, width] if by_rows && width >= products::MIN_CHANNELS => Ok(table),
            [_, _] if by_rows => Err("its rows are too short to fill a block"),
            _ => Err("not a lookup of a matrix's rows"),
        };
        Ok((node, tables.of(node)?.and_then(fits)))
    };
    let verdicts: Vec<_> = gathers.into_iter().map(judge).collect::<Result<_>>()?;
    let accept = |(node, verdict): (NodeId, Result<Weight, &str>)| {
        Some((
            node,
            verdict
                .inspect_err(|reason| pass.leave_node(node, reason))
                .ok()?,
        ))
    };
    Ok(verdicts.into_iter().filter_map(accept).collect())
}

/// The job of an output layer that has a lookup's table as its weight. Exporters often store a transposed copy.
fn tied_job(pass: &Pass, lookup: Job, sites: &[Site]) -> Result<Option<Job>> {
    let (graph, table) = (&pass.graph, lookup.weight);
    let is_in_reach = |other: Weight| {
        [ScopeId::MAIN, graph[table.source].scope].contains(&graph[other.source].scope)
    };
    for job in sites
        .iter()
        .filter(|site| site.product.is_some())
        .map(|site| site.job)
    {
        let may_be = job.format == lookup.format
            && job.weight.element == table.element
            && is_in_reach(job.weight);
        if may_be && (job.weight == table || has_same_values(pass, job.weight, table)?) {
            return Ok(Some(job));
        }
    }
    Ok(None)
}

fn has_same_values(pass: &Pass, one: Weight, other: Weight) -> Result<bool> {
    let graph = &pass.graph;
    if one.shape(graph) != other.shape(graph) {
        return Ok(false);
    }
    let view = matrix_view(graph, one);
    for region in view.whole().split(view.rows, 1024) {
        let read = |weight: Weight| {
            pass.tensors
                .read_region(weight.tensor(graph), matrix_view(graph, weight), &region)
        };
        if read(one)? != read(other)? {
            return Ok(false);
        }
    }
    Ok(true)
}
