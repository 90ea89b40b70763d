//! Measures how far a converted model's outputs are from the original's.

use anyhow::Result;

use crate::digest::Digest;
use crate::onnx::{Graph, ScopeId};
use crate::ops::runner::{ModelRunner, SampleRuns};
use crate::runtime::{Comparison, Padding, SpilledValue, Tensor, is_present};

pub struct DamageMeter<'a> {
    runner: &'a dyn ModelRunner,
    original: &'a [u8],
    samples: usize,
    /// The original's outputs of real numbers. It runs only once a damage is not in the cache.
    reference: Vec<SpilledValue>,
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

    /// The sum over all outputs of the KL divergence for logits, and of the squared relative error for others.
    pub fn damage_of(&mut self, candidate: &[u8]) -> Result<f64> {
        let question = format!("damage 2 {} {}", self.samples, Digest::of(candidate));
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
        let mut comparison = Comparison::default();
        let mut compare = |sample: usize, outputs: Vec<Tensor>| {
            let reference = self.reference.iter().map(|output| output.get(sample));
            let reference: Vec<Tensor> = reference.collect::<Result<_>>()?;
            comparison.add(&reference, &outputs, &Padding::default());
            Ok(())
        };
        let runs = SampleRuns::first(self.samples);
        self.runner
            .run(&without_presents(candidate)?, runs, &mut compare)?;

        let mut damage = 0.0;
        for output in comparison.finish().outputs {
            damage += match output.kl {
                Some(divergence) if output.name.ends_with("logits") => divergence,
                _ => output.relative_error.powi(2),
            };
        }
        // JSON has no infinity.
        Ok(damage.min(f64::MAX))
    }

    fn run_original(&mut self) -> Result<()> {
        let mut keep = |sample: usize, mut outputs: Vec<Tensor>| {
            outputs.retain(Tensor::is_real);
            for (index, output) in outputs.iter().enumerate() {
                if sample == 0 {
                    self.reference.push(self.runner.new_spilled_value()?);
                }
                self.reference[index].put(sample, output)?;
            }
            Ok(())
        };
        let runs = SampleRuns::first(self.samples);
        self.runner
            .run(&without_presents(self.original)?, runs, &mut keep)
    }
}

/// A decoder's keys and values matter only through its logits, which they would outweigh.
fn without_presents(model: &[u8]) -> Result<Vec<u8>> {
    let graph = Graph::decode(model)?;
    let all = &graph[ScopeId::MAIN].outputs;
    let mut judged = all.clone();
    judged.retain(|output| !is_present(&graph[*output].name));
    if judged.is_empty() || judged.len() == all.len() {
        return graph.encode();
    }
    graph.part(&[], &judged)?.0.encode()
}
