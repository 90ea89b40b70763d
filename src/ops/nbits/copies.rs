//! Two copies of a model that advance layer by layer: the fp32 model, and one whose weights are being replaced.

use std::collections::{BTreeMap, HashSet};
use std::sync::mpsc::SyncSender;

use anyhow::Result;

use super::layers::{InputLayer, RowProbe, first_group_length};
use super::residual::Residual;
use crate::kernels::drift::{DriftMoments, Paired, StreamRows};
use crate::onnx::{Graph, ValueId};
use crate::ops::runner::{ModelRunner, SampleRuns};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::stages::Stages;
use crate::runtime::{SpilledValue, Summary, Tensor};

/// The fp32 copy runs layers of about this size at a time, and the values that they read wait on disk.
const GROUP_BYTES: u64 = 32 << 20;
const RUNS: SampleRuns = SampleRuns {
    packs_weights: true,
    ..SampleRuns::ALL
};

/// The values of the main graph that show what one product reads, and what it adds to.
#[derive(Clone, Copy)]
pub struct WatchedProduct {
    rows: ValueId,
    residual: Option<Residual>,
}

/// What one layer's watched values are in the fp32 model.
pub type Fp32Values = BTreeMap<ValueId, SpilledValue>;

/// For each layer, the products that can be watched.
pub fn watched_products(
    graph: &Graph,
    probe: &mut RowProbe,
    layers: &[InputLayer],
) -> Result<Vec<Vec<WatchedProduct>>> {
    let uses = graph.uses();
    let mut streams = HashSet::new();
    let mut watched = vec![Vec::new(); layers.len()];
    // Of parallel branches only the last mends the stream, or it would be mended twice.
    for (layer, watched) in layers.iter().zip(&mut watched).rev() {
        for product in &layer.products {
            let Some(rows) = probe.input_rows(product) else {
                continue;
            };
            let mut residual = None;
            if layer.weights.len() == 1
                && let Some(found) = Residual::of(graph, &uses, product)
                && streams.insert(found.stream)
                && let Some(stream) = probe.graph.expose(product.input.scope, found.stream)?
                && let Some(sum) = probe.graph.expose(product.input.scope, found.sum)?
            {
                residual = Some(Residual { stream, sum });
            }
            watched.push(WatchedProduct { rows, residual });
        }
    }
    Ok(watched)
}

/// Sends each layer's values in turn. It stops early if nobody takes them.
pub fn run_fp32_copy(
    runner: &dyn ModelRunner,
    graph: &Graph,
    layers: &[InputLayer],
    watched: &[Vec<WatchedProduct>],
    sender: SyncSender<Fp32Values>,
) -> Result<()> {
    let mut stages = Stages::new(runner, RUNS);
    let mut start = 0;
    while start < layers.len() {
        let end = start + first_group_length(graph, &layers[start..], GROUP_BYTES);
        let mut group = Vec::new();
        let mut wanted = Vec::new();
        for products in &watched[start..end] {
            let mut values = Fp32Values::new();
            for value in products.iter().flat_map(WatchedProduct::in_fp32) {
                values.insert(value, runner.new_spilled_value()?);
            }
            wanted.extend(values.keys());
            group.push(values);
        }
        let later = watched[end..].iter().flatten();
        let later = Vec::from_iter(later.flat_map(WatchedProduct::in_fp32));
        let spill = |sample, tensors: &[Tensor]| {
            for (spilled, tensor) in group.iter().flat_map(BTreeMap::values).zip(tensors) {
                spilled.put(sample, tensor)?;
            }
            Ok(())
        };
        stages.run(graph, &wanted, &later, |_| Summary::Whole, spill)?;

        for values in group {
            if sender.send(values).is_err() {
                return Ok(());
            }
        }
        start = end;
    }
    Ok(())
}

pub struct QuantizedCopy<'a> {
    pub graph: Graph,
    stages: Stages<'a>,
}

impl<'a> QuantizedCopy<'a> {
    pub fn new(runner: &'a dyn ModelRunner, graph: Graph) -> Self {
        let stages = Stages::new(runner, RUNS);
        Self { graph, stages }
    }

    /// Advances to a layer. `later` are the products of all layers after it.
    pub fn measure(
        &mut self,
        pass: &Pass,
        layer: &InputLayer,
        products: &[WatchedProduct],
        later: &[WatchedProduct],
        fp32_values: &Fp32Values,
    ) -> Result<DriftMoments> {
        let mut stream_channels = 0;
        if products.iter().any(|product| product.residual.is_some()) {
            stream_channels = layer.products[0].output_channels(&pass.graph);
        }
        let mut drift = DriftMoments::new(layer.input_channels, stream_channels);
        let pool = pass.tensors.pool;
        let wanted = Vec::from_iter(products.iter().flat_map(WatchedProduct::in_quantized));
        let later = Vec::from_iter(later.iter().flat_map(WatchedProduct::in_quantized));
        let add_sample = |sample, tensors: &[Tensor]| {
            let mut fp32 = BTreeMap::new();
            for (value, spilled) in fp32_values {
                fp32.insert(*value, spilled.get(sample)?);
            }
            let quantized = BTreeMap::from_iter(wanted.iter().zip(tensors));
            let paired = |value| Paired {
                fp32: fp32[&value].floats(),
                quantized: quantized[&value].floats(),
            };
            for product in products {
                let inputs = paired(product.rows);
                let stream = product.residual.map(|residual| StreamRows {
                    before: paired(residual.stream),
                    after: fp32[&residual.sum].floats(),
                });
                pool.install(|| drift.add(inputs, stream));
            }
            Ok(())
        };
        self.stages
            .run(&self.graph, &wanted, &later, |_| Summary::Whole, add_sample)?;
        pool.install(|| drift.flush());
        Ok(drift)
    }
}

impl WatchedProduct {
    fn in_fp32(&self) -> Vec<ValueId> {
        let mut values = self.in_quantized();
        values.extend(self.residual.map(|residual| residual.sum));
        values
    }

    /// The sum is not there before the product has its codes.
    fn in_quantized(&self) -> Vec<ValueId> {
        let mut values = vec![self.rows];
        values.extend(self.residual.map(|residual| residual.stream));
        values
    }
}
