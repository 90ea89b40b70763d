//! One step for one model, with all that it reads named by digest. It can be sent to another machine.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::command_dir::{CommandFiles, command_input_digests, digest_for_command, run_on_model};
use super::judging::TrialJudge;
use super::key::StepKey;
use super::model_runner::CalibrationRunner;
use super::step_cache::CachedResult;
use crate::digest::Digest;
use crate::engine::inputs::{Artifact, ArtifactStorage, SampleSet};
use crate::engine::session::Session;
use crate::onnx::{DataFiles, FilePlan, Interface, Piece, Segment, lay_out, node_count};
use crate::ops::{ConfiguredOp, Context, Converted, Coverage, Goal, Judge, ModelRunner, Remarks};
use crate::recipe::Gate;
use crate::targets::Target;

/// Converting a graph takes up to 3 kB for each node.
const LARGE_GRAPH_NODES: usize = 50_000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Conversion {
    pub label: String,
    pub op: ConfiguredOp,
    /// The fp32 model.
    pub source: Artifact,
    /// What the step starts from: the fp32 model, or an earlier step's result.
    pub input: Artifact,
    pub calibration: Option<SampleSet>,
    /// The step's gate, if the op aims to meet it, with the samples on which it should.
    pub gate: Option<(Gate, SampleSet)>,
    /// Present if the op adapts to it.
    pub target: Option<Target>,
    /// How the result will be published.
    pub layout: DataFiles,
    pub command_files: CommandFiles,
}

#[derive(Serialize, Deserialize)]
pub struct ConversionResult {
    /// The canonical graph, which names the pieces and expressions of its tensors.
    pub graph: Digest,
    pub coverage: Option<Coverage>,
    #[serde(default)]
    pub remarks: Remarks,
    pub interface: Interface,
    /// About the size of the model as one file.
    pub bytes: u64,
    /// The graph, and the pieces that it reads and the source does not have.
    pub blobs: Vec<Digest>,
}

impl CachedResult for ConversionResult {
    fn blobs(&self) -> &[Digest] {
        &self.blobs
    }
}

impl Conversion {
    /// The layout of a result that is not published.
    pub fn default_layout() -> DataFiles {
        DataFiles {
            wanted: None,
            name: "data".to_owned(),
            chunk_bytes: None,
        }
    }

    pub fn key(&self, session: &Session) -> Result<StepKey> {
        let mut inputs = command_input_digests(session, &self.command_files)?;
        let model = match self.op.op.command() {
            Some(_) => digest_for_command(session, &self.input)?,
            None => self.input.digest,
        };
        inputs.insert("model".to_owned(), model);
        if let Some(samples) = &self.calibration {
            inputs.insert("calibration".to_owned(), samples.digest()?);
            inputs.insert("ONNX Runtime".to_owned(), session.runtime()?.digest());
        }
        if self.op.op.goal() == Some(Goal::Size) {
            // The graph repeats its data file's name, so the length of that counts.
            let layout = (
                self.layout.wanted,
                self.layout.name.len(),
                self.layout.chunk_bytes,
            );
            inputs.insert("data layout".to_owned(), Digest::of_json(&layout)?);
        }
        if let Some((gate, samples)) = &self.gate {
            inputs.insert(
                "gate".to_owned(),
                Digest::of_json(&(gate, samples.digest()?, self.source.digest))?,
            );
        }
        if let Some(target) = self.target {
            inputs.insert("target".to_owned(), Digest::of_json(&target)?);
        }
        Ok(StepKey::new(&self.op, inputs))
    }

    /// Applies the op in this process, and stores the new graph. Fails if a source changed meanwhile.
    pub fn execute(
        &self,
        session: &Session,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<ConversionResult> {
        let input = session.store.read(self.input.digest)?;
        let is_large = self.op.converts_weights() && node_count(&input) >= LARGE_GRAPH_NODES;
        if is_large {
            let thread = session.large_graph_thread.lock();
            return thread.install(|| self.apply_and_store(session, &input, progress));
        }
        self.apply_and_store(session, &input, progress)
    }

    fn apply_and_store(
        &self,
        session: &Session,
        input: &[u8],
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<ConversionResult> {
        let storage = ArtifactStorage::new(session, &self.source);
        let converted = self
            .source
            .while_unchanged(session, || self.apply(input, storage, progress))?;
        let graph = session.store.put(&converted.model)?;

        let (file, data_files) = lay_out(&converted.model, &Self::default_layout())?;
        let mut bytes = 0;
        let mut pieces = Vec::new();
        for plan in data_files.iter().map(|(_, plan)| plan).chain([&file]) {
            bytes += plan.length;
            collect_pieces(plan, &mut pieces);
        }
        let mut blobs = vec![graph];
        blobs.extend(storage.blobs_among(&pieces)?);
        Ok(ConversionResult {
            graph,
            coverage: converted.coverage,
            remarks: converted.remarks,
            interface: Interface::of(&converted.model)?,
            bytes,
            blobs,
        })
    }

    fn apply(
        &self,
        input: &[u8],
        storage: ArtifactStorage,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<Converted> {
        let judge = match (self.op.op.goal(), &self.gate) {
            (Some(Goal::Quality), Some((gate, samples))) => Some(TrialJudge::new(
                storage,
                &self.label,
                self.target,
                gate,
                samples,
            )?),
            _ => None,
        };
        let runner = self.calibration.as_ref().map(|samples| CalibrationRunner {
            source: storage,
            input: self.input.digest,
            label: &self.label,
            samples: samples.clone(),
            for_fitting: judge.as_ref().map(|judge| judge.for_fitting(samples)),
            target: self.target,
            gate: self.gate.as_ref().map(|(gate, samples)| (gate, samples)),
            layout: &self.layout,
        });
        let context = Context {
            tensors: storage.evaluator(),
            runner: runner.as_ref().map(|runner| runner as &dyn ModelRunner),
            judge: judge.as_ref().map(|judge| judge as &dyn Judge),
            target: self.target,
            run_command: &|command, model| {
                run_on_model(storage, command, model, &self.command_files, &self.label)
            },
            progress,
        };
        self.op.op.apply(input, &context)
    }
}

/// Adds the pieces that a file holds, or derives a tensor from.
fn collect_pieces(plan: &FilePlan, pieces: &mut Vec<Piece>) {
    for segment in &plan.segments {
        match segment {
            Segment::Bytes(_) => {}
            Segment::Piece(piece) => pieces.push(piece.clone()),
            Segment::Derived(expression) => {
                for operand in &expression.operands {
                    operand.collect_pieces(pieces);
                }
            }
        }
    }
}
