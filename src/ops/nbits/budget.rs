//! Picks 4 bits, 8 bits or float for each weight, from the damage that quantizing it alone does to the outputs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, Result, ensure};
use bytesize::ByteSize;
use petgraph::unionfind::UnionFind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::knapsack::Knapsack;
use super::pack::Packer;
use super::sites::{self, Job};
use super::{NBits, Override};
use crate::digest::Digest;
use crate::onnx::{Graph, ScopeId};
use crate::ops::op::{Context, Converted};
use crate::ops::runner::ModelRunner;
use crate::ops::shared::pass::Pass;
use crate::ops::shared::selection::Globs;
use crate::ops::shared::selection::pattern_for;
use crate::runtime::{Comparison, OutputTensor};
use crate::spelling;

/// Four more bits make the steps 16 times finer, and damage goes by their square.
const DAMAGE_LEFT_AT_8_BITS: f64 = 1.0 / 256.0;
/// Sizes are estimated by the weights alone, and corrected by a look at the real file.
const CORRECTIONS: usize = 6;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Value", into = "Value")]
#[schemars(with = "Value", extend("type" = ["string", "integer"]))]
pub enum Budget {
    Bytes(u64),
    Gate,
}

/// The nodes that share a weight or a name, and so get one precision.
#[derive(Default)]
struct WeightGroup {
    patterns: BTreeSet<String>,
    /// At the step's own `bits`, at 8 bits, and in float.
    bytes: [u64; 3],
}

struct Search<'a> {
    options: &'a NBits,
    model: &'a [u8],
    context: Context<'a>,
    runner: &'a dyn ModelRunner,
    packer: Packer,
    units: Vec<WeightGroup>,
}

impl Budget {
    pub(super) fn meet(
        self,
        options: &NBits,
        model: &[u8],
        context: &Context,
    ) -> Result<Converted> {
        let (runner, mut packer) = (
            context.runner.context("the step has no `calibration`")?,
            Packer::default(),
        );
        let smallest = options.convert(model, context, &mut packer)?.model;
        let (least, units) = (
            runner.published_bytes(&smallest)?,
            units(options, model, context)?,
        );
        if let Self::Bytes(limit) = self {
            ensure!(
                least <= limit,
                "its budget is {limit} bytes, and with every weight at {} bits it has {least}; raise `budget`, \
                 add to `ops`, or take a larger `block_size`",
                options.bits
            );
        }
        let mut search = Search {
            options,
            model,
            context: Context {
                progress: &|_, _| (),
                ..*context
            },
            runner,
            packer,
            units,
        };
        let knapsack = search.measure(context.progress)?;
        let levels = match self {
            Self::Bytes(limit) => search.within(&knapsack, least, limit)?,
            Self::Gate => search.passing(&knapsack)?,
        };
        let Converted {
            model,
            mut coverage,
        } = search.convert(&search.at(&levels))?;
        coverage
            .iter_mut()
            .for_each(|coverage| coverage.choice = Some(search.at(&levels).precision_lines()));
        Ok(Converted { model, coverage })
    }
}

