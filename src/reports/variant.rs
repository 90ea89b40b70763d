//! Joins a step's report with those of its files.

use std::collections::HashMap;
use std::path::Path;

use indexmap::IndexSet;
use serde_json::json;

use super::outcome::{OutputReport, Report, StepReport};
use crate::onnx::Port;
use crate::runtime::{Measurement, OutputError};

/// A step's result that was published or measured.
pub struct Variant<'a> {
    pub step: &'a StepReport,
    /// Its file in the output folder, or else `MODEL:STEP`.
    pub name: String,
    pub path: Option<&'a Path>,
    /// With its data files.
    pub bytes: u64,
    pub data_files: usize,
    pub is_written: bool,
}

impl<'a> Variant<'a> {
    pub fn all(reports: &'a [Report]) -> Vec<Self> {
        let mut variants = Vec::new();
        for report in reports {
            // Several recipes have a folder each, and its name tells their files apart.
            let root = match report.out.parent() {
                Some(parent) if reports.len() > 1 => parent,
                _ => &report.out,
            };
            variants.extend(Self::of_recipe(report, root));
        }
        variants
    }

    /// The variants of one model come together. Their names are relative to `root`.
    fn of_recipe(report: &'a Report, root: &Path) -> Vec<Self> {
        let mut files_by_step: HashMap<(&str, &str), Vec<&OutputReport>> = HashMap::new();
        for output in &report.outputs {
            if let Some(origin) = &output.origin {
                let files = files_by_step.entry((&origin.model, &origin.step));
                files.or_default().push(output);
            }
        }
        let mut variants = Vec::new();
        for step in &report.steps {
            if let Some(files) = files_by_step.get(&(step.model.as_str(), step.step.as_str())) {
                variants.push(Self::published(step, files, root));
            } else if step.verify.is_some() {
                variants.push(Self::unpublished(step));
            }
        }
        let models: IndexSet<&str> = report
            .steps
            .iter()
            .map(|step| step.model.as_str())
            .collect();
        variants.sort_by_key(|variant| models.get_index_of(variant.step.model.as_str()));
        variants
    }

    /// `files` are the model's own file, then its data files.
    fn published(step: &'a StepReport, files: &[&'a OutputReport], root: &Path) -> Self {
        let path = files[0].path.as_path();
        Self {
            step,
            name: path
                .strip_prefix(root)
                .unwrap_or(path)
                .display()
                .to_string(),
            path: Some(path),
            bytes: files.iter().map(|file| file.bytes).sum(),
            data_files: files.len() - 1,
            is_written: files.iter().any(|file| file.written),
        }
    }

    fn unpublished(step: &'a StepReport) -> Self {
        Self {
            step,
            name: step.label.clone(),
            path: None,
            bytes: step.bytes.unwrap_or(0),
            data_files: 0,
            is_written: false,
        }
    }

    /// `None` also for a gate that only loaded the result.
    pub fn measurement(&self) -> Option<&Measurement> {
        let measurement = &self.step.verify.as_ref()?.measurement;
        if measurement.outputs.is_empty() {
            return None;
        }
        Some(measurement)
    }

    /// What its gate's program printed as JSON, after the variant's name.
    pub fn program_report(&self) -> Option<String> {
        let report = self.step.verify.as_ref()?.run.as_ref()?.report.as_ref()?;
        Some(format!("{}: {}", self.name, json!(report)))
    }

    /// The highest value that one figure has in any output.
    pub(super) fn highest(&self, figure: fn(&OutputError) -> f64) -> Option<f64> {
        self.measurement()?
            .outputs
            .iter()
            .map(figure)
            .reduce(f64::max)
    }

    pub(super) fn inputs(&self) -> &[Port] {
        match &self.step.interface {
            Some(interface) => &interface.inputs,
            None => &[],
        }
    }

    pub(super) fn outputs(&self) -> &[Port] {
        match &self.step.interface {
            Some(interface) => &interface.outputs,
            None => &[],
        }
    }

    pub fn input_types(&self) -> String {
        element_types(self.inputs())
    }

    pub fn output_types(&self) -> String {
        element_types(self.outputs())
    }

    /// One word for what its gate found, or none without a gate.
    pub(super) fn gate_word(&self) -> &'static str {
        match &self.step.verify {
            Some(verdict) if !verdict.passed => "failed",
            Some(verdict) if !verdict.checks.is_empty() || verdict.run.is_some() => "passed",
            Some(verdict) if verdict.measurement.samples > 0 => "measured",
            Some(_) => "loads",
            None => "",
        }
    }
}

/// The distinct types of the ports without their shapes, such as "float32, int64".
fn element_types(ports: &[Port]) -> String {
    let types: IndexSet<&str> = ports
        .iter()
        .filter_map(|port| port.ty.split('[').next())
        .collect();
    Vec::from_iter(types).join(", ")
}
