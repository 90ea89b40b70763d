//! Runs a step as a Slurm job. Slurm decides where and when; qbuild only submits, waits and cancels.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Once;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::action::Outcome;
use super::job;
use super::lab::Bench;
use crate::digest::Digest;
use crate::engine::report::Activity;
use crate::engine::{Event, Slot};
use crate::ops::{ConfiguredOp, end_of_log};
use crate::scratch;
use crate::store::RecordKind;

const ATTEMPTS: u32 = 3;
/// How long the controller may fail to answer.
const PATIENCE: Duration = Duration::from_secs(300);
const INTERRUPTED: i32 = 130;

/// The jobs to cancel on Ctrl-C. The lock is held while one is submitted, so that none is missed.
static SUBMITTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
/// One listing serves all waiting steps, to spare the controller.
static LISTING: Mutex<Option<(Instant, HashMap<String, State>)>> = Mutex::new(None);

#[derive(Clone)]
pub struct SlurmOptions {
    /// Steps with a smaller input run here, since scheduling takes seconds.
    pub min_bytes: u64,
    /// Further arguments for `sbatch`.
    pub arguments: Vec<String>,
}

#[derive(Clone, Default)]
struct State {
    /// Empty for a job that Slurm no longer knows.
    name: String,
    wait_status: u32,
}

/// `None` if the step is to run here.
pub fn run(
    bench: &Bench,
    op: &ConfiguredOp,
    key: Digest,
    input_bytes: u64,
    slot: &Slot,
) -> Result<Option<Outcome>> {
    let (session, label) = (bench.content.session, &bench.label);
    let options = session.options.slurm.as_ref();
    let Some(options) =
        options.filter(|options| input_bytes >= options.min_bytes && op.converts_weights())
    else {
        return Ok(None);
    };
    let folder = scratch::folder_in(&std::path::absolute(session.store.scratch()?)?)?;
    let (mut mebibytes, mut afresh) = (memory(bench, input_bytes)? >> 20, false);
    for attempt in 1..=ATTEMPTS {
        let activity = Activity::start(session.observer, format!("sending {label}"));
        let Some(ticket) = job::pack(bench, op, key, afresh)? else {
            session
                .warn("without the remote, steps run on this machine and not on Slurm".to_owned());
            return Ok(None);
        };
        drop(activity);
        slot.give_up();
        let log = folder.path().join(format!("{attempt}.log"));
        let id = submit(bench, options, ticket, mebibytes, &log)?;
        session.observer.notify(Event::Submitted {
            task: label,
            job: &id,
        });
        let state = {
            let _activity = Activity::start(session.observer, format!("{label}, as job {id}"));
            wait(&id).inspect_err(|_| _ = slurm("scancel").arg(&id).output())
        };
        SUBMITTED.lock().remove(&id);
        let state = state?;
        if matches!(&*state.name, "COMPLETED" | "") {
            if let Some(outcome) = session.store.borrow(RecordKind::Actions, key) {
                session.count_as_fresh(key);
                return Ok(Some(outcome));
            }
            if !session.store.can_share() {
                return Ok(None);
            }
        }
        let ending = if state.name.is_empty() {
            "left no trace".to_owned()
        } else {
            format!("ended as {}", state.name)
        };
        if !state.is_lost() || attempt == ATTEMPTS {
            let log = end_of_log(&log).unwrap_or_else(|_| {
                format!(
                    "; it left no log at {}, which the nodes must be able to write",
                    log.display()
                )
            });
            bail!("its Slurm job {id} {ending}{log}");
        }
        session.warn(format!(
            "{label}: its Slurm job {id} {ending}; trying again"
        ));
        afresh = state.lacked_files();
        mebibytes *= if state.name == "OUT_OF_MEMORY" { 2 } else { 1 };
    }
    Ok(None)
}

/// Weights stream, but the graph is in memory, and a model that runs is there with its activations.
fn memory(bench: &Bench, input_bytes: u64) -> Result<u64> {
    let graph = bench.content.session.store.read(bench.input)?.len() as u64;
    Ok((256 << 20)
        + 128 * graph.min(16 << 20)
        + 4 * graph
        + bench.calibration.map_or(0, |_| (1 << 30) + 2 * input_bytes))
}

