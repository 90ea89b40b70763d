//! The table of all variants that opens a report file, and the note on how they were measured.

use indexmap::IndexSet;

use super::figures::{FAILED_MARK, FIGURE_TITLES};
use super::variant::Variant;

pub struct Overview {
    pub titles: Vec<&'static str>,
    pub rows: Vec<Vec<String>>,
}

impl Overview {
    pub fn of(variants: &[Variant]) -> Self {
        let mut titles = vec!["file", "op"];
        titles.extend(FIGURE_TITLES);
        titles.extend(["inputs", "outputs", "gate"]);

        let mut rows = Vec::new();
        for variant in variants {
            let mut row = vec![variant.name.clone(), variant.step.op.to_owned()];
            row.extend(variant.figures());
            row.push(variant.input_types());
            row.push(variant.output_types());
            row.push(variant.gate_word().to_owned());
            rows.push(row);
        }
        let mut overview = Self { titles, rows };
        overview.remove_empty_columns();
        overview
    }

    /// The first column stays, so that there is a table even without variants.
    fn remove_empty_columns(&mut self) {
        for column in (1..self.titles.len()).rev() {
            if self.rows.iter().all(|row| row[column].is_empty()) {
                self.titles.remove(column);
                for row in &mut self.rows {
                    row.remove(column);
                }
            }
        }
    }
}

/// `None` if nothing was measured.
pub fn measurement_note(variants: &[Variant]) -> Option<String> {
    let first_measured = variants
        .iter()
        .find(|variant| variant.measurement().is_some())?;
    let runtime = &first_measured.step.verify.as_ref()?.runtime;
    let sample_counts: IndexSet<String> = variants
        .iter()
        .filter_map(Variant::measurement)
        .map(|measurement| measurement.samples.to_string())
        .collect();
    let mut note = format!(
        "Measured against the fp32 model on {} samples, with ONNX Runtime {runtime} on the CPU. \
         Each error is that of the worst output. An arrow leads from fp32 to the variant.",
        Vec::from_iter(sample_counts).join(" or ")
    );
    if variants
        .iter()
        .any(|variant| variant.step.latency.is_some())
    {
        note += " Latency is a multiple of fp32's time on one thread, with the middle half of the rounds in brackets.";
    }
    if variants
        .iter()
        .any(|variant| variant.gate_word() == "failed")
    {
        note += &format!(" {FAILED_MARK} marks a figure beyond its gate's limit.");
    }
    Some(note)
}

/// Each warning after the name of its variant.
pub fn warnings(variants: &[Variant]) -> Vec<String> {
    let mut lines = Vec::new();
    for variant in variants {
        let warnings = variant.step.warnings.iter();
        lines.extend(warnings.map(|warning| format!("{}: {warning}", variant.name)));
    }
    lines
}
