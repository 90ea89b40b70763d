//! Shows a build's events: bars on a terminal, and plain lines elsewhere.

use std::collections::{HashMap, HashSet};

use console::{Style, Term, style};
use indexmap::IndexMap;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use parking_lot::Mutex;

use super::flags::RunArgs;
use super::{count, printable, size, to_stderr};
use crate::engine::{Event, Observer, Status, StepReport};
use crate::ops::Coverage;
use crate::source::{Hub, Network};

pub struct Progress {
    bars: MultiProgress,
    active: Mutex<HashMap<String, ProgressBar>>,
    /// Lines that are printed once, however often their event comes.
    said: Mutex<HashSet<String>>,
    is_quiet: bool,
    is_dry_run: bool,
    explains: bool,
}

impl Progress {
    pub fn new(args: &RunArgs) -> Self {
        Self {
            is_dry_run: args.dry_run,
            explains: args.explain,
            ..Self::plain(args.quiet)
        }
    }

    pub fn plain(is_quiet: bool) -> Self {
        let target = if is_quiet {
            ProgressDrawTarget::hidden()
        } else {
            ProgressDrawTarget::stderr()
        };
        Self {
            bars: MultiProgress::with_draw_target(target),
            active: Mutex::default(),
            said: Mutex::default(),
            is_quiet,
            is_dry_run: false,
            explains: false,
        }
    }

    /// For commands that download without building.
    pub fn hub(&self) -> Hub<'_> {
        Hub::new(Network::AsNeeded, &[], |file, done, total| {
            self.notify(Event::Download { file, done, total })
        })
    }

    fn advance(&self, task: &str, done: u64, total: u64) {
        if self.bars.is_hidden() {
            return;
        }
        let mut active = self.active.lock();
        let bar = active.entry(task.to_owned()).or_insert_with(|| {
            let width = (Term::stderr().size().1 / 6).min(24);
            let template = format!("{{wide_msg}} {{bar:{width}.cyan/dim}} {{percent:>3}}%");
            let look = ProgressStyle::with_template(&template)
                .expect("the template is valid")
                .progress_chars("━╸─");
            self.bars.add(
                ProgressBar::new(1)
                    .with_style(look)
                    .with_message(printable(task)),
            )
        });
        bar.set_length(total.max(1));
        bar.set_position(done);
    }

    fn end(&self, task: &str) {
        if let Some(bar) = self.active.lock().remove(task) {
            bar.finish_and_clear();
            self.bars.remove(&bar);
        }
    }

    fn say_once(&self, line: String) {
        if self.said.lock().insert(line.clone()) {
            self.bars.suspend(|| to_stderr(&line));
        }
    }

    fn say(&self, verb: &str, colour: Style, text: &str) {
        if !self.is_quiet {
            self.say_once(format!(
                "{:>11} {}",
                colour.for_stderr().bold().apply_to(verb),
                printable(text)
            ));
        }
    }

    fn step(&self, step: &StepReport) {
        let label = &step.label;
        let because = if self.explains {
            format!(" ({})", step.reason)
        } else {
            String::new()
        };
        match step.status {
            Status::Built => {
                let weights = step.weights.as_ref().map(describe).unwrap_or_default();
                self.say(
                    "built",
                    Style::new().green(),
                    &format!("{label} in {:.2} s{because}{weights}", step.seconds),
                );
            }
            Status::Cached if self.explains => {
                self.say("cached", Style::new().dim(), &format!("{label}{because}"))
            }
            Status::Cached => {}
            Status::Failed => self.say("failed", Style::new().red(), label),
            Status::Skipped => {
                let verb = if self.is_dry_run {
                    "would build"
                } else {
                    "skipped"
                };
                self.say(
                    verb,
                    Style::new().yellow(),
                    &format!("{label} ({})", step.reason),
                );
            }
        }
    }
}

impl Observer for Progress {
    fn notify(&self, event: Event) {
        match event {
            Event::Progress { task, done, total } => self.advance(task, done, total),
            Event::Ended { task } => self.end(task),
            Event::Download { file, done, total } if done == total => self.end(file),
            Event::Download { file, done, total } => {
                self.say(
                    "downloading",
                    Style::new().cyan(),
                    &format!("{file} ({})", size(total)),
                );
                self.advance(file, done, total);
            }
            Event::Waiting { task } => self.say(
                "waiting",
                Style::new().cyan(),
                &format!("for the same work as {task}"),
            ),
            Event::Measuring { task } => self.say("measuring", Style::new().cyan(), task),
            Event::Installing { version, folder } => self.say_once(format!(
                "installing ONNX Runtime {version} from PyPI into {}, once",
                folder.display()
            )),
            Event::Submitted { task, job } => self.say(
                "submitted",
                Style::new().cyan(),
                &format!("{task} as Slurm job {job}"),
            ),
            Event::Locked(change) => self.say("locked", Style::new().cyan(), change),
            Event::Step(step) => self.step(step),
            Event::Warning(text) => self.say_once(format!(
                "{} {}",
                style("warning:").for_stderr().yellow().bold(),
                printable(text)
            )),
        }
    }
}

/// The count of converted weights, and the main reasons why large ones were not.
fn describe(coverage: &Coverage) -> String {
    const SHOWN_REASONS: usize = 2;
    let mut reasons: IndexMap<&str, (u64, Vec<&str>)> = IndexMap::new();
    for kept in &coverage.kept {
        let (bytes, names) = reasons.entry(&kept.reason).or_default();
        *bytes += kept.bytes;
        names.push(&kept.name);
    }
    reasons.sort_by_key(|_, (bytes, _)| std::cmp::Reverse(*bytes));
    let mut text = format!(": {} converted", count(coverage.converted, "weight"));
    if coverage.converted > 0 && coverage.float32_bytes > 0 {
        text += &format!(", {} left in float32", size(coverage.float32_bytes));
    }
    for (reason, (bytes, names)) in reasons.iter().take(SHOWN_REASONS) {
        let others = if names.len() > 1 {
            format!(" and {} more", names.len() - 1)
        } else {
            String::new()
        };
        text += &format!(
            "\n{:12}kept {}{others} ({}): {reason}",
            "",
            names[0],
            size(*bytes)
        );
    }
    if reasons.len() > SHOWN_REASONS {
        text += "; --json lists all";
    }
    text
}
