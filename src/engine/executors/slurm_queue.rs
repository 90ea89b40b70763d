//! Slurm's own commands: submitting a job, asking after it, and cancelling it.

use std::collections::{BTreeSet, HashMap};
use std::process::{Command, Stdio};
use std::sync::Once;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

/// How long the controller may fail to answer.
const PATIENCE: Duration = Duration::from_secs(300);
const INTERRUPTED: i32 = 130;
const FINAL_STATES: &[&str] = &[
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

/// The jobs to cancel on Ctrl-C. The lock is held while one is submitted, so that none is missed.
static SUBMITTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
/// One listing serves all waiting steps, to spare the controller.
static LATEST_LISTING: Mutex<Option<QueueListing>> = Mutex::new(None);

struct QueueListing {
    begun: Instant,
    jobs: HashMap<String, JobState>,
}

#[derive(Clone)]
pub enum JobState {
    /// Slurm no longer knows the job.
    Forgotten,
    Listed {
        name: String,
        wait_status: u32,
    },
}

impl JobState {
    fn is(&self, names: &[&str]) -> bool {
        matches!(self, Self::Listed { name, .. } if names.contains(&name.as_str()))
    }

    fn has_ended(&self) -> bool {
        matches!(self, Self::Forgotten) || self.is(FINAL_STATES)
    }

    pub fn may_have_succeeded(&self) -> bool {
        matches!(self, Self::Forgotten) || self.is(&["COMPLETED"])
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.is(&["OUT_OF_MEMORY"])
    }

    pub fn exit_status(&self) -> u8 {
        (self.wait_status() >> 8) as u8
    }

    /// Whether another try may succeed. One that ran out of time would only do so again.
    pub fn was_stopped_from_outside(&self) -> bool {
        if self.is(&["FAILED"]) {
            let signal = self.wait_status() & 0x7f;
            return signal != 0;
        }
        !self.is(&["TIMEOUT", "DEADLINE"])
    }

    fn wait_status(&self) -> u32 {
        match self {
            Self::Forgotten => 0,
            Self::Listed { wait_status, .. } => *wait_status,
        }
    }
}

/// A job that Ctrl-C cancels.
pub struct SubmittedJob {
    pub id: String,
}

impl SubmittedJob {
    pub fn submit(sbatch: &mut Command) -> Result<Self> {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // A program that embeds qbuild may have a handler of its own, which then stays.
            let _ = ctrlc::set_handler(cancel_all);
        });
        let mut submitted = SUBMITTED.lock();
        let answer = output_of(sbatch)?;
        let answer = answer.trim();
        // On a federation, the cluster's name follows the number.
        let id = answer
            .lines()
            .last()
            .and_then(|line| line.split(';').next())
            .unwrap_or_default();
        ensure!(
            id.parse::<u64>().is_ok(),
            "`sbatch` answered `{answer}`, which is no job number"
        );
        submitted.insert(id.to_owned());
        Ok(Self { id: id.to_owned() })
    }

    /// Returns how the job ended. If that cannot be learnt, it is cancelled.
    pub fn wait(self) -> Result<JobState> {
        let ended = self.poll_until_ended();
        if ended.is_err() {
            let _ = slurm_command("scancel").arg(&self.id).output();
        }
        SUBMITTED.lock().remove(&self.id);
        ended
    }

    fn poll_until_ended(&self) -> Result<JobState> {
        let started = Instant::now();
        let mut last_answer = started;
        loop {
            let asked = Instant::now();
            // A job that has taken long can bear being noticed late.
            let pause = started.elapsed() / 10;
            std::thread::sleep(pause.clamp(Duration::from_millis(500), Duration::from_secs(15)));
            match self.state(asked) {
                Ok(state) if state.has_ended() => return Ok(state),
                Ok(_) => last_answer = Instant::now(),
                Err(error) if last_answer.elapsed() > PATIENCE => return Err(error),
                Err(_) => {}
            }
        }
    }

    /// From a listing that was begun after `since`.
    fn state(&self, since: Instant) -> Result<JobState> {
        let mut latest = LATEST_LISTING.lock();
        let listing = match latest.take() {
            Some(listing) if listing.begun >= since => listing,
            _ => list_queue()?,
        };
        let state = listing.jobs.get(&self.id).cloned();
        *latest = Some(listing);
        Ok(state.unwrap_or(JobState::Forgotten))
    }
}

fn list_queue() -> Result<QueueListing> {
    let begun = Instant::now();
    let mut squeue = slurm_command("squeue");
    squeue.args([
        "--me",
        "--all",
        "--noheader",
        "--states=all",
        "--Format=JobID,State,exit_code",
    ]);
    let mut jobs = HashMap::new();
    for line in output_of(&mut squeue)?.lines() {
        if let [id, name, status] = line.split_whitespace().collect::<Vec<_>>()[..] {
            let state = JobState::Listed {
                name: name.to_owned(),
                wait_status: status.parse().unwrap_or(0),
            };
            jobs.insert(id.to_owned(), state);
        }
    }
    Ok(QueueListing { begun, jobs })
}

fn cancel_all() {
    let submitted = SUBMITTED.lock();
    if !submitted.is_empty() {
        let _ = slurm_command("scancel").args(submitted.iter()).status();
    }
    std::process::exit(INTERRUPTED);
}

pub fn slurm_command(program: &str) -> Command {
    let mut command = Command::new(program);
    // Ctrl-C must not kill an `sbatch` between its submitting a job and its saying which.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    // A user's default filters could hide the jobs.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"SQUEUE_") {
            command.env_remove(name);
        }
    }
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
