//! The table of outputs that closes a build, and the lines below it.

use std::time::Duration;

use console::style;

use super::table::{self, Align};
use super::terminal::{count, one_line, printable, to_stdout};
use crate::ops::TrialReport;
use crate::reports::{
    FIGURE_TITLES, OutputReport, Report, Status, StepReport, Variant, figure, size,
};

pub fn print(reports: &[Report], is_dry_run: bool, elapsed: Duration) {
    let variants = Variant::all(reports);
    let steps: Vec<&StepReport> = reports.iter().flat_map(|report| &report.steps).collect();
    let outputs: Vec<&OutputReport> = reports.iter().flat_map(|report| &report.outputs).collect();

    print_table(&variants, &outputs, is_dry_run);
    print_removed(reports, is_dry_run);
    print_element_types(&variants);
    for report in variants.iter().filter_map(Variant::program_report) {
        to_stdout(&printable(&report));
    }
    print_sums(&outputs);
    print_choices(&steps);
    to_stdout(&closing_line(&steps, is_dry_run, elapsed));
}

fn print_table(variants: &[Variant], outputs: &[&OutputReport], is_dry_run: bool) {
    let mut columns = vec![("output", Align::Left)];
    columns.extend(FIGURE_TITLES.map(|title| (title, Align::Right)));
    columns.push(("status", Align::Left));

    let mut rows = Vec::new();
    for variant in variants {
        rows.push(variant_row(variant, is_dry_run));
    }
    for output in outputs {
        // The files of a model are in the row of its variant.
        if output.origin.is_none() {
            rows.push(file_row(output, is_dry_run));
        }
    }
    table::print(&columns, rows);
}

fn variant_row(variant: &Variant, is_dry_run: bool) -> Vec<String> {
    let mut name = match variant.path {
        Some(path) => printable(&path.to_string_lossy()),
        None => printable(&variant.name),
    };
    if variant.data_files > 0 {
        name += &format!(" + {}", count(variant.data_files, "data file"));
    }
    let status = if variant.step.status == Status::Failed {
        style("failed").red()
    } else if variant.is_written && is_dry_run {
        style("would be written").yellow()
    } else if variant.step.status == Status::Built {
        style("built").green()
    } else if variant.is_written {
        style("cached, copied").cyan()
    } else {
        style("cached").dim()
    };
    let mut row = vec![name];
    row.extend(variant.figures());
    row.push(match variant.step.warnings.len() {
        0 => status.to_string(),
        warnings => format!("{status}, {}", style(count(warnings, "warning")).yellow()),
    });
    row
}

fn file_row(file: &OutputReport, is_dry_run: bool) -> Vec<String> {
    let status = if !file.written {
        style("unchanged").dim()
    } else if is_dry_run {
        style("would be written").yellow()
    } else {
        style("written").cyan()
    };
    // Of the figures, a file has only the first.
    let mut row = vec![printable(&file.path.to_string_lossy()), size(file.bytes)];
    row.resize(1 + FIGURE_TITLES.len(), String::new());
    row.push(status.to_string());
    row
}

fn print_removed(reports: &[Report], is_dry_run: bool) {
    let verb = if is_dry_run {
        "would remove"
    } else {
        "removed"
    };
    for report in reports {
        for name in &report.findings.removed {
            let path = report.out.join(name);
            to_stdout(&printable(&format!("{verb} {}", path.display())));
        }
    }
}

fn print_element_types(variants: &[Variant]) {
    for variant in variants {
        if variant.measurement().is_some() {
            to_stdout(&printable(&format!(
                "{}: {} in, {} out",
                variant.name,
                variant.input_types(),
                variant.output_types()
            )));
        }
    }
}

fn print_sums(outputs: &[&OutputReport]) {
    for output in outputs {
        if output.origin.is_some()
            && let Some(sum) = &output.sha256
        {
            let path = printable(&output.path.to_string_lossy());
            to_stdout(&format!("{sum}  {path} ({} bytes)", output.bytes));
        }
    }
}

fn print_choices(steps: &[&StepReport]) {
    for step in steps {
        let Some(lines) = step
            .weights
            .as_ref()
            .and_then(|weights| weights.choice.as_ref())
        else {
            continue;
        };
        let label = printable(&step.label);
        if step.op == "nbits" {
            to_stdout(&format!(
                "\n# What the budget of {label} chose. In its place, these lines give the same bytes:\n{lines}"
            ));
        } else {
            print_trials(&label, &step.trials);
            to_stdout(&format!(
                "\n# What {label} chose. In its place, these steps give the same bytes:\n{lines}"
            ));
        }
    }
}

fn print_trials(label: &str, trials: &[TrialReport]) {
    let title = format!("what {label} tried");
    let columns = [
        (title.as_str(), Align::Left),
        ("size", Align::Right),
        ("time", Align::Right),
        ("error", Align::Left),
        ("verdict", Align::Left),
    ];
    let mut rows = Vec::new();
    for trial in trials {
        let error = trial.error.as_ref().map(|error| {
            format!(
                "{} {} of {}",
                error.figure,
                figure(error.measured),
                error.limit
            )
        });
        rows.push(vec![
            trial.candidate.clone(),
            trial.bytes.map(size).unwrap_or_default(),
            trial
                .time
                .map(|time| format!("{time:.2}"))
                .unwrap_or_default(),
            error.unwrap_or_default(),
            one_line(&trial.verdict),
        ]);
    }
    if !rows.is_empty() {
        to_stdout("");
        table::print(&columns, rows);
    }
}

/// Such as "3 steps in 0.50 s: 1 built, 2 cached".
fn closing_line(steps: &[&StepReport], is_dry_run: bool, elapsed: Duration) -> String {
    let words = [
        (Status::Built, "built"),
        (Status::Cached, "cached"),
        (Status::Failed, "failed"),
        (
            Status::Skipped,
            if is_dry_run { "to build" } else { "skipped" },
        ),
    ];
    let mut tallies = Vec::new();
    for (status, word) in words {
        let number = steps.iter().filter(|step| step.status == status).count();
        if number > 0 {
            tallies.push(format!("{number} {word}"));
        }
    }
    let total = format!(
        "{} in {:.2} s",
        count(steps.len(), "step"),
        elapsed.as_secs_f64()
    );
    if tallies.is_empty() {
        return total;
    }
    format!("{total}: {}", tallies.join(", "))
}
