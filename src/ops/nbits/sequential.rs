//! `sequential`: quantizes the layers in the order in which they run, each from what those before it really give.
//!
//! Two copies of the model advance side by side, one layer at a time: the fp32 model, and one in which each weight is
//! replaced as soon as it has its codes.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use anyhow::{Context, Result};

use super::block_weight::BlockWeight;
use super::calibrated::{CalibratedWeight, CalibratedWeights, InputSeen, WeightKeys};
use super::find::{WeightReader, WeightUse};
use super::layers::{InputLayer, RowProbe, weight_bytes};
use super::replace;
use super::residual::Residual;
use crate::digest::Digest;
use crate::kernels::Simd;
use crate::kernels::drift::{DriftMoments, Paired, StreamRows};
use crate::kernels::sequential::{OtherReader, SequentialQuantizer};
use crate::onnx::{Graph, ValueId};
use crate::ops::runner::{ModelRunner, SampleRuns};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::stages::Stages;
use crate::runtime::{SpilledValue, Summary, Tensor};
use crate::tensors::tensor_digest;

/// Raise this, and the op's version, whenever the same model and samples would give other bytes.
const METHOD_VERSION: u32 = 1;

/// The weights of all `layers`.
pub fn quantize(
    pass: &Pass,
    runner: &dyn ModelRunner,
    uses: &[WeightUse],
    layers: &[InputLayer],
) -> Result<CalibratedWeights> {
    let keys = weight_keys(pass, runner, uses, layers)?;
    let mut weights = keys.recall_all(pass);
    if weights.len() == keys.0.len() {
        return Ok(weights);
    }

    let mut probe = RowProbe::new(&pass.graph, layers)?;
    let watched = watched_products(&pass.graph, &mut probe, layers)?;
    let mut models = ModelCopies::new(runner, probe.graph, uses)?;
    // A table that no layer shares has its codes from the start.
    let forms = uses.iter().map(|weight_use| weight_use.blocks);
    for table in BTreeSet::from_iter(forms.filter(|blocks| !keys.0.contains_key(blocks))) {
        let tensors = table.round_to_nearest(pass)?;
        replace::in_probe(
            &mut models.quantized.graph,
            pass.tensors,
            uses,
            table,
            tensors,
        )?;
    }

    let total_bytes = weight_bytes(&pass.graph, layers);
    let mut tm = [0.0f32; 2];
    for (index, layer) in layers.iter().enumerate() {
        let t0 = std::time::Instant::now();
        let drift = models.measure(pass, layer, &watched[index], &watched[index + 1..].concat())?;
        tm[0] += t0.elapsed().as_secs_f32();
        let t0 = std::time::Instant::now();
        for blocks in &layer.weights {
            let name = pass.weight_name(blocks.weight.source);
            let weight = quantize_weight(pass, layer, *blocks, &drift, other_reader(uses, *blocks));
            let weight = weight.with_context(|| format!("weight `{name}`"))?;
            keys.remember(pass, *blocks, &weight)?;
            let tensors = match weight.seen {
                InputSeen::Nothing => blocks.round_to_nearest(pass)?,
                _ => weight.tensors.clone(),
            };
            replace::in_probe(
                &mut models.quantized.graph,
                pass.tensors,
                uses,
                *blocks,
                tensors,
            )?;
            weights.insert(*blocks, weight);
        }
        tm[1] += t0.elapsed().as_secs_f32();
        (pass.progress)(weight_bytes(&pass.graph, &layers[..=index]), total_bytes);
    }
    eprintln!("TIMES {tm:?} {:?}", models.tm);
    Ok(weights)
}

/// Each weight's codes depend on those of all before it, so each key covers them all.
fn weight_keys(
    pass: &Pass,
    runner: &dyn ModelRunner,
    uses: &[WeightUse],
    layers: &[InputLayer],
) -> Result<WeightKeys> {
    let graph = &pass.graph;
    let mut all_uses = Vec::new();
    for weight_use in uses {
        let blocks = weight_use.blocks;
        all_uses.push((
            weight_use.reader.origin().0,
            tensor_digest(blocks.weight.tensor(graph)),
            blocks.block_format(graph),
            blocks.layout as u8,
            weight_use.accuracy_level,
        ));
    }
    let samples_key = runner.question_key(&format!(
        "sequential {METHOD_VERSION} {:?}",
        Vec::from_iter(std::env::vars().filter(|v| v.0.starts_with("K_")))
    ))?;
    let step_key = Digest::of_json(&(samples_key, all_uses))?;
    let mut keys = BTreeMap::new();
    for (index, blocks) in layers.iter().flat_map(|layer| &layer.weights).enumerate() {
        keys.insert(*blocks, Digest::of_json(&(step_key, index))?);
    }
    Ok(WeightKeys(keys))
}

fn other_reader(uses: &[WeightUse], blocks: BlockWeight) -> OtherReader {
    let mut readers = uses.iter().filter(|weight_use| weight_use.blocks == blocks);
    if readers.any(|weight_use| matches!(weight_use.reader, WeightReader::Lookup(_))) {
        return OtherReader::Lookup;
    }
    OtherReader::None
}

