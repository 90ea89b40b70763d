//! The table of outputs that closes a build.

use std::time::Duration;

use console::{Alignment, measure_text_width, pad_str, style};

use super::{count, printable, size, to_stdout};
use crate::engine::{Options, OutputReport, Report, Status};

const HEADER: [&str; 4] = ["output", "size", "of fp32", "status"];

pub fn print(report: &Report, options: &Options, elapsed: Duration) {
    let is_data = |output: &OutputReport| output.origin.as_ref().is_some_and(|origin| origin.is_data_file);
    let rows: Vec<[String; 4]> =
        report.outputs.chunk_by(|_, next| is_data(next)).map(|files| row(files, options.dry_run)).collect();
    if !rows.is_empty() {
        let header = HEADER.map(|title| style(title).bold().to_string());
        let widths: [usize; 4] = std::array::from_fn(|column| {
            rows.iter().chain([&header]).map(|row| measure_text_width(&row[column])).fold(0, usize::max)
        });
        for row in [&header].into_iter().chain(&rows) {
            let alignments = [Alignment::Left, Alignment::Right, Alignment::Right, Alignment::Left];
            let cells: Vec<_> =
                (0..4).map(|column| pad_str(&row[column], widths[column], alignments[column], None)).collect();
            to_stdout(cells.join("  ").trim_end());
        }
    }
    for output in report.outputs.iter().filter(|output| output.origin.is_some()) {
        if let Some(sum) = &output.sha256 {
            to_stdout(&format!("{sum}  {} ({} bytes)", printable(&output.path.to_string_lossy()), output.bytes));
        }
    }
    let steps = |status| report.steps.iter().filter(|step| step.status == status).count();
    let skipped = if options.dry_run { "to build" } else { "skipped" };
    let tallies =
        [(Status::Built, "built"), (Status::Cached, "cached"), (Status::Failed, "failed"), (Status::Skipped, skipped)];
    let tallies: Vec<String> = tallies
        .iter()
        .filter(|(status, _)| steps(*status) > 0)
        .map(|(status, word)| format!("{} {word}", steps(*status)))
        .collect();
    to_stdout(
        format!("{} in {:.2} s: {}", count(report.steps.len(), "step"), elapsed.as_secs_f64(), tallies.join(", "))
            .trim_end_matches(": "),
    );
}

/// `files` are an output and its data files.
fn row(files: &[OutputReport], is_dry_run: bool) -> [String; 4] {
    let bytes: u64 = files.iter().map(|file| file.bytes).sum();
    let data = if files.len() > 1 { format!(" + {}", count(files.len() - 1, "data file")) } else { String::new() };
    let origin = files[0].origin.as_ref();
    let share = origin.map(|origin| format!("{:.1}%", 100.0 * bytes as f64 / origin.source_bytes as f64));
    let status = match (origin.map(|origin| origin.status), files.iter().any(|file| file.written)) {
        (_, true) if is_dry_run => style("would be written").yellow(),
        (Some(Status::Built), _) => style("built").green(),
        (Some(_), true) => style("cached, copied").cyan(),
        (Some(_), false) => style("cached").dim(),
        (None, true) => style("copied").cyan(),
        (None, false) => style("unchanged").dim(),
    };
    [printable(&files[0].path.to_string_lossy()) + &data, size(bytes), share.unwrap_or_default(), status.to_string()]
}
