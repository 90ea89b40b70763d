//! Matches named arrays to a model's inputs.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::file::ArrayFile;
use crate::onnx::DataType;
use crate::paths::has_any_extension;
use crate::samples::array::Array;
use crate::samples::form::{FileKind, SampleForm};
use crate::samples::input::InputSpec;
use crate::samples::sample::{Labels, Sample, VisitSample};
use crate::samples::source::{SampleFile, SampleFiles};
use crate::samples::text;

/// numpy's name for the first array that was saved without one. A lone `.npy` file gets it too.
const UNNAMED: &str = "arr_0";

pub fn for_each(source: &SampleFiles, inputs: &[InputSpec], visit: VisitSample) -> Result<()> {
    let read = |file: ArrayFile, origin: &str, is_stacked, visit: VisitSample| {
        let matcher = ArrayMatcher {
            source,
            inputs,
            file,
            is_stacked,
        };
        matcher.for_each(origin, visit)
    };
    if source.form == SampleForm::NpyFolder {
        let by_stem: BTreeMap<&str, &Path> = source.files.iter().map(stem_and_path).collect();
        if inputs
            .iter()
            .any(|input| by_stem.contains_key(source.role_of(input)))
        {
            let first = &source.files[0];
            let folder = first
                .shown
                .strip_suffix(&first.name)
                .unwrap_or(&first.shown);
            let outcome =
                ArrayFile::open_npy(by_stem).and_then(|file| read(file, folder, true, visit));
            return outcome.with_context(|| format!("with the samples in {folder}"));
        }
    }
    let is_stacked = matches!(source.form, SampleForm::Stacked | SampleForm::StackedNpy);
    for file in &source.files {
        open(file, &source.form)
            .and_then(|arrays| read(arrays, &file.shown, is_stacked, visit))
            .with_context(|| file.naming())?;
    }
    Ok(())
}

/// The complaint, if a rename is for an input that the model lacks.
pub fn unknown_rename(source: &SampleFiles, inputs: &[InputSpec]) -> Option<String> {
    let is_input = |name: &str| inputs.iter().any(|input| input.name == name);
    let name = source.renames.keys().find(|name| !is_input(name))?;
    Some(format!(
        "`inputs` names `{name}`, which is not an input of the model"
    ))
}

fn stem_and_path(file: &SampleFile) -> (&str, &Path) {
    (&file.name[..file.name.len() - ".npy".len()], &file.path)
}

fn open<'a>(file: &'a SampleFile, form: &SampleForm) -> Result<ArrayFile<'a>> {
    if matches!(form, SampleForm::StackedNpy | SampleForm::NpyFolder) {
        return ArrayFile::open_npy([(UNNAMED, file.path.as_path())].into());
    }
    let opened = ArrayFile::open_npz(&file.path);
    if opened.is_err()
        && let Some(form) = likely_form(&file.name)
    {
        bail!("a plain path names .npz or .npy arrays; for this file write `{{ {form} }}`");
    }
    opened
}

fn likely_form(name: &str) -> Option<&'static str> {
    if has_any_extension(name, &[".csv", ".tsv", ".jsonl", ".ndjson"]) {
        Some("lines = FILE, column = NAME, tokenizer = FILE")
    } else if has_any_extension(name, &[".txt"]) {
        Some("lines = FILE, tokenizer = FILE")
    } else if FileKind::Images.reads(name) {
        Some("images = FILE, preprocessor = FILE")
    } else if FileKind::Audio.reads(name) {
        Some("audio = FILE, preprocessor = FILE")
    } else {
        None
    }
}

struct ArrayMatcher<'a> {
    source: &'a SampleFiles,
    inputs: &'a [InputSpec],
    file: ArrayFile<'a>,
    /// Whether the first axis counts samples. Otherwise the file is one feed.
    is_stacked: bool,
}

/// Where an input's values come from.
enum InputSource {
    Array {
        fed_shape: Vec<usize>,
    },
    /// What a decoder gets in its first step: an empty past, say.
    FirstStep,
}

