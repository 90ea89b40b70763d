//! Runs a conversion as a Slurm job. Slurm decides where and when; qbuild only submits, waits and cancels.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::executor::{Executor, LocalExecutor};
use super::job::{Unreachable, upload_job};
use super::sbatch::{JobRequest, SbatchSettings};
use super::slurm_queue::{SubmittedJob, slurm_command};
use super::slurm_state::JobState;
use crate::digest::Digest;
use crate::engine::events::Event;
use crate::engine::options::SlurmOptions;
use crate::engine::schedule::JobSlot;
use crate::engine::session::Session;
use crate::engine::work::{Conversion, ConversionResult};
use crate::ops::end_of_log;
use crate::store::RecordKind;

const ATTEMPTS: u32 = 3;

/// Names and paths reach the job as arguments, so no shell reads them, and no `--export` drops them.
const SCRIPT: &str = "#!/bin/sh\nexport ORT_DYLIB_PATH=\"$1\"\nshift\nexec \"$@\"\n";

/// A job can neither read its inputs nor answer without the remote.
#[derive(Debug, thiserror::Error)]
#[error("without the remote, steps run on this machine and not on Slurm")]
pub struct RemoteLost;

#[derive(Debug, thiserror::Error)]
#[error("its Slurm job was given up, since the build failed")]
pub struct JobCancelled;

pub struct SlurmExecutor<'a>(pub &'a SlurmOptions);

impl Executor for SlurmExecutor<'_> {
    fn run(
        &self,
        session: &Session,
        conversion: &Conversion,
        key: Digest,
        slot: &JobSlot,
    ) -> Result<ConversionResult> {
        let is_worth_a_job =
            conversion.op.converts_weights() && conversion.input.bytes >= self.0.min_bytes;
        if !is_worth_a_job {
            return LocalExecutor.run(session, conversion, key, slot);
        }
        let settings = SbatchSettings::new(&self.0.arguments)?;
        run_as_job(session, &settings, conversion, key, slot)
    }
}

fn run_as_job(
    session: &Session,
    settings: &SbatchSettings,
    conversion: &Conversion,
    key: Digest,
    slot: &JobSlot,
) -> Result<ConversionResult> {
    let label = &conversion.label;
    let logs = session.scratch_folder()?;
    let mut mebibytes = memory_needed(session, conversion)? >> 20;
    let mut replace_inputs = false;
    let mut attempt = 1;
    loop {
        let sending = session.activity(format!("sending {label}"));
        let spec = upload_job(session, conversion, key, replace_inputs)?.ok_or(RemoteLost)?;
        drop(sending);
        slot.release();
        ensure!(!session.is_stopping(), JobCancelled);

        let log = std::path::absolute(logs.path().join(format!("{attempt}.log")))?;
        let request = JobRequest {
            name: format!("qbuild {label}"),
            mebibytes,
            log: &log,
        };
        let job = submit(
            settings,
            &request,
            job_arguments(session, conversion, spec)?,
        )?;
        let id = job.number().to_string();
        session.observer.notify(Event::Submitted {
            task: label,
            job: &id,
        });
        let waiting = session.activity(format!("{label}, as job {id}"));
        let state = job.wait(|| session.is_stopping())?.ok_or(JobCancelled)?;
        drop(waiting);

        if state.may_have_succeeded() {
            if let Some(result) = session.store.borrow(RecordKind::Actions, key) {
                session.count_as_fresh(key);
                return Ok(result);
            }
            ensure!(session.store.can_share(), RemoteLost);
        }
        let failure = format!("its Slurm job {id} {}", state.ending());
        if state.ran_out_of_memory() {
            ensure!(
                !settings.sets_memory,
                "{failure}; ask for more memory in `--slurm-arg` or SBATCH_MEM_PER_*, or leave \
                 that to qbuild"
            );
            mebibytes *= 2;
        }
        replace_inputs = state.exit_status() == Some(Unreachable::EXIT_STATUS);
        if attempt == ATTEMPTS || !(replace_inputs || state.was_stopped_from_outside()) {
            bail!("{failure}{}", log_or_advice(settings, &state, &log));
        }
        session.warn(&format!("{label}: {failure}; trying again"));
        attempt += 1;
    }
}

fn submit(
    settings: &SbatchSettings,
    request: &JobRequest,
    arguments: Vec<OsString>,
) -> Result<SubmittedJob> {
    let script = request.log.with_file_name("job");
    fs_err::write(&script, SCRIPT)?;
    let mut sbatch = slurm_command("sbatch");
    settings.apply(&mut sbatch, request);
    sbatch.arg(&script).args(arguments);
    SubmittedJob::submit(&mut sbatch, &script, settings.clusters.as_deref())
}

/// What `SCRIPT` takes: ONNX Runtime's library if the job needs one, and then the command.
fn job_arguments(
    session: &Session,
    conversion: &Conversion,
    spec: Digest,
) -> Result<Vec<OsString>> {
    let library = match conversion.calibration {
        Some(_) => session.runtime()?.path,
        None => PathBuf::new(),
    };
    let remote = session
        .store
        .remote_options()
        .context("there is no remote")?;
    let address = match remote.folder() {
        Some(folder) => std::path::absolute(folder)?.into(),
        None => remote.address.clone().into(),
    };
    let mut arguments = vec![
        library.into(),
        std::env::current_exe()?.into(),
        "job".into(),
        spec.to_string().into(),
        "--remote".into(),
        address,
        format!("--remote-timeout={}ms", remote.timeout.as_millis()).into(),
    ];
    if let Some(timeout) = session.options.workers.timeout {
        arguments.push(format!("--model-timeout={}ms", timeout.as_millis()).into());
    }
    Ok(arguments)
}

/// Weights stream, but the graph is in memory, and a model that runs is there with its activations.
fn memory_needed(session: &Session, conversion: &Conversion) -> Result<u64> {
    let graph = session.store.read(conversion.input.digest)?.len() as u64;
    let mut bytes = (256 << 20) + 128 * graph.min(16 << 20) + 4 * graph;
    if let Some(samples) = &conversion.calibration {
        let decoding_bytes: u64 = samples.models().map(|model| model.bytes).sum();
        bytes += (1 << 30) + 2 * (conversion.input.bytes + decoding_bytes);
    }
    Ok(bytes)
}

fn log_or_advice(settings: &SbatchSettings, state: &JobState, log: &Path) -> String {
    if *state == JobState::Unseen {
        return "; if it went to another cluster, name that in SBATCH_CLUSTERS".to_owned();
    }
    if settings.moves_log {
        return "; its log is where `--slurm-arg` sent it".to_owned();
    }
    end_of_log(log).unwrap_or_else(|_| {
        format!(
            "; it left no log at {}, which the nodes must be able to write",
            log.display()
        )
    })
}