fn quantize_weight(
    pass: &Pass,
    layer: &InputLayer,
    blocks: BlockWeight,
    drift: &DriftMoments,
    other_reader: OtherReader,
) -> Result<CalibratedWeight> {
    let evaluator = pass.tensors;
    let quantizer = evaluator
        .pool
        .install(|| SequentialQuantizer::new(drift, blocks.format, other_reader));
    let Some(quantizer) = quantizer else {
        return Ok(CalibratedWeight {
            seen: InputSeen::Nothing,
            tensors: Vec::new(),
        });
    };
    let source = blocks.weight.tensor(&pass.graph);
    evaluator.require_finite(source)?;
    let tensors = evaluator.store_blocks(
        blocks.block_format(&pass.graph),
        source,
        |columns, values| quantizer.quantize(Simd::best(), columns, values),
    )?;
    Ok(CalibratedWeight {
        seen: InputSeen::of(layer, drift.moments.rows),
        tensors,
    })
}

/// The values of the main graph that show what one product reads, and what it adds to.
#[derive(Clone, Copy)]
struct WatchedProduct {
    rows: ValueId,
    residual: Option<Residual>,
}

/// For each layer, the products that can be watched.
fn watched_products(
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

struct ModelCopies<'a> {
    runner: &'a dyn ModelRunner,
    fp32: ModelCopy<'a>,
    quantized: ModelCopy<'a>,
    tm: [f32; 3],
}

struct ModelCopy<'a> {
    graph: Graph,
    stages: Stages<'a>,
}

impl<'a> ModelCopies<'a> {
    fn new(runner: &'a dyn ModelRunner, graph: Graph, uses: &[WeightUse]) -> Result<Self> {
        let runs = SampleRuns {
            packs_weights: true,
            ..SampleRuns::ALL
        };
        let copy_of = |graph| ModelCopy {
            graph,
            stages: Stages::new(runner, runs),
        };
        let mut quantized = graph.clone();
        replace::require_opset(&mut quantized, uses)?;
        Ok(Self {
            runner,
            fp32: copy_of(graph),
            quantized: copy_of(quantized),
            tm: [0.0; 3],
        })
    }

    /// Advances both copies to a layer. `later` are the products of all layers after it.
    fn measure(
        &mut self,
        pass: &Pass,
        layer: &InputLayer,
        products: &[WatchedProduct],
        later: &[WatchedProduct],
    ) -> Result<DriftMoments> {
        let t0 = std::time::Instant::now();
        // The fp32 values wait on disk for their counterparts.
        let fp32_values = values_of(products, WatchedProduct::in_fp32);
        let spilled = fp32_values.iter().map(|_| self.runner.new_spilled_value());
        let spilled: Vec<SpilledValue> = spilled.collect::<Result<_>>()?;
        let fp32_later = values_of(later, WatchedProduct::in_fp32);
        self.fp32
            .run(&fp32_values, &fp32_later, |sample, tensors| {
                let mut pairs = spilled.iter().zip(tensors);
                pairs.try_for_each(|(spilled, tensor)| spilled.put(sample, tensor))
            })?;
        self.tm[0] += t0.elapsed().as_secs_f32();

        let mut stream_channels = 0;
        if products.iter().any(|product| product.residual.is_some()) {
            stream_channels = layer.products[0].output_channels(&pass.graph);
        }
        let mut drift = DriftMoments::new(layer.input_channels, stream_channels);
        let pool = pass.tensors.pool;
        let values = values_of(products, WatchedProduct::in_quantized);
        let later = values_of(later, WatchedProduct::in_quantized);
        self.quantized.run(&values, &later, |sample, tensors| {
            let t0 = std::time::Instant::now();
            let fp32_tensors = spilled.iter().map(|spilled| spilled.get(sample));
            let fp32_tensors: Vec<Tensor> = fp32_tensors.collect::<Result<_>>()?;
            self.tm[1] += t0.elapsed().as_secs_f32();
            let fp32 = floats_by_value(&fp32_values, &fp32_tensors);
            let quantized = floats_by_value(&values, tensors);
            let paired = |value| Paired {
                fp32: fp32[&value],
                quantized: quantized[&value],
            };
            for product in products {
                let stream = product.residual.map(|residual| StreamRows {
                    before: paired(residual.stream),
                    after: fp32[&residual.sum],
                });
                pool.install(|| drift.add(paired(product.rows), stream));
            }
            self.tm[2] += t0.elapsed().as_secs_f32();
            Ok(())
        })?;
        pool.install(|| drift.flush());
        Ok(drift)
    }
}

impl ModelCopy<'_> {
    fn run(
        &mut self,
        wanted: &[ValueId],
        later: &[ValueId],
        visit: impl FnMut(usize, &[Tensor]) -> Result<()>,
    ) -> Result<()> {
        self.stages
            .run(&self.graph, wanted, later, |_| Summary::Whole, visit)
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

fn values_of(
    products: &[WatchedProduct],
    values: fn(&WatchedProduct) -> Vec<ValueId>,
) -> Vec<ValueId> {
    products.iter().flat_map(values).collect()
}

fn floats_by_value<'t>(values: &[ValueId], tensors: &'t [Tensor]) -> BTreeMap<ValueId, &'t [f32]> {
    let floats = tensors.iter().map(Tensor::floats);
    values.iter().copied().zip(floats).collect()
}
