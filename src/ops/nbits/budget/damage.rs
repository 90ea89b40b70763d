//! Measures how far a converted model's outputs are from the original's.

use anyhow::Result;

use crate::digest::Digest;
use crate::onnx::{Graph, ScopeId};
use crate::ops::runner::ModelRunner;
use crate::runtime::{Comparison, OutputTensor, SpilledOutput};

pub struct DamageMeter<'a> {
    runner: &'a dyn ModelRunner,
    original: &'a [u8],
    samples: usize,
    /// The original's outputs of numbers. It runs only once a damage is not in the cache.
    reference: Vec<SpilledOutput>,
}

impl<'a> DamageMeter<'a> {
    pub fn new(runner: &'a dyn ModelRunner, original: &'a [u8], samples: usize) -> Self {
        Self {
            runner,
            original,
            samples,
            reference: Vec::new(),
        }
    }

    /// The KL divergence of logits, or for other models the sum of the outputs' squared relative errors.
    pub fn damage_of(&mut self, candidate: &[u8]) -> Result<f64> {
        let question = format!("damage 1 {} {}", self.samples, Digest::of(candidate));
        let runner = self.runner;
        let answers = runner.remember(&[question], &mut |_| {
            Ok(vec![serde_json::to_vec(&self.measure(candidate)?)?])
        })?;
        Ok(serde_json::from_slice(&answers[0])?)
    }

    fn measure(&mut self, candidate: &[u8]) -> Result<f64> {
        if self.reference.is_empty() {
            self.run_original()?;
        }
        let candidate = JudgedModel::new(candidate)?;
        let mut comparison = Comparison::default();
        let mut compare = |sample: usize, mut outputs: Vec<OutputTensor>| {
            outputs.retain(SpilledOutput::can_hold);
            let reference = self.reference.iter().map(|output| output.get(sample));
            comparison.add(
                &reference.collect::<Result<Vec<_>>>()?,
                &outputs,
                None,
                None,
            )
        };
        self.runner
            .run(&candidate.model, self.samples, &[], &mut compare)?;

        let mut damage = 0.0;
        for output in comparison.finish().outputs {
            if !self.is_real(&output.name) {
                continue;
            }
            damage += match output.kl {
                Some(divergence) if candidate.has_logits => divergence,
                _ => output.relative_error.powi(2),
            };
        }
        // JSON has no infinity.
        Ok(damage.min(f64::MAX))
    }

    fn run_original(&mut self) -> Result<()> {
        let original = JudgedModel::new(self.original)?;
        let mut keep = |sample: usize, mut outputs: Vec<OutputTensor>| {
            outputs.retain(SpilledOutput::can_hold);
            for (index, output) in outputs.iter().enumerate() {
                if sample == 0 {
                    let samples = self.runner.new_spilled_value()?;
                    self.reference.push(SpilledOutput::like(output, samples));
                }
                self.reference[index].put(sample, output)?;
            }
            Ok(())
        };
        self.runner
            .run(&original.model, self.samples, &[], &mut keep)
    }

    /// Whether an output holds real numbers, and not indices or flags.
    fn is_real(&self, name: &str) -> bool {
        let mut outputs = self.reference.iter();
        outputs.any(|output| output.name == name && output.is_real)
    }
}

/// A model with only the outputs that it is judged by: its logits if it has any, or else all.
struct JudgedModel {
    model: Vec<u8>,
    has_logits: bool,
}

impl JudgedModel {
    fn new(model: &[u8]) -> Result<Self> {
        let mut graph = Graph::decode(model)?;
        let mut outputs = graph[ScopeId::MAIN].outputs.iter().copied();
        let logits = outputs.find(|output| graph[*output].name.ends_with("logits"));
        if let Some(logits) = logits {
            (graph, _) = graph.part(&[], &[logits])?;
        }
        Ok(Self {
            model: graph.encode()?,
            has_logits: logits.is_some(),
        })
    }
}
