//! Sorts weights into layers by the rows that they multiply, and measures the moments of those rows.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::block_weight::BlockWeight;
use super::find::{WeightReader, WeightUse};
use crate::kernels::moments::Moments;
use crate::onnx::{Graph, ValueId, Weight};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::products::{Product, ProductInput, WeightSide};
use crate::ops::shared::stages::Stages;
use crate::runtime::{Summary, Tensor};

/// Weights that multiply the same rows, and so share their moments.
#[derive(Clone)]
pub struct InputLayer<'a> {
    /// One product for each distinct input of its weights.
    pub products: Vec<&'a Product>,
    pub input_channels: usize,
    /// Whether its moments are those of all pairs of channels, and not only each channel's own.
    pub has_full_moments: bool,
    /// What the model's runner caches its moments under.
    pub question: String,
    pub weights: BTreeSet<BlockWeight>,
}

/// All that reads one weight.
#[derive(Default)]
struct WeightReads<'a> {
    products: BTreeMap<&'a ProductInput, &'a Product>,
    forms: BTreeSet<BlockWeight>,
}

/// The layers, in the order in which the model computes their inputs.
pub fn layers_of<'a>(
    graph: &Graph,
    uses: &'a [WeightUse],
    has_full_moments: bool,
) -> Result<Vec<InputLayer<'a>>> {
    let mut weights: BTreeMap<Weight, WeightReads> = BTreeMap::new();
    for weight_use in uses {
        if let WeightReader::Product(product) = &weight_use.reader {
            let reads = weights.entry(product.weight).or_default();
            reads.products.entry(&product.input).or_insert(product);
            reads.forms.insert(weight_use.blocks);
        }
    }
    let mut layers: BTreeMap<Vec<&ProductInput>, InputLayer> = BTreeMap::new();
    for (weight, reads) in weights {
        let inputs: Vec<&ProductInput> = reads.products.keys().copied().collect();
        let products: Vec<&Product> = reads.products.into_values().collect();
        let input_channels = products[0].input_channels(graph);
        let question = moments_question(graph, &inputs, has_full_moments);
        let layer = layers.entry(inputs).or_insert(InputLayer {
            products,
            input_channels,
            has_full_moments,
            question,
            weights: BTreeSet::new(),
        });
        ensure!(
            layer.input_channels == input_channels,
            "weights `{}` and `{}` multiply the same value, but differ in their input channels; add one to `exclude`",
            graph[layer.products[0].weight.source].name,
            graph[weight.source].name
        );
        layer.weights.extend(reads.forms);
    }
    Ok(layers.into_values().collect())
}

pub fn weight_bytes(graph: &Graph, layers: &[InputLayer]) -> u64 {
    let weights = layers.iter().flat_map(|layer| &layer.weights);
    weights
        .map(|blocks| blocks.weight.tensor(graph).byte_length())
        .sum()
}

/// How many of the first layers fit into `room`, with their moments. The first always does.
pub fn first_group_length(graph: &Graph, layers: &[InputLayer], room: u64) -> usize {
    let mut bytes = 0;
    for (index, layer) in layers.iter().enumerate() {
        let moment_count = Moments::count(layer.input_channels, layer.has_full_moments);
        bytes += weight_bytes(graph, &layers[index..=index]) + 4 * moment_count as u64;
        if bytes > room {
            return index.max(1);
        }
    }
    layers.len()
}

/// Released caches hold moments under exactly this text, which is why it spells out types that are gone.
fn moments_question(graph: &Graph, inputs: &[&ProductInput], has_full_moments: bool) -> String {
    let mut entries = Vec::new();
    for input in inputs {
        let side = match &input.side {
            WeightSide::Right => "Right".to_owned(),
            WeightSide::Left => "Left".to_owned(),
            WeightSide::Kernel { strides } => format!("Kernel({strides:?})"),
        };
        entries.push(format!(
            "(Input {{ activation: ValueId({}), scope: ScopeId({}), side: {side} }}, {:?})",
            input.activation.0, input.scope.0, graph[input.activation].name
        ));
    }
    format!("moments 1 {has_full_moments} [{}]", entries.join(", "))
}

/// A copy of a graph in which the rows that some layers multiply can be watched.
pub struct RowProbe<'a> {
    pub graph: Graph,
    /// The value of the main graph that holds each input's rows. One inside a loop has none.
    rows: BTreeMap<&'a ProductInput, Option<ValueId>>,
}

impl<'a> RowProbe<'a> {
    pub fn new(original: &Graph, layers: &[InputLayer<'a>]) -> Result<Self> {
        let mut graph = original.clone();
        let mut rows = BTreeMap::new();
        for product in layers.iter().flat_map(|layer| &layer.products) {
            if let Entry::Vacant(entry) = rows.entry(&product.input) {
                let value = product.add_input_rows(&mut graph);
                entry.insert(graph.expose(product.input.scope, value)?);
            }
        }
        Ok(Self { graph, rows })
    }

    /// Undoes the splitting of Gemms. Steps share cached moments, so the last bits must not depend on which
    /// of those a step has split.
    pub fn with_whole_gemms(mut self, original: &Graph) -> Self {
        for node in original.node_ids() {
            if original[node].standard_op() == "Gemm"
                && let Some(output) = original[node].output(0)
            {
                self.graph[output].producer = Some(node);
            }
        }
        self
    }

    /// Runs the probe through `stages`, and gives each layer's encoded moments. `later` are all the
    /// layers that further calls may measure.
    pub fn measure(
        &self,
        pass: &Pass,
        stages: &mut Stages,
        layers: &[&InputLayer],
        later: &[InputLayer],
    ) -> Result<Vec<Vec<u8>>> {
        let mut moments = Vec::new();
        let mut wanted = Vec::new();
        // For each layer, where its values are among the wanted ones.
        let mut positions = Vec::new();
        for layer in layers {
            moments.push(Moments::new(layer.input_channels, layer.has_full_moments));
            let start = wanted.len();
            wanted.extend(self.rows_of(layer));
            positions.push(start..wanted.len());
        }
        let later: Vec<ValueId> = later.iter().flat_map(|layer| self.rows_of(layer)).collect();
        stages.run(
            &self.graph,
            &wanted,
            &later,
            |_| Summary::Whole,
            |_, outputs| {
                let layers = moments.par_iter_mut().zip(&positions);
                pass.tensors.pool.install(|| {
                    layers.for_each(|(moments, range)| add_rows(moments, &outputs[range.clone()]));
                });
                Ok(())
            },
        )?;
        Ok(moments.into_iter().map(Moments::into_bytes).collect())
    }

    pub fn input_rows(&self, product: &Product) -> Option<ValueId> {
        self.rows[&product.input]
    }

    fn rows_of(&self, layer: &InputLayer) -> Vec<ValueId> {
        let products = layer.products.iter();
        products
            .filter_map(|product| self.input_rows(product))
            .collect()
    }
}

fn add_rows(moments: &mut Moments, outputs: &[Tensor]) {
    for rows in outputs {
        moments.add(rows.floats());
    }
}