impl Search<'_> {
    fn measure(&mut self, progress: &(dyn Fn(u64, u64) + Sync)) -> Result<Knapsack> {
        let (mut reference, mut measured) = (Vec::new(), Vec::new());
        let left = if self.options.bits == 8 {
            1.0
        } else {
            DAMAGE_LEFT_AT_8_BITS
        };
        for unit in 0..self.units.len() {
            let damage = self.damage(unit, &mut reference)?;
            measured.push((self.units[unit].bytes, [damage, damage * left, 0.0]));
            progress(unit as u64 + 1, self.units.len() as u64);
        }
        Ok(Knapsack::new(&measured))
    }

    /// The KL divergence of logits, or for other models the sum of the outputs' squared relative errors.
    fn damage(&mut self, unit: usize, reference: &mut Vec<Vec<OutputTensor>>) -> Result<f64> {
        let mut alone = NBits {
            only: Globs::default(),
            ..self.options.clone()
        };
        alone.only.extend(self.units[unit].patterns.clone());
        let (candidate, samples) = (self.convert(&alone)?.model, self.options.budget_samples);
        let question = format!("damage 1 {samples} {}", Digest::of(&candidate));
        let answers = self.runner.remember(&[question], &mut |_| {
            if reference.is_empty() {
                self.runner.run(
                    &only_logits(self.model)?.0,
                    samples,
                    &[],
                    &mut |_, outputs| {
                        reference.push(outputs);
                        Ok(())
                    },
                )?;
            }
            let ((candidate, has_logits), mut comparison) =
                (only_logits(&candidate)?, Comparison::default());
            self.runner
                .run(&candidate, samples, &[], &mut |index, outputs| {
                    comparison.add(&reference[index], &outputs, None, None)
                })?;
            let is_real = |name: &str| {
                reference[0]
                    .iter()
                    .any(|output| output.name == name && output.is_real())
            };
            let outputs = comparison
                .finish()
                .outputs
                .into_iter()
                .filter(|output| is_real(&output.name));
            let damages = outputs.map(|output| {
                output
                    .kl
                    .filter(|_| has_logits)
                    .unwrap_or(output.relative_error.powi(2))
            });
            Ok(vec![serde_json::to_vec(
                &damages.sum::<f64>().min(f64::MAX),
            )?])
        })?;
        Ok(serde_json::from_slice(&answers[0])?)
    }

    /// The levels of the largest file found that fits.
    fn within(&mut self, knapsack: &Knapsack, least: u64, limit: u64) -> Result<Vec<usize>> {
        let limit = limit.min(u64::MAX / 4) as i64;
        let (mut room, mut best) = (limit - least as i64, (0, knapsack.first(0)));
        for _ in 0..CORRECTIONS {
            let choice = knapsack.fill(room, limit / 50);
            let candidate = self.convert(&self.at(&choice.levels))?.model;
            let bytes = self.runner.published_bytes(&candidate)? as i64;
            room = choice.bytes + limit - bytes;
            if (best.0..=limit).contains(&bytes)
                && std::mem::replace(&mut best, (bytes, choice.levels)).0 == bytes
            {
                break;
            }
        }
        Ok(best.1)
    }

    /// The fewest upgrades with which the gate passes, by bisection. If it never does, the gate will say why.
    fn passing(&mut self, knapsack: &Knapsack) -> Result<Vec<usize>> {
        let (mut low, mut high) = (0, knapsack.upgrade_count());
        while low < high {
            let middle = low.midpoint(high);
            let candidate = self.convert(&self.at(&knapsack.first(middle)))?.model;
            (low, high) = if self.runner.passes_gate(&candidate)? {
                (low, middle)
            } else {
                (middle + 1, high)
            };
        }
        Ok(knapsack.first(low))
    }

    /// The options that a recipe would state for these levels.
    fn at(&self, levels: &[usize]) -> NBits {
        let patterns = |wanted| {
            self.units
                .iter()
                .zip(levels)
                .filter(move |(_, level)| **level == wanted)
                .flat_map(|(unit, _)| unit.patterns.clone())
        };
        let (mut options, mut eight) = (
            self.options.clone(),
            Override {
                patterns: Globs::default(),
                bits: Some(8),
                block_size: None,
            },
        );
        eight
            .patterns
            .extend(patterns(1).filter(|_| options.bits != 8));
        options
            .overrides
            .extend(Some(eight).filter(|entry| !entry.patterns.is_empty()));
        options.exclude.extend(patterns(2));
        options
    }

    fn convert(&mut self, options: &NBits) -> Result<Converted> {
        options.convert(self.model, &self.context, &mut self.packer)
    }
}

