//! Matches sample files to a model's inputs, and streams their samples.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::array::Array;
use super::input::InputSpec;
use super::npz::{self, NpzFile};
use super::text::{self, TextRows};

pub struct SampleFiles {
    pub paths: Vec<PathBuf>,
    pub form: SampleForm,
    /// The array for each input that has another name.
    pub renames: BTreeMap<String, String>,
    /// The array that holds the right answers.
    pub labels: Option<String>,
    /// The most samples to use.
    pub limit: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum SampleForm {
    /// One `.npz` file whose first axis counts samples.
    Stacked,
    /// One feed in each `.npz` file.
    Folder,
    /// A text file, then a tokenizer.
    Text(TextRows),
}

pub struct Sample {
    /// In the order of the model's inputs.
    pub inputs: Vec<Array>,
    pub labels: Option<Array>,
}

type VisitSample<'a> = &'a mut dyn FnMut(Sample) -> Result<()>;

impl SampleFiles {
    pub fn for_each(
        &self,
        inputs: &[InputSpec],
        mut visit: impl FnMut(Sample) -> Result<()>,
    ) -> Result<()> {
        let naming = |path: &Path| format!("with the samples in {}", path.display());
        if let SampleForm::Text(rows) = self.form {
            return self
                .for_each_in_text(rows, inputs, &mut visit)
                .with_context(|| naming(&self.paths[0]));
        }
        for path in self.paths.iter().take(self.limit) {
            self.for_each_in_npz(path, inputs, &mut visit)
                .with_context(|| naming(path))?;
        }
        Ok(())
    }

    /// The size and checksum of the input arrays of each file: equal for the same samples under any
    /// name.
    pub fn fingerprints(&self) -> Vec<BTreeSet<String>> {
        let is_input = |name: &str| {
            self.renames.is_empty() || self.renames.values().any(|array| array == name)
        };
        self.paths
            .iter()
            .filter_map(|path| npz::fingerprint(path, is_input))
            .collect()
    }

    fn for_each_in_text(
        &self,
        mut rows: TextRows,
        inputs: &[InputSpec],
        visit: VisitSample,
    ) -> Result<()> {
        if let Some(fault) = self.unknown_rename(inputs) {
            bail!(fault);
        }
        let token_input = inputs
            .iter()
            .find(|input| self.array_for(input) == "input_ids");
        if let Some(length) = token_input.and_then(text::fixed_length) {
            rows.length = length;
        }
        let rows = rows.read(&self.paths[0], &self.paths[1])?;
        for ids in rows.iter().take(self.limit) {
            let inputs = inputs
                .iter()
                .map(|input| text::feed(input, self.array_for(input), ids))
                .collect::<Result<_>>()?;
            visit(Sample {
                inputs,
                labels: None,
            })?;
        }
        Ok(())
    }

    fn for_each_in_npz(&self, path: &Path, inputs: &[InputSpec], visit: VisitSample) -> Result<()> {
        let file = NpzFile::open(path)?;
        // The arrays for the inputs, and then the labels.
        let mut names: Vec<&str> = inputs.iter().map(|input| self.array_for(input)).collect();
        if let Some(labels) = &self.labels {
            names.push(labels);
        }
        self.check_arrays(&file, inputs, &names)?;
        let shapes = self.fed_shapes(&file, inputs)?;

        let mut visit_arrays = |arrays| visit(self.sample_of(arrays, &shapes));
        if self.is_stacked() && !names.is_empty() {
            let count = file.headers[names[0]].shape[0];
            file.for_each_row(&names, count, self.limit, &mut visit_arrays)
        } else {
            visit_arrays(file.read_whole(&names)?)
        }
    }

    fn sample_of(&self, mut arrays: Vec<Array>, shapes: &[Vec<usize>]) -> Sample {
        let labels = match self.labels {
            Some(_) => arrays.pop(),
            None => None,
        };
        for (array, shape) in arrays.iter_mut().zip(shapes) {
            array.shape.clone_from(shape);
        }
        Sample {
            inputs: arrays,
            labels,
        }
    }

    /// Checks that the arrays are there, hold numbers, and agree on the number of samples.
    fn check_arrays(&self, file: &NpzFile, inputs: &[InputSpec], names: &[&str]) -> Result<()> {
        if let Some(fault) = self.unknown_rename(inputs) {
            return Err(self.mismatch(file, inputs, &fault));
        }
        for name in names {
            let Some(header) = file.headers.get(*name) else {
                let fault = format!(
                    "there is no array `{name}`; `inputs = {{ INPUT = \"ARRAY\" }}` maps other names"
                );
                return Err(self.mismatch(file, inputs, &fault));
            };
            header.dtype().with_context(|| format!("array `{name}`"))?;

            let count = header.shape.first();
            let expected = file.headers[names[0]].shape.first();
            if self.is_stacked() && (matches!(count, None | Some(0)) || count != expected) {
                let fault = format!(
                    "the array `{name}` must have as many samples as the others, and at least one"
                );
                return Err(self.mismatch(file, inputs, &fault));
            }
        }
        Ok(())
    }

    /// The shape in which each input is fed.
    fn fed_shapes(&self, file: &NpzFile, inputs: &[InputSpec]) -> Result<Vec<Vec<usize>>> {
        let mut shapes = Vec::new();
        for input in inputs {
            let name = self.array_for(input);
            let Some(shape) = self.fed_shape(input, &file.headers[name].shape) else {
                let fault = format!("the array `{name}` does not fit the input `{}`", input.name);
                return Err(self.mismatch(file, inputs, &fault));
            };
            shapes.push(shape);
        }
        Ok(shapes)
    }

    fn fed_shape(&self, input: &InputSpec, stored: &[usize]) -> Option<Vec<usize>> {
        let mut sample = stored;
        if self.is_stacked() {
            // A row becomes a batch of one, unless it is a scalar or has its own batch axis.
            sample = &stored[1..];
            let is_scalar = sample.is_empty() && input.is_scalar();
            let batch_of_one = [&[1], sample].concat();
            if !is_scalar && input.accepts(&batch_of_one) {
                return Some(batch_of_one);
            }
        }
        input.accepts(sample).then(|| sample.to_vec())
    }

    /// An error that sets what the model wants beside what the file has.
    fn mismatch(&self, file: &NpzFile, inputs: &[InputSpec], fault: &str) -> anyhow::Error {
        let wanted: Vec<String> = inputs.iter().map(ToString::to_string).collect();
        let found: Vec<String> = file
            .headers
            .iter()
            .map(|(name, header)| format!("{name}: {header}"))
            .collect();
        let form = if self.is_stacked() {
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

    /// The complaint, if a rename is for an input that the model lacks.
    fn unknown_rename(&self, inputs: &[InputSpec]) -> Option<String> {
        let is_input = |name: &str| inputs.iter().any(|input| input.name == name);
        let name = self.renames.keys().find(|name| !is_input(name))?;
        Some(format!(
            "`inputs` names `{name}`, which is not an input of the model"
        ))
    }

    /// The array that feeds an input or, for text, the role that the input plays.
    fn array_for<'a>(&'a self, input: &'a InputSpec) -> &'a str {
        self.renames.get(&input.name).unwrap_or(&input.name)
    }

    fn is_stacked(&self) -> bool {
        self.form == SampleForm::Stacked
    }
}
