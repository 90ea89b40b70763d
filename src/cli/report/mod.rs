//! A build's variants with their figures, for the terminal and for `--report` files.

mod html;
mod markdown;
mod plot;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indexmap::IndexSet;

use super::size;
use super::table::figure;
use crate::engine::{OutputReport, Report, StepReport};
use crate::onnx::Port;
use crate::runtime::{Measurement, OutputError};
use crate::scratch;

pub const COLUMNS: [&str; 6] = [
    "size", "of fp32", "cosine", "max diff", "accuracy", "latency",
];

/// A step's result that was published or measured.
pub struct Variant<'a> {
    pub step: &'a StepReport,
    /// Its file in the output folder, or else `MODEL:STEP`.
    pub name: String,
    pub path: Option<&'a Path>,
    pub bytes: u64,
    pub data_files: usize,
    pub is_written: bool,
}

impl<'a> Variant<'a> {
    pub fn all(reports: &'a [Report]) -> Vec<Self> {
        // Several recipes have a folder each, and its name tells their files apart.
        let root = |report: &'a Report| {
            report
                .out
                .ancestors()
                .nth(usize::from(reports.len() > 1))
                .unwrap_or(&report.out)
        };
        reports
            .iter()
            .flat_map(|report| Self::of(report, root(report)))
            .collect()
    }

    fn of(report: &'a Report, out: &Path) -> Vec<Self> {
        let mut files: HashMap<(&str, &str), Vec<&OutputReport>> = HashMap::new();
        for (output, origin) in report
            .outputs
            .iter()
            .filter_map(|output| Some((output, output.origin.as_ref()?)))
        {
            files
                .entry((&origin.model, &origin.step))
                .or_default()
                .push(output);
        }
        let variant = |step: &'a StepReport| {
            let files = files
                .get(&(step.model.as_str(), step.step.as_str()))
                .map_or(&[][..], Vec::as_slice);
            let path = files.first().map(|file| file.path.as_path());
            (path.is_some() || step.verify.is_some()).then(|| Self {
                step,
                name: path.map_or(step.label.clone(), |path| {
                    path.strip_prefix(out).unwrap_or(path).display().to_string()
                }),
                path,
                bytes: if path.is_some() {
                    files.iter().map(|file| file.bytes).sum()
                } else {
                    step.bytes.unwrap_or(0)
                },
                data_files: files.len().saturating_sub(1),
                is_written: files.iter().any(|file| file.written),
            })
        };
        let models: IndexSet<&str> = report
            .steps
            .iter()
            .map(|step| step.model.as_str())
            .collect();
        let mut variants: Vec<Self> = report.steps.iter().filter_map(variant).collect();
        variants.sort_by_key(|variant| models.get_index_of(variant.step.model.as_str()));
        variants
    }

    pub fn measurement(&self) -> Option<&Measurement> {
        self.step
            .verify
            .as_ref()
            .map(|verdict| &verdict.measurement)
            .filter(|measurement| !measurement.outputs.is_empty())
    }

    /// The highest figure of any output.
    fn worst(&self, figure: fn(&OutputError) -> f64) -> Option<f64> {
        self.measurement()?
            .outputs
            .iter()
            .map(figure)
            .reduce(f64::max)
    }

    /// One for each of `COLUMNS`, empty where nothing was measured.
    pub fn cells(&self) -> [String; 6] {
        let accuracy = self
            .measurement()
            .and_then(|measurement| measurement.accuracy_before.zip(measurement.accuracy_after));
        [
            Some(size(self.bytes)),
            self.step
                .source_bytes
                .map(|source| format!("{:.1}%", 100.0 * self.bytes as f64 / source as f64)),
            self.worst(|output| -output.cosine)
                .map(|cosine| format!("{:.6}", -cosine)),
            self.worst(|output| output.max_abs_diff).map(figure),
            accuracy
                .map(|(before, after)| format!("{:.1}% → {:.1}%", 100.0 * before, 100.0 * after)),
            self.step.latency.as_ref().map(|latency| {
                format!("{} → {} ms", figure(latency.source_ms), figure(latency.ms))
            }),
        ]
        .map(Option::unwrap_or_default)
    }

    fn ports(&self) -> [&[Port]; 2] {
        self.step
            .interface
            .as_ref()
            .map_or([&[], &[]], |interface| {
                [&interface.inputs, &interface.outputs]
            })
    }

    /// The distinct element types of the inputs, and of the outputs.
    pub fn element_types(&self) -> [String; 2] {
        self.ports().map(|ports| {
            Vec::from_iter(
                ports
                    .iter()
                    .filter_map(|port| port.ty.split('[').next())
                    .collect::<IndexSet<_>>(),
            )
            .join(", ")
        })
    }

    fn gate(&self) -> &'static str {
        match &self.step.verify {
            Some(verdict) if !verdict.passed => "failed",
            Some(verdict) if !verdict.checks.is_empty() => "passed",
            Some(verdict) if verdict.measurement.samples > 0 => "measured",
            Some(_) => "loads",
            None => "",
        }
    }
}

/// The titles and rows of the table in a report file, without columns that are empty throughout.
fn grid(variants: &[Variant]) -> (Vec<&'static str>, Vec<Vec<String>>) {
    let titles = [
        &["file", "op"][..],
        &COLUMNS,
        &["inputs", "outputs", "gate"],
    ]
    .concat();
    let row = |variant: &Variant| {
        [
            &[variant.name.clone(), variant.step.op.to_owned()][..],
            &variant.cells(),
            &variant.element_types(),
            &[variant.gate().to_owned()],
        ]
        .concat()
    };
    let rows: Vec<Vec<String>> = variants.iter().map(row).collect();
    let used: Vec<usize> = (0..titles.len())
        .filter(|column| *column == 0 || rows.iter().any(|row| !row[*column].is_empty()))
        .collect();
    (
        used.iter().map(|column| titles[*column]).collect(),
        rows.iter()
            .map(|row| used.iter().map(|column| row[*column].clone()).collect())
            .collect(),
    )
}

fn method(variants: &[Variant]) -> Option<String> {
    let runtime = &variants
        .iter()
        .find(|variant| variant.measurement().is_some())?
        .step
        .verify
        .as_ref()?
        .runtime;
    let counts: IndexSet<String> = variants
        .iter()
        .filter_map(|variant| Some(variant.measurement()?.samples.to_string()))
        .collect();
    Some(format!(
        "Measured against the fp32 model on {} samples, with ONNX Runtime {runtime} on the CPU. \
         Each error is that of the worst output. An arrow leads from fp32 to the variant.",
        Vec::from_iter(counts).join(" or ")
    ))
}

pub fn check_name(text: &str) -> Result<PathBuf, &'static str> {
    let path = PathBuf::from(text);
    let is_known = path.extension().is_some_and(|extension| {
        ["md", "html", "json"]
            .iter()
            .any(|known| extension == *known)
    });
    is_known
        .then_some(path)
        .ok_or("expected a name that ends in .md, .html or .json")
}

/// Writes the report in the format that the name asks for.
pub fn write(path: &Path, title: &str, variants: &[Variant], json: &str) -> Result<()> {
    let text = match path.extension().and_then(|extension| extension.to_str()) {
        Some("md") => markdown::render(variants),
        Some("html") => html::render(title, variants),
        _ => format!("{json}\n"),
    };
    scratch::write_whole(path, text.as_bytes())
        .with_context(|| format!("cannot write the report {}", path.display()))
}
