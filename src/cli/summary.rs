//! The table of outputs that closes a build.

use std::time::Duration;

use console::style;

use super::report::{COLUMNS, Variant};
use super::table::{self, Align};
use super::{count, printable, size, to_stdout};
use crate::engine::{OutputReport, Report, Status, StepReport};

pub fn print(reports: &[Report], is_dry_run: bool, elapsed: Duration) {
    let variants = Variant::all(reports);
    let all_steps: Vec<&StepReport> = reports.iter().flat_map(|report| &report.steps).collect();
    let outputs: Vec<&OutputReport> = reports.iter().flat_map(|report| &report.outputs).collect();
    let models = variants.iter().map(|variant| {
        let status = match variant.step.status {
            Status::Failed => style("failed").red(),
            _ if variant.is_written && is_dry_run => style("would be written").yellow(),
            Status::Built => style("built").green(),
            _ if variant.is_written => style("cached, copied").cyan(),
            _ => style("cached").dim(),
        };
        let data = if variant.data_files > 0 {
            format!(" + {}", count(variant.data_files, "data file"))
        } else {
            String::new()
        };
        let name = variant
            .path
            .map_or(variant.name.clone(), |path| path.display().to_string());
        [printable(&name) + &data]
            .into_iter()
            .chain(variant.cells())
            .chain([status.to_string()])
            .collect()
    });
    let files = outputs
        .iter()
        .filter(|output| output.origin.is_none())
        .map(|file| {
            let status = match file.written {
                true if is_dry_run => style("would be written").yellow(),
                true => style("written").cyan(),
                false => style("unchanged").dim(),
            };
            let blanks = COLUMNS[1..].iter().map(|_| String::new());
            [printable(&file.path.to_string_lossy()), size(file.bytes)]
                .into_iter()
                .chain(blanks)
                .chain([status.to_string()])
                .collect()
        });
    let columns: Vec<_> = [("output", Align::Left)]
        .into_iter()
        .chain(COLUMNS.map(|title| (title, Align::Right)))
        .chain([("status", Align::Left)])
        .collect();
    table::print(&columns, models.chain(files).collect());

    for variant in variants
        .iter()
        .filter(|variant| variant.measurement().is_some())
    {
        let [inputs, outputs] = variant.element_types();
        to_stdout(&printable(&format!(
            "{}: {inputs} in, {outputs} out",
            variant.name
        )));
    }
    for output in outputs.iter().filter(|output| output.origin.is_some()) {
        if let Some(sum) = &output.sha256 {
            to_stdout(&format!(
                "{sum}  {} ({} bytes)",
                printable(&output.path.to_string_lossy()),
                output.bytes
            ));
        }
    }
    for step in &all_steps {
        if let Some(lines) = step
            .weights
            .as_ref()
            .and_then(|weights| weights.choice.as_ref())
        {
            let label = printable(&step.label);
            to_stdout(&format!(
                "\n# What the budget of {label} chose. In its place, these lines give the same bytes:\n{lines}"
            ));
        }
    }
    let steps = |status| {
        all_steps
            .iter()
            .filter(|step| step.status == status)
            .count()
    };
    let skipped = if is_dry_run { "to build" } else { "skipped" };
    let tallies = [
        (Status::Built, "built"),
        (Status::Cached, "cached"),
        (Status::Failed, "failed"),
        (Status::Skipped, skipped),
    ];
    let tallies: Vec<String> = tallies
        .iter()
        .filter(|(status, _)| steps(*status) > 0)
        .map(|(status, word)| format!("{} {word}", steps(*status)))
        .collect();
    let line = format!(
        "{} in {:.2} s: {}",
        count(all_steps.len(), "step"),
        elapsed.as_secs_f64(),
        tallies.join(", ")
    );
    to_stdout(line.trim_end_matches(": "));
}