impl ArrayMatcher<'_> {
    fn for_each(&self, origin: &str, visit: VisitSample) -> Result<()> {
        if let Some(fault) = unknown_rename(self.source, self.inputs) {
            return Err(self.mismatch(&fault));
        }
        let array_names = Vec::from_iter(self.inputs.iter().map(|input| self.array_for(input)));
        // The arrays for the inputs, and then the labels.
        let mut names: Vec<&str> = array_names.iter().flatten().copied().collect();
        if let Some(labels) = &self.source.labels {
            names.push(labels);
        }
        self.check_arrays(&names)?;
        let mut sources = Vec::new();
        for (input, name) in self.inputs.iter().zip(array_names) {
            sources.push(self.input_source(input, name)?);
        }

        if !self.is_stacked || names.is_empty() {
            let arrays = self.file.read_whole(&names)?;
            return visit(self.sample_of(arrays, &sources, origin.to_owned())?);
        }
        let count = self.file.headers[names[0]].shape[0];
        let mut row = 0;
        self.file.for_each_row(&names, count, &mut |arrays| {
            let origin = format!("{origin}, row {row}");
            row += 1;
            visit(self.sample_of(arrays, &sources, origin)?)
        })
    }

    /// `None` for an input that is filled in.
    fn array_for<'a>(&'a self, input: &'a InputSpec) -> Option<&'a str> {
        let has = |name: &str| self.file.headers.contains_key(name);
        let role = self.source.role_of(input);
        if has(role) || role != input.name {
            return Some(role);
        }
        // With one past in the file, a missing one is a mistake.
        let has_past = self
            .inputs
            .iter()
            .any(|other| text::is_past(other) && has(self.source.role_of(other)));
        let is_filled = |other: &InputSpec| !has_past && self.is_of_first_step(other);
        if is_filled(input) {
            return None;
        }
        let needed = self.inputs.iter().filter(|other| !is_filled(other));
        if needed.count() == 1 && has(UNNAMED) {
            return Some(UNNAMED);
        }
        Some(role)
    }

    fn is_of_first_step(&self, input: &InputSpec) -> bool {
        let is_decoder = self.inputs.iter().any(text::is_past);
        let is_position = matches!(input.name.as_str(), "position_ids" | "cache_position");
        let has_tokens = self.position_of("input_ids").is_some();
        text::is_past(input)
            || is_decoder && (input.name == "use_cache_branch" || is_position && has_tokens)
    }

    fn position_of(&self, name: &str) -> Option<usize> {
        self.inputs.iter().position(|input| input.name == name)
    }

    fn sample_of(
        &self,
        mut arrays: Vec<Array>,
        sources: &[InputSource],
        origin: String,
    ) -> Result<Sample> {
        let mut labels = None;
        if self.source.labels.is_some()
            && let Some(array) = arrays.pop()
        {
            ensure!(
                !array.dtype.is_string(),
                "`labels` must be the numbers of classes, not strings"
            );
            labels = Some(Labels::new(array.reals()));
        }
        let mut arrays = arrays.into_iter();
        let mut given = Vec::new();
        for source in sources {
            given.push(match source {
                InputSource::Array { fed_shape } => arrays.next().map(|array| Array {
                    shape: fed_shape.clone(),
                    ..array
                }),
                InputSource::FirstStep => None,
            });
        }
        for (position, input) in self.inputs.iter().enumerate() {
            if given[position].is_none() {
                given[position] = Some(self.first_step_value(input, &given)?);
            }
        }
        Ok(Sample {
            inputs: given.into_iter().flatten().collect(),
            labels,
            batch_share: 1.0,
            origin,
        })
    }

    fn first_step_value(&self, input: &InputSpec, given: &[Option<Array>]) -> Result<Array> {
        let named = |name: &str| given[self.position_of(name)?].as_ref();
        let tokens = named("input_ids").or(given.iter().flatten().next());
        let shape = tokens.map_or(&[][..], |tokens| &tokens.shape);
        if text::is_past(input) {
            let mut empty = text::empty_past(input)?;
            if let (None, [batch, _, ..]) = (input.fixed_size(0), shape) {
                empty[0] = *batch;
            }
            return Ok(Array::from_ints(empty, &[]));
        }
        if input.name == "use_cache_branch" {
            return Ok(Array::from_ints(vec![1; input.shape.len()], &[0]));
        }
        let length = shape.last().copied().unwrap_or(1);
        if input.shape.len() == 1 {
            return Ok(Array::from_ints(
                vec![length],
                &Vec::from_iter(0..length as i64),
            ));
        }
        // Padding takes up no position.
        let mask = match named("attention_mask") {
            Some(mask) if mask.shape == shape => mask.reals(),
            _ => vec![1.0; shape.iter().product()],
        };
        let mut positions = Vec::new();
        for row in mask.chunks(length.max(1)) {
            let mut tokens_so_far = 0;
            for is_token in row {
                tokens_so_far += i64::from(*is_token != 0.0);
                positions.push((tokens_so_far - 1).max(0));
            }
        }
        Ok(Array::from_ints(shape.to_vec(), &positions))
    }

    /// Checks that the arrays are there, can be read, and agree on the number of samples.
    fn check_arrays(&self, names: &[&str]) -> Result<()> {
        for name in names {
            let Some(header) = self.file.headers.get(*name) else {
                let fault = format!(
                    "there is no array `{name}`; `inputs = {{ INPUT = \"ARRAY\" }}` maps other names"
                );
                return Err(self.mismatch(&fault));
            };
            header.dtype().with_context(|| format!("array `{name}`"))?;

            let count = header.shape.first();
            let expected = self.file.headers[names[0]].shape.first();
            if self.is_stacked && (matches!(count, None | Some(0)) || count != expected) {
                let fault = format!(
                    "the array `{name}` must have as many samples as the others, and at least one"
                );
                return Err(self.mismatch(&fault));
            }
        }
        Ok(())
    }

    fn input_source(&self, input: &InputSpec, name: Option<&str>) -> Result<InputSource> {
        let Some(name) = name else {
            return Ok(InputSource::FirstStep);
        };
        let header = &self.file.headers[name];
        let has_right_kind = header.dtype()?.is_string() == (input.data_type() == DataType::String);
        match self.fed_shape(input, &header.shape) {
            Some(fed_shape) if has_right_kind => Ok(InputSource::Array { fed_shape }),
            _ => {
                let fault = format!("the array `{name}` does not fit the input `{}`", input.name);
                Err(self.mismatch(&fault))
            }
        }
    }

    fn fed_shape(&self, input: &InputSpec, stored: &[usize]) -> Option<Vec<usize>> {
        let sample = if self.is_stacked {
            &stored[1..]
        } else {
            stored
        };
        let batch_of_one = [&[1], sample].concat();
        // A row becomes a batch of one, unless it is a scalar or has its own batch axis.
        let is_scalar = sample.is_empty() && input.is_scalar();
        if self.is_stacked && !is_scalar && input.accepts(&batch_of_one) {
            return Some(batch_of_one);
        }
        if input.accepts_row(sample) {
            return Some(sample.to_vec());
        }
        input.accepts_row(&batch_of_one).then_some(batch_of_one)
    }

    /// An error that sets what the model wants beside what the file has.
    fn mismatch(&self, fault: &str) -> anyhow::Error {
        let wanted: Vec<String> = self.inputs.iter().map(ToString::to_string).collect();
        let headers = self.file.headers.iter();
        let found: Vec<String> = headers
            .map(|(name, header)| format!("{name}: {header}"))
            .collect();
        let form = if self.is_stacked {
            "its first axis counts samples, each fed as a batch of one"
        } else {
            "each file is one whole feed"
        };
        anyhow!(
            "{fault}\n  the model wants {}\n  the file has {} ({form})",
            wanted.join(", "),
            found.join(", ")
        )
    }
}
