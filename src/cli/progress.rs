//! Shows a build's events: bars on a terminal, plain lines elsewhere, or lines of JSON for `--events`.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use console::{Style, Term, style};
use indexmap::IndexMap;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use parking_lot::Mutex;

use super::event_lines::{self, EventLines};
use super::flags::RunArgs;
use super::terminal::{count, one_line, printable, to_stderr};
use crate::cancel::CancelToken;
use crate::engine::{Event, Observer};
use crate::ops::Coverage;
use crate::reports::{Status, StepReport, size};
use crate::source::{Hub, HubEvent, Network};

/// Verbs are aligned to the right in a column of this width.
const VERB_WIDTH: usize = 11;
const MAX_BAR_WIDTH: u16 = 24;
/// How many reasons for keeping weights in float are shown for a step.
const SHOWN_REASONS: usize = 2;

pub struct ProgressDisplay {
    bars: MultiProgress,
    bars_by_task: Mutex<HashMap<String, ProgressBar>>,
    /// A line is printed once, however often its event comes.
    printed_lines: Mutex<HashSet<String>>,
    /// Takes the place of the bars and lines, if it is present.
    events: Option<EventLines>,
    is_quiet: bool,
    is_dry_run: bool,
    explains: bool,
}

impl ProgressDisplay {
    pub fn new(args: &RunArgs) -> Self {
        Self {
            is_dry_run: args.dry_run,
            explains: args.explain,
            ..Self::plain(args.quiet)
        }
    }

    pub fn as_events(args: &RunArgs) -> Self {
        Self {
            events: Some(EventLines::default()),
            ..Self::new(args)
        }
    }

    /// For commands without the flags of a build.
    pub fn plain(is_quiet: bool) -> Self {
        let target = if is_quiet {
            ProgressDrawTarget::hidden()
        } else {
            ProgressDrawTarget::stderr()
        };
        Self {
            bars: MultiProgress::with_draw_target(target),
            bars_by_task: Mutex::default(),
            printed_lines: Mutex::default(),
            events: None,
            is_quiet,
            is_dry_run: false,
            explains: false,
        }
    }

    /// For commands that download without building.
    pub fn hub(&self) -> Hub<'_> {
        Hub::new(
            Network::AsNeeded,
            &[],
            CancelToken::new(),
            |event| match event {
                HubEvent::Progress { file, done, total } => {
                    self.notify(Event::Download { file, done, total })
                }
                HubEvent::Downloaded { .. } => {}
                HubEvent::Warning(text) => self.notify(Event::Warning(text)),
            },
        )
    }

    fn update_bar(&self, task: &str, done: u64, total: u64) {
        if let Some(events) = &self.events {
            return events.progress(task, done, total);
        }
        if self.bars.is_hidden() {
            return;
        }
        let mut bars_by_task = self.bars_by_task.lock();
        let bar = bars_by_task
            .entry(task.to_owned())
            .or_insert_with(|| self.bars.add(new_bar(task)));
        bar.set_length(total.max(1));
        bar.set_position(done);
    }

    fn remove_bar(&self, task: &str) {
        if let Some(events) = &self.events {
            return events.ended(task);
        }
        if let Some(bar) = self.bars_by_task.lock().remove(task) {
            bar.finish_and_clear();
            self.bars.remove(&bar);
        }
    }

    /// A terminal shows the latest line in the task's bar, and a log gets them all.
    fn show_printed(&self, task: &str, lines: &[String]) {
        if self.is_quiet {
            return;
        }
        let mut labelled = lines
            .iter()
            .map(|line| one_line(&format!("{task} | {line}")));
        if let Some(bar) = self.bars_by_task.lock().get(task) {
            bar.set_message(labelled.next_back().unwrap_or_default());
            // The line may be the last for a long time, so it must not fall to the limit on redraws.
            bar.force_draw();
            return;
        }
        self.print(&Vec::from_iter(labelled).join("\n"));
    }

    fn print(&self, text: &str) {
        match self.events {
            Some(_) => event_lines::print_line(text),
            None => self.bars.suspend(|| to_stderr(text)),
        }
    }

    fn is_new(&self, line: &str) -> bool {
        self.printed_lines.lock().insert(line.to_owned())
    }

    /// Prints even with `--quiet`.
    fn print_once(&self, line: String) {
        if self.is_new(&line) {
            self.print(&line);
        }
    }

    fn print_warning(&self, text: &str) {
        if self.events.is_none() {
            let prefix = style("warning:").for_stderr().yellow().bold();
            self.print_once(format!("{prefix} {}", printable(text)));
        } else if self.is_new(text) {
            event_lines::print_warning(&printable(text));
        }
    }

    fn print_status(&self, verb: &str, colour: Style, text: &str) {
        if !self.is_quiet {
            let verb = colour.for_stderr().bold().apply_to(verb);
            self.print_once(format!("{verb:>VERB_WIDTH$} {}", printable(text)));
        }
    }

    fn print_activity(&self, verb: &str, text: &str) {
        self.print_status(verb, Style::new().cyan(), text);
    }

    fn print_step(&self, step: &StepReport) {
        let with_reason = format!("{} ({})", step.label, step.reason);
        match step.status {
            Status::Built => {
                self.print_status("built", Style::new().green(), &self.describe_built(step))
            }
            Status::Cached if self.explains => {
                self.print_status("cached", Style::new().dim(), &with_reason)
            }
            Status::Cached => {}
            Status::Failed => self.print_status("failed", Style::new().red(), &step.label),
            Status::Skipped => {
                let verb = if self.is_dry_run {
                    "would build"
                } else {
                    "skipped"
                };
                self.print_status(verb, Style::new().yellow(), &with_reason);
            }
        }
    }

    fn describe_built(&self, step: &StepReport) -> String {
        let mut text = format!("{} in {:.2} s", step.label, step.seconds);
        if self.explains {
            text += &format!(" ({})", step.reason);
        }
        if let Some(coverage) = &step.weights {
            text += &format!(": {}", describe_coverage(coverage));
        }
        for note in &step.notes {
            text += &format!("\n{} {}", " ".repeat(VERB_WIDTH), one_line(note));
        }
        text
    }
}

