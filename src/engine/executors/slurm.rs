//! Runs a conversion as a Slurm job. Slurm decides where and when; qbuild only submits, waits and cancels.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail};

use super::executor::{Executor, LocalExecutor};
use super::job::{Unreachable, upload_job};
use super::slurm_queue::{JobState, SubmittedJob, slurm_command};
use crate::digest::Digest;
use crate::engine::events::Event;
use crate::engine::options::SlurmOptions;
use crate::engine::schedule::JobSlot;
use crate::engine::session::Session;
use crate::engine::work::{Conversion, ConversionResult};
use crate::ops::end_of_log;
use crate::store::RecordKind;

const ATTEMPTS: u32 = 3;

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
        if is_worth_a_job && let Some(result) = self.run_as_job(session, conversion, key, slot)? {
            return Ok(result);
        }
        LocalExecutor.run(session, conversion, key, slot)
    }
}

impl SlurmExecutor<'_> {
    /// `None` if the remote has gone, without which a job can neither read nor answer.
    fn run_as_job(
        &self,
        session: &Session,
        conversion: &Conversion,
        key: Digest,
        slot: &JobSlot,
    ) -> Result<Option<ConversionResult>> {
        let label = &conversion.label;
        let logs = session.scratch_folder()?;
        let mut mebibytes = memory_needed(session, conversion)? >> 20;
        let mut replace_inputs = false;
        for attempt in 1..=ATTEMPTS {
            let sending = session.activity(format!("sending {label}"));
            let Some(spec) = upload_job(session, conversion, key, replace_inputs)? else {
                session.warn("without the remote, steps run on this machine and not on Slurm");
                return Ok(None);
            };
            drop(sending);
            slot.release();

            let log = std::path::absolute(logs.path().join(format!("{attempt}.log")))?;
            let job = SubmittedJob::submit(
                &mut self.sbatch(session, conversion, spec, mebibytes, &log)?,
            )?;
            let id = job.id.clone();
            session.observer.notify(Event::Submitted {
                task: label,
                job: &id,
            });
            let waiting = session.activity(format!("{label}, as job {id}"));
            let state = job.wait()?;
            drop(waiting);

            if state.may_have_succeeded() {
                if let Some(result) = session.store.borrow(RecordKind::Actions, key) {
                    session.count_as_fresh(key);
                    return Ok(Some(result));
                }
                if !session.store.can_share() {
                    return Ok(None);
                }
            }
            replace_inputs = state.exit_status() == Unreachable::EXIT_STATUS;
            if attempt == ATTEMPTS || !(replace_inputs || state.was_stopped_from_outside()) {
                bail!(
                    "its Slurm job {id} {}{}",
                    ending(&state),
                    log_or_advice(&log)
                );
            }
            session.warn(&format!(
                "{label}: its Slurm job {id} {}; trying again",
                ending(&state)
            ));
            if state.ran_out_of_memory() {
                mebibytes *= 2;
            }
        }
        Ok(None)
    }

    fn sbatch(
        &self,
        session: &Session,
        conversion: &Conversion,
        spec: Digest,
        mebibytes: u64,
        log: &Path,
    ) -> Result<Command> {
        let mut sbatch = slurm_command("sbatch");
        sbatch.args(["--parsable", "--no-requeue", "--nodes=1", "--ntasks=1"]);
        sbatch.arg(format!("--job-name=qbuild {}", conversion.label));
        sbatch.arg(format!(
            "--output={}",
            log.to_string_lossy().replace('%', "%%")
        ));
        if std::env::var_os("SBATCH_MEM_PER_NODE").is_none() {
            sbatch.arg(format!("--mem={mebibytes}M"));
        }
        sbatch.args(&self.0.arguments);

        // Names and paths reach the job as arguments, so no shell reads them.
        let script = log.with_file_name("job");
        fs_err::write(&script, "#!/bin/sh\nexec \"$@\"\n")?;
        sbatch.arg(script).arg(std::env::current_exe()?);
        sbatch.args(["job", &spec.to_string(), "--remote"]);
        let remote = session
            .store
            .remote_options()
            .context("there is no remote")?;
        match remote.folder() {
            Some(folder) => sbatch.arg(std::path::absolute(folder)?),
            None => sbatch.arg(&remote.address),
        };
        sbatch.arg(format!("--remote-timeout={}ms", remote.timeout.as_millis()));
        if conversion.calibration.is_some() {
            sbatch.env("ORT_DYLIB_PATH", session.runtime()?.path);
        }
        Ok(sbatch)
    }
}

/// Weights stream, but the graph is in memory, and a model that runs is there with its activations.
fn memory_needed(session: &Session, conversion: &Conversion) -> Result<u64> {
    let graph = session.store.read(conversion.input.digest)?.len() as u64;
    let mut bytes = (256 << 20) + 128 * graph.min(16 << 20) + 4 * graph;
    if conversion.calibration.is_some() {
        bytes += (1 << 30) + 2 * conversion.input.bytes;
    }
    Ok(bytes)
}

fn ending(state: &JobState) -> String {
    match state {
        JobState::Forgotten => "left no trace".to_owned(),
        JobState::Listed { name, .. } => format!("ended as {name}"),
    }
}

fn log_or_advice(log: &Path) -> String {
    end_of_log(log).unwrap_or_else(|_| {
        format!(
            "; it left no log at {}, which the nodes must be able to write",
            log.display()
        )
    })
}