/// Leaves out those whose bits an override states.
fn units(options: &NBits, model: &[u8], context: &Context) -> Result<Vec<WeightGroup>> {
    let mut pass = Pass::new(model, context, &options.exclude, &options.only)?;
    let sites = sites::find(&mut pass, options)?;
    let graph = &pass.graph;
    // A lookup may share the job of a layer that has a copy of its table.
    let own_weight = |site: &sites::Site| match &site.product {
        Some(product) => Some(product.weight),
        None => graph.weight(graph[site.origin].input(0)?),
    };
    let (mut sets, mut by_label, mut by_source) = (
        UnionFind::new(sites.len()),
        BTreeMap::new(),
        BTreeMap::new(),
    );
    for (index, site) in sites.iter().enumerate() {
        sets.union(
            index,
            *by_label.entry(graph.label(site.origin)).or_insert(index),
        );
        for weight in own_weight(site).into_iter().chain([site.job.weight]) {
            sets.union(index, *by_source.entry(weight.source).or_insert(index));
        }
    }
    let mut units: BTreeMap<usize, WeightGroup> = BTreeMap::new();
    for (label, site) in by_label {
        units
            .entry(sets.find(site))
            .or_default()
            .patterns
            .insert(pattern_for(label));
    }
    for (source, site) in by_source {
        units.entry(sets.find(site)).or_default().bytes[2] += graph
            .constant(source)
            .map_or(0, |tensor| tensor.byte_length());
    }
    let jobs: BTreeMap<Job, usize> = sites
        .iter()
        .enumerate()
        .map(|(index, site)| (site.job, index))
        .collect();
    for (job, site) in jobs {
        for (bytes, bits) in units
            .entry(sets.find(site))
            .or_default()
            .bytes
            .iter_mut()
            .zip([job.format.bits, 8])
        {
            *bytes += job.bytes_at(graph, bits);
        }
    }
    (0..sites.len())
        .filter(|site| sites[*site].is_pinned)
        .for_each(|site| _ = units.remove(&sets.find(site)));
    Ok(units.into_values().collect())
}

/// The model with no other output than its logits, if it has any.
fn only_logits(model: &[u8]) -> Result<(Vec<u8>, bool)> {
    let graph = Graph::decode(model)?;
    let logits = graph[ScopeId::MAIN]
        .outputs
        .iter()
        .find(|output| graph[**output].name.ends_with("logits"))
        .copied();
    let part = logits
        .map(|logits| graph.part(&[], &[logits]))
        .transpose()?;
    Ok((
        part.map_or(graph, |(part, _)| part).encode()?,
        logits.is_some(),
    ))
}

impl NBits {
    fn precision_lines(&self) -> String {
        let entry = |entry: &Override| {
            let keys = [("bits", entry.bits), ("block_size", entry.block_size)];
            let keys: String = keys
                .iter()
                .filter_map(|(key, value)| Some(format!("{key} = {}, ", (*value)?)))
                .collect();
            format!(
                "    {{ {keys}match = {} }},\n",
                spelling::list(entry.patterns.patterns(), "    ")
            )
        };
        let overrides: String = self.overrides.iter().map(entry).collect();
        format!(
            "overrides = [\n{overrides}]\nexclude = {}\n",
            spelling::list(self.exclude.patterns(), "")
        )
        .replace("[\n]", "[]")
    }
}

impl TryFrom<Value> for Budget {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let bytes = value
            .as_u64()
            .or_else(|| Some(value.as_str()?.parse::<ByteSize>().ok()?.as_u64()));
        (value == "verify")
            .then_some(Self::Gate)
            .or(bytes.map(Self::Bytes))
            .ok_or("expected a size such as \"120 MB\", or \"verify\"")
    }
}

impl From<Budget> for Value {
    fn from(budget: Budget) -> Self {
        match budget {
            Budget::Bytes(bytes) => bytes.into(),
            Budget::Gate => "verify".into(),
        }
    }
}