impl Observer for ProgressDisplay {
    fn notify(&self, event: Event) {
        match event {
            Event::Progress { task, done, total } => self.update_bar(task, done, total),
            Event::Printed { task, lines } => self.show_printed(task, lines),
            Event::Ended { task } => self.remove_bar(task),
            Event::Download { file, done, total } if done == total => self.remove_bar(file),
            Event::Download { file, done, total } => {
                self.print_activity("downloading", &format!("{file} ({})", size(total)));
                self.update_bar(file, done, total);
            }
            Event::Waiting { task } => {
                self.print_activity("waiting", &format!("for the same work as {task}"));
            }
            Event::Measuring { task } => self.print_activity("measuring", task),
            Event::Installing {
                name,
                version,
                folder,
            } => self.print_once(format!(
                "installing {name} {version} from PyPI into {}, once",
                folder.display()
            )),
            Event::Submitted { task, job } => {
                self.print_activity("submitted", &format!("{task} as Slurm job {job}"));
            }
            Event::Locked(change) => self.print_activity("locked", change),
            Event::Step(step) => self.print_step(step),
            Event::Warning(text) => self.print_warning(text),
        }
    }
}

fn new_bar(task: &str) -> ProgressBar {
    let (_, terminal_width) = Term::stderr().size();
    let width = (terminal_width / 6).min(MAX_BAR_WIDTH);
    let template = format!("{{wide_msg}} {{bar:{width}.cyan/dim}} {{percent:>3}}%");
    let bar_style = ProgressStyle::with_template(&template)
        .expect("the template is valid")
        .progress_chars("━╸─");
    ProgressBar::new(1)
        .with_style(bar_style)
        .with_message(printable(task))
}

/// The weights that a step kept in float for one reason.
#[derive(Default)]
struct KeptWeights<'a> {
    /// The largest first.
    names: Vec<&'a str>,
    bytes: u64,
}

/// The count of converted weights, and the main reasons why large ones were not.
fn describe_coverage(coverage: &Coverage) -> String {
    let mut by_reason: IndexMap<&str, KeptWeights> = IndexMap::new();
    for weight in &coverage.kept {
        let group = by_reason.entry(&weight.reason).or_default();
        group.names.push(&weight.name);
        group.bytes += weight.bytes;
    }
    by_reason.sort_by_key(|_, group| Reverse(group.bytes));

    let mut text = format!("{} converted", count(coverage.converted, "weight"));
    if coverage.converted > 0 && coverage.float32_bytes > 0 {
        text += &format!(", {} left in float32", size(coverage.float32_bytes));
    }
    let indent = " ".repeat(VERB_WIDTH + 1);
    for (reason, group) in by_reason.iter().take(SHOWN_REASONS) {
        text += &format!("\n{indent}kept {}", group.names[0]);
        if group.names.len() > 1 {
            text += &format!(" and {} more", group.names.len() - 1);
        }
        text += &format!(" ({}): {reason}", size(group.bytes));
    }
    if by_reason.len() > SHOWN_REASONS {
        text += "; --json lists all";
    }
    text
}
