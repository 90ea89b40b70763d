//! A step's `verify`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::commands::{GateProgram, PROGRAM_KEYS};
use super::error::Result;
use super::item::{Item, TomlEntry, TomlTable};
use super::model_parts::StepModel;
use super::samples::{SampleNeeds, Samples};
use crate::samples::{FOLDER_LABELS, SampleForm};

/// Compares a step's result with its fp32 model. With no data, it only loads the result.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Gate {
    /// One entry for each form.
    #[serde(skip)]
    pub data: Vec<Samples>,
    #[serde(skip)]
    pub program: Option<GateProgram>,
    /// The array or the column with each sample's class, or "folders" for images and audio. Adds the accuracy before and after.
    pub labels: Option<String>,
    /// The outputs that limits apply to. The default is all for distances, and the first for figures about classes.
    pub outputs: Vec<String>,
    pub min_cosine: Option<f64>,
    pub max_relative_error: Option<f64>,
    pub max_abs_diff: Option<f64>,
    pub max_kl: Option<f64>,
    pub min_top1_agreement: Option<f64>,
    pub max_accuracy_drop: Option<f64>,
    /// The result's time on the first sample, as a ratio to the fp32 model's. Both run on one CPU thread.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_latency: Option<f64>,
    /// The word error rate against the fp32 model's transcripts, with this step's results for all parts of the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_wer: Option<f64>,
    /// How unlike the fp32 model's a waveform sounds, in decibels beyond what the model's own noise makes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_spectral_distance: Option<f64>,
}

/// The values that make sense for a limit.
#[derive(Clone, Copy)]
enum LimitRange {
    ZeroToOne,
    NotNegative,
}

const LIMITS: [(&str, LimitRange); 9] = [
    ("min_cosine", LimitRange::ZeroToOne),
    ("max_relative_error", LimitRange::NotNegative),
    ("max_abs_diff", LimitRange::NotNegative),
    ("max_kl", LimitRange::NotNegative),
    ("min_top1_agreement", LimitRange::ZeroToOne),
    ("max_accuracy_drop", LimitRange::ZeroToOne),
    ("max_latency", LimitRange::NotNegative),
    ("max_wer", LimitRange::NotNegative),
    ("max_spectral_distance", LimitRange::NotNegative),
];

impl Gate {
    /// `true` is a gate with no data, and `false` turns off one that was inherited.
    pub(super) fn read(
        item: &Item,
        model: StepModel,
        include: Option<String>,
    ) -> Result<Option<Self>> {
        match item.to_json() {
            Json::Bool(true) => return Ok(Some(Self::default())),
            Json::Bool(false) => return Ok(None),
            _ => {}
        }
        let mut table = item.table()?.clone();
        let mut keys = vec!["data", "labels", "outputs"];
        keys.extend(LIMITS.map(|(key, _)| key));
        keys.extend(PROGRAM_KEYS);
        table.reject_unknown(&keys, "`verify`")?;

        let mut gate = Self {
            program: GateProgram::take(&mut table, &item.span, include)?,
            ..item.deserialize()?
        };
        if let Some(data) = table.get("data") {
            let needs = SampleNeeds {
                transcripts: gate.max_wer.is_some(),
                labels: gate.labels.is_some() || gate.max_accuracy_drop.is_some(),
            };
            gate.data = Samples::read_all(data, model, needs)?;
            let has_media = |data: &Samples| data.form.file_kind().is_media();
            if needs.labels && gate.data.iter().any(has_media) {
                gate.labels.get_or_insert_with(|| FOLDER_LABELS.to_owned());
            }
        }
        gate.check_keys_agree(&table, model)?;
        for (key, range) in LIMITS {
            if let Some(limit) = table.get(key) {
                range.check(limit)?;
            }
        }
        Ok(Some(gate))
    }

    fn check_keys_agree(&self, table: &TomlTable, model: StepModel) -> Result<()> {
        if self.data.is_empty()
            && let Some(TomlEntry { key, .. }) = table.entries().next()
        {
            return Err(key.error(format!("`{}` needs `data` to measure on", key.text()?)));
        }
        for data in &self.data {
            check_labels(data, table, model)?;
        }
        if let Some(limit) = table.get("max_accuracy_drop")
            && self.labels.is_none()
        {
            return Err(limit.error("`max_accuracy_drop` needs `labels`"));
        }
        Ok(())
    }

    /// Whether a limit or a program judges the result's quality.
    pub fn judges_quality(&self) -> bool {
        self.limits_errors() || self.program.is_some()
    }

    pub fn limits_errors(&self) -> bool {
        self.limits_outputs() || self.limits_task()
    }

    /// A gate that only judges the task does not: a voice's waveforms never match, and a decoder has many steps.
    pub fn compares_outputs(&self) -> bool {
        !self.limits_task() || self.limits_outputs() || self.labels.is_some()
    }

    /// Whether it limits what the model is for: its words or its sound.
    fn limits_task(&self) -> bool {
        self.max_wer.is_some() || self.max_spectral_distance.is_some()
    }

    /// Whether it limits the outputs' numbers, sample by sample.
    fn limits_outputs(&self) -> bool {
        let limits = [
            self.min_cosine,
            self.max_relative_error,
            self.max_abs_diff,
            self.max_kl,
            self.min_top1_agreement,
            self.max_accuracy_drop,
        ];
        limits.iter().any(Option::is_some)
    }
}

fn check_labels(data: &Samples, table: &TomlTable, model: StepModel) -> Result<()> {
    if let Some(labels) = table.get("labels")
        && matches!(data.form, SampleForm::Text(_) | SampleForm::Generated(_))
    {
        let error = labels.error("text has no `labels`");
        return Err(error.help("limit `max_kl` or `min_top1_agreement`"));
    }
    if let Some(labels) = table.get("labels")
        && data.form.file_kind().is_media()
        && labels.text()? != FOLDER_LABELS
    {
        return Err(labels.expected(&format!(
            "\"{FOLDER_LABELS}\", since only subfolders label such files"
        )));
    }
    if let Some(labels) = table.get("labels").or(table.get("max_accuracy_drop"))
        && data
            .parts
            .as_ref()
            .is_some_and(|parts| parts.encoder != model.index)
    {
        return Err(labels
            .error("a decoder's steps have no labels")
            .help("limit `max_wer`"));
    }
    Ok(())
}

impl LimitRange {
    fn check(self, limit: &Item) -> Result<()> {
        let (allowed, description) = match self {
            Self::ZeroToOne => (0.0..=1.0, "a number from 0 to 1"),
            Self::NotNegative => (0.0..=f64::MAX, "a number that is not negative"),
        };
        match limit.to_json().as_f64() {
            Some(value) if allowed.contains(&value) => Ok(()),
            _ => Err(limit.expected(description)),
        }
    }
}
