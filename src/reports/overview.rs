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
    let verdicts = variants
        .iter()
        .filter_map(|variant| variant.step.verify.as_ref());
    let measured = Vec::from_iter(verdicts.filter(|verdict| verdict.measurement.samples > 0));
    let runtime = measured.first()?.runtime.as_ref()?;
    let sample_counts: IndexSet<String> = measured
        .iter()
        .map(|verdict| verdict.measurement.samples.to_string())
        .collect();
    let mut note = format!(
        "Measured against the fp32 model on {} samples, with ONNX Runtime {runtime} on the CPU. \
         Each error is that of the worst output. An arrow leads from fp32 to the variant.",
        Vec::from_iter(sample_counts).join(" or ")
    );
    if measured.iter().any(|verdict| verdict.word_errors.is_some()) {
        note +=
            " WER counts the words that differ from fp32's, with all parts of a variant together.";
    }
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

/// The lists that follow the table, by their titles. Each line starts with the name of its variant, and no list is empty.
pub fn lists(variants: &[Variant]) -> Vec<(&'static str, Vec<String>)> {
    let mut warnings = Vec::new();
    for variant in variants {
        let own = variant.step.warnings.iter();
        warnings.extend(own.map(|warning| format!("{}: {warning}", variant.name)));
    }
    let reports = variants
        .iter()
        .filter_map(Variant::program_report)
        .collect();
    let mut lists = vec![
        ("Reports of the gates' programs", reports),
        ("Warnings", warnings),
    ];
    lists.retain(|(_, lines)| !lines.is_empty());
    lists
}
