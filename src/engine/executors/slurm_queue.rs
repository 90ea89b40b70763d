//! Slurm's own commands: submitting a job, asking after it, and cancelling it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Once;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use super::slurm_state::{JobState, LISTING_FORMAT, parse_listing};
use super::stop_signals::on_stop_signal;

/// How long the controller may fail to answer.
const PATIENCE: Duration = Duration::from_secs(300);
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const INTERRUPTED: i32 = 130;

/// The jobs to cancel on Ctrl-C. The lock is held while one is submitted, so that none is missed.
static SUBMITTED: Mutex<BTreeSet<JobId>> = Mutex::new(BTreeSet::new());
/// One listing of a cluster serves all steps that wait for it, to spare its controller.
static LATEST_LISTINGS: Mutex<BTreeMap<Cluster, QueueListing>> = Mutex::new(BTreeMap::new());

/// Each cluster numbers its own jobs.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct JobId {
    cluster: Cluster,
    number: u64,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Cluster {
    Default,
    Named(String),
}

struct QueueListing {
    begun: Instant,
    jobs: HashMap<u64, JobState>,
}

/// A job that is cancelled on Ctrl-C, and when this is dropped before the job has ended.
pub struct SubmittedJob {
    id: JobId,
    has_ended: bool,
}

impl SubmittedJob {
    /// `script` is the one that `sbatch` is given, and `clusters` are those that it chooses from.
    pub fn submit(sbatch: &mut Command, script: &Path, clusters: Option<&str>) -> Result<Self> {
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| on_stop_signal(cancel_all));
        let mut submitted = SUBMITTED.lock();
        let id = output_of(sbatch)
            .and_then(|answer| JobId::in_answer(&answer))
            // The controller may have taken the job, and only its answer be lost.
            .inspect_err(|_| cancel_jobs_of(script, clusters))?;
        submitted.insert(id.clone());
        Ok(Self {
            id,
            has_ended: false,
        })
    }

    pub fn number(&self) -> u64 {
        self.id.number
    }

    /// Returns how the job ended, or `None` once it `is_unwanted`.
    pub fn wait(mut self, is_unwanted: impl Fn() -> bool) -> Result<Option<JobState>> {
        let started = Instant::now();
        let mut last_answer = started;
        let mut if_unlisted = JobState::Unseen;
        loop {
            let asked = Instant::now();
            // A job that has taken long can bear being noticed late.
            let pause = (started.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            while asked.elapsed() < pause {
                if is_unwanted() {
                    return Ok(None);
                }
                std::thread::sleep(SHORTEST_PAUSE);
            }
            match self.state(asked) {
                Ok(None) => return Ok(Some(if_unlisted)),
                Ok(Some(state)) if state.is_final() || state.is_stuck() => {
                    self.has_ended = state.is_final();
                    return Ok(Some(state));
                }
                Ok(Some(_)) => {
                    if_unlisted = JobState::Forgotten;
                    last_answer = Instant::now();
                }
                Err(error) if last_answer.elapsed() > PATIENCE => return Err(error),
                Err(_) => {}
            }
        }
    }

    /// From a listing that was begun after `since`.
    fn state(&self, since: Instant) -> Result<Option<JobState>> {
        let cluster = &self.id.cluster;
        let mut listings = LATEST_LISTINGS.lock();
        let is_recent = |listing: &QueueListing| listing.begun >= since;
        if !listings.get(cluster).is_some_and(is_recent) {
            let begun = Instant::now();
            let jobs = parse_listing(&cluster.list(&["--states=all", LISTING_FORMAT])?);
            listings.insert(cluster.clone(), QueueListing { begun, jobs });
        }
        Ok(listings[cluster].jobs.get(&self.id.number).cloned())
    }
}

impl Drop for SubmittedJob {
    fn drop(&mut self) {
        if !self.has_ended {
            let _ = self.id.cluster.scancel([self.id.number]).output();
        }
        SUBMITTED.lock().remove(&self.id);
    }
}

impl JobId {
    /// `sbatch` prints `number` or `number;cluster`. A site's wrapper may add lines of its own.
    fn in_answer(answer: &str) -> Result<Self> {
        let answer = answer.trim();
        answer
            .lines()
            .rev()
            .find_map(Self::parse)
            .with_context(|| format!("`sbatch` answered `{answer}`, which is no job number"))
    }

    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.trim().split(';');
        let number = fields.next()?.parse().ok()?;
        let cluster = match fields.next() {
            Some(name) => Cluster::Named(name.to_owned()),
            None => Cluster::Default,
        };
        Some(Self { cluster, number })
    }
}

impl Cluster {
    fn command(&self, program: &str) -> Command {
        let mut command = slurm_command(program);
        command.env_remove("SLURM_CLUSTERS");
        if let Self::Named(name) = self {
            command.arg(format!("--clusters={name}"));
        }
        command
    }

    fn list(&self, options: &[&str]) -> Result<String> {
        let mut squeue = self.command("squeue");
        if *self == Self::Default {
            // A cluster that is part of a federation may pass a job on to another.
            squeue.arg("--federation");
        }
        output_of(squeue.args(["--me", "--all", "--noheader"]).args(options))
    }

    fn scancel(&self, numbers: impl IntoIterator<Item = u64>) -> Command {
        let mut scancel = self.command("scancel");
        // An operator may cancel any job, and a number that is not listed may be another's.
        scancel.arg("--me");
        scancel.args(numbers.into_iter().map(|number| number.to_string()));
        scancel
    }
}

/// Cancels the jobs that run `script`, as far as Slurm can be reached.
fn cancel_jobs_of(script: &Path, clusters: Option<&str>) {
    let clusters = match clusters {
        Some(names) => names
            .split(',')
            .map(|name| Cluster::Named(name.to_owned()))
            .collect(),
        None => vec![Cluster::Default],
    };
    let script = script.to_string_lossy();
    for cluster in clusters {
        for line in cluster
            .list(&["--format=%A %o"])
            .unwrap_or_default()
            .lines()
        {
            if let Some((number, command)) = line.split_once(' ')
                && command.starts_with(&*script)
                && let Ok(number) = number.parse()
            {
                let _ = cluster.scancel([number]).output();
            }
        }
    }
}

fn cancel_all() {
    let submitted = SUBMITTED.lock();
    let jobs = Vec::from_iter(submitted.iter());
    for jobs in jobs.chunk_by(|one, next| one.cluster == next.cluster) {
        let numbers = jobs.iter().map(|job| job.number);
        let _ = jobs[0].cluster.scancel(numbers).status();
    }
    std::process::exit(INTERRUPTED);
}

pub fn slurm_command(program: &str) -> Command {
    let mut command = Command::new(program);
    // Ctrl-C must not kill an `sbatch` between its submitting a job and its saying which.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    // A user's defaults could hide the jobs, spare them, or ask before each is cancelled.
    for (name, _) in std::env::vars_os() {
        let bytes = name.as_encoded_bytes();
        if bytes.starts_with(b"SQUEUE_") || bytes.starts_with(b"SCANCEL_") {
            command.env_remove(name);
        }
    }
    command.stdin(Stdio::null());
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
