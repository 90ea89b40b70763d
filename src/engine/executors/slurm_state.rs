//! What `squeue` says of a job, and what follows from that.

use std::collections::HashMap;

/// Slurm has done with a job in these states.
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
/// In these it keeps a job that will not run: one that exited with a code that the site has it hold,
/// and one whose reservation is gone. Any other state, known today or not, leads on to another.
const STUCK_STATES: &[&str] = &["SPECIAL_EXIT", "RESV_DEL_HOLD"];

/// The columns that `parse_listing` reads.
pub const LISTING_FORMAT: &str = "--Format=JobID,State,exit_code";

#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    /// Slurm does not list the job, and never did.
    Unseen,
    /// Slurm no longer lists it.
    Forgotten,
    Listed {
        name: String,
        exit: JobExit,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JobExit {
    status: u8,
    signal: u8,
}

impl JobExit {
    /// Slurm prints `status:signal` since 23.02, and before that the number that `wait` gives.
    fn parse(text: &str) -> Option<Self> {
        if let Some((status, signal)) = text.split_once(':') {
            return Some(Self {
                status: status.parse().ok()?,
                signal: signal.parse().ok()?,
            });
        }
        let wait_status: u16 = text.parse().ok()?;
        let [status, signal_and_core_flag] = wait_status.to_be_bytes();
        Some(Self {
            status,
            signal: signal_and_core_flag & 0x7f,
        })
    }
}

impl JobState {
    fn is(&self, names: &[&str]) -> bool {
        matches!(self, Self::Listed { name, .. } if names.contains(&name.as_str()))
    }

    pub fn is_final(&self) -> bool {
        self.is(FINAL_STATES)
    }

    pub fn is_stuck(&self) -> bool {
        self.is(STUCK_STATES)
    }

    pub fn may_have_succeeded(&self) -> bool {
        match self {
            Self::Unseen | Self::Forgotten => true,
            Self::Listed { .. } => self.is(&["COMPLETED", "SPECIAL_EXIT"]),
        }
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.is(&["OUT_OF_MEMORY"])
    }

    pub fn exit_status(&self) -> Option<u8> {
        match self {
            Self::Unseen | Self::Forgotten => None,
            Self::Listed { exit, .. } => Some(exit.status),
        }
    }

    /// Whether another try may succeed. One that ran out of time would only do so again.
    pub fn was_stopped_from_outside(&self) -> bool {
        match self {
            // It may still be waiting or running where `squeue` does not look.
            Self::Unseen => false,
            // A container's launcher reports a signal as a shell does, by a status above 128.
            Self::Listed { exit, .. } if self.is(&["FAILED", "SPECIAL_EXIT"]) => {
                exit.signal != 0 || exit.status > 128
            }
            _ => !self.is(&["TIMEOUT", "DEADLINE"]),
        }
    }

    /// Completes "the job ...".
    pub fn ending(&self) -> String {
        match self {
            Self::Unseen => "was never listed by `squeue`".to_owned(),
            Self::Forgotten => "left no trace".to_owned(),
            Self::Listed { name, exit } if exit.signal != 0 && self.is(&["FAILED"]) => {
                format!("ended as {name}, by signal {}", exit.signal)
            }
            Self::Listed { name, .. } => format!("ended as {name}"),
        }
    }
}

/// The state of each job, by its number. Other lines, such as a cluster's name, are passed over.
pub fn parse_listing(text: &str) -> HashMap<u64, JobState> {
    let mut jobs = HashMap::new();
    for line in text.lines() {
        let [number, name, exit] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            continue;
        };
        let Ok(number) = number.parse() else {
            continue;
        };
        // A federation also lists a job for the clusters that left it to another.
        if name == "REVOKED" && jobs.contains_key(&number) {
            continue;
        }
        let state = JobState::Listed {
            name: name.to_owned(),
            exit: JobExit::parse(exit).unwrap_or_default(),
        };
        jobs.insert(number, state);
    }
    jobs
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(name_and_exit: &str) -> JobState {
        let listing = format!("CLUSTER: other\n7 {name_and_exit}\n");
        parse_listing(&listing).remove(&7).unwrap()
    }

    #[test]
    fn both_forms_of_an_exit_code_read_alike() {
        for (old, new) in [("9", "0:9"), ("139", "0:11"), ("19200", "75:0")] {
            assert_eq!(JobExit::parse(old).unwrap(), JobExit::parse(new).unwrap());
        }
        assert_eq!(state("FAILED 75:0").exit_status(), Some(75));
    }

    #[test]
    fn only_a_job_that_was_stopped_is_worth_another_try() {
        for stopped in ["FAILED 0:9", "FAILED 137:0", "PREEMPTED 0:0", "NODE_FAIL 1"] {
            assert!(state(stopped).was_stopped_from_outside(), "{stopped}");
        }
        for failed in [
            "FAILED 1:0",
            "FAILED 256",
            "TIMEOUT 0:15",
            "SPECIAL_EXIT 1:0",
        ] {
            assert!(!state(failed).was_stopped_from_outside(), "{failed}");
        }
    }

    #[test]
    fn a_revoked_copy_does_not_hide_the_job() {
        for listing in ["REVOKED 0:0\n7 FAILED 1:0", "FAILED 1:0\n7 REVOKED 0:0"] {
            assert_eq!(state(listing), state("FAILED 1:0"));
        }
    }

    #[test]
    fn a_state_that_is_not_known_is_waited_out() {
        let state = state("EXPEDITING 0:0");
        assert!(!state.is_final() && !state.is_stuck());
    }
}