fn submit(
    bench: &Bench,
    options: &SlurmOptions,
    ticket: Digest,
    mebibytes: u64,
    log: &Path,
) -> Result<String> {
    let session = bench.content.session;
    let remote = &session
        .store
        .remote()
        .context("there is no remote")?
        .options;
    // Names and paths reach the job as arguments, so no shell reads them.
    let script = log.with_file_name("job");
    fs_err::write(&script, "#!/bin/sh\nexec \"$@\"\n")?;
    let mut sbatch = slurm("sbatch");
    sbatch
        .args(["--parsable", "--no-requeue", "--nodes=1", "--ntasks=1"])
        .arg(format!("--job-name=qbuild {}", bench.label));
    sbatch.arg(format!(
        "--output={}",
        log.to_string_lossy().replace('%', "%%")
    ));
    sbatch.args(
        std::env::var_os("SBATCH_MEM_PER_NODE")
            .is_none()
            .then(|| format!("--mem={mebibytes}M")),
    );
    sbatch
        .args(&options.arguments)
        .arg(script)
        .arg(std::env::current_exe()?)
        .args(["job", &ticket.to_string()]);
    sbatch.arg("--remote").arg(
        remote
            .folder()
            .map_or(Ok(remote.address.clone().into()), std::path::absolute)?,
    );
    sbatch.arg(format!("--remote-timeout={}ms", remote.timeout.as_millis()));
    if let Some(runtime) = bench.calibration.map(|_| session.runtime()).transpose()? {
        sbatch.env("ORT_DYLIB_PATH", runtime.path);
    }

    static HANDLER: Once = Once::new();
    HANDLER.call_once(|| _ = ctrlc::set_handler(cancel_all));
    let mut submitted = SUBMITTED.lock();
    let answer = output_of(&mut sbatch)?;
    // On a federation, the cluster's name follows the number.
    let id = answer
        .trim()
        .lines()
        .last()
        .and_then(|line| line.split(';').next())
        .unwrap_or_default();
    ensure!(
        id.parse::<u64>().is_ok(),
        "`sbatch` answered `{}`, which is no job number",
        answer.trim()
    );
    submitted.insert(id.to_owned());
    Ok(id.to_owned())
}

fn cancel_all() {
    let submitted = SUBMITTED.lock();
    if !submitted.is_empty() {
        let _ = slurm("scancel").args(submitted.iter()).status();
    }
    std::process::exit(INTERRUPTED);
}

fn wait(id: &str) -> Result<State> {
    let (started, mut answered) = (Instant::now(), Instant::now());
    loop {
        // A job that has taken long can bear being noticed late.
        let (asked, pause) = (
            Instant::now(),
            (started.elapsed() / 10).clamp(Duration::from_millis(500), Duration::from_secs(15)),
        );
        std::thread::sleep(pause);
        match state(id, asked) {
            Ok(state) if state.has_ended() => return Ok(state),
            Ok(_) => answered = Instant::now(),
            Err(error) if answered.elapsed() > PATIENCE => return Err(error),
            Err(_) => {}
        }
    }
}

/// From a listing that was begun after `since`.
fn state(id: &str, since: Instant) -> Result<State> {
    let mut listing = LISTING.lock();
    if listing.as_ref().is_none_or(|(begun, _)| *begun < since) {
        let begun = Instant::now();
        let text = output_of(slurm("squeue").args([
            "--me",
            "--all",
            "--noheader",
            "--states=all",
            "--Format=JobID,State,exit_code",
        ]))?;
        let job = |line: &str| {
            let [id, name, status] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                return None;
            };
            Some((
                id.to_owned(),
                State {
                    name: name.to_owned(),
                    wait_status: status.parse().unwrap_or(0),
                },
            ))
        };
        *listing = Some((begun, text.lines().filter_map(job).collect()));
    }
    Ok(listing
        .as_ref()
        .and_then(|(_, jobs)| jobs.get(id).cloned())
        .unwrap_or_default())
}

impl State {
    fn has_ended(&self) -> bool {
        const ENDS: &[&str] = &[
            "",
            "COMPLETED",
            "FAILED",
            "CANCELLED",
            "TIMEOUT",
            "DEADLINE",
            "NODE_FAIL",
            "BOOT_FAIL",
            "PREEMPTED",
            "OUT_OF_MEMORY",
        ];
        ENDS.contains(&&*self.name)
    }

    fn lacked_files(&self) -> bool {
        self.wait_status >> 8 == u32::from(job::Unreachable::EXIT_STATUS)
    }

    /// Whether the job was stopped from outside, so that another try may succeed.
    fn is_lost(&self) -> bool {
        match &*self.name {
            "FAILED" => self.wait_status & 0x7f != 0 || self.lacked_files(),
            name => !matches!(name, "TIMEOUT" | "DEADLINE"),
        }
    }
}

fn slurm(program: &str) -> Command {
    let mut command = Command::new(program);
    // Ctrl-C must not kill an `sbatch` between its submitting a job and its saying which.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    // A user's default filters could hide the jobs.
    let filters = std::env::vars_os()
        .map(|(name, _)| name)
        .filter(|name| name.as_encoded_bytes().starts_with(b"SQUEUE_"));
    filters.for_each(|name| _ = command.env_remove(name));
    command.env_remove("SBATCH_WAIT").stdin(Stdio::null());
    command
}

fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let done = command.output().with_context(|| {
        format!("cannot run `{program}`; `--executor slurm` needs Slurm's commands on the PATH")
    })?;
    ensure!(
        done.status.success(),
        "`{program}` says: {}",
        String::from_utf8_lossy(&done.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}
