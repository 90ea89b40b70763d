//! Runs a language model token by token on a batch of rows, so that it writes them.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use crate::onnx::Interface;
use crate::runtime::{Carried, Feed, LoadedModel, Reading, Summary, Tensor, present_names};
use crate::samples::{RowDraft, RowPrompts, SampleFiles, TokenStep, fixed_length};

pub struct TextWriter<'a> {
    model: &'a mut LoadedModel,
    files: &'a SampleFiles,
    /// The position of that output.
    logits: usize,
    /// The outputs that become the next step's past. Without any, each step reads the rows from their start.
    presents: Vec<Carried>,
    /// Of a finished row.
    length: usize,
    is_length_fixed: bool,
    has_batch_axis: bool,
    fixed_batch: Option<usize>,
}

impl<'a> TextWriter<'a> {
    pub fn new(
        model: &'a mut LoadedModel,
        interface: &Interface,
        files: &'a SampleFiles,
        length: usize,
    ) -> Result<Self> {
        let outputs = Vec::from_iter(interface.outputs.iter().map(|port| &port.name));
        let logits = outputs.iter().position(|name| name.ends_with("logits"));
        let fixed_length = fixed_length(files, &model.inputs);
        ensure!(
            fixed_length != Some(1),
            "it takes one token at a time, so it cannot read a row; use the merged decoder, or the one without a past"
        );
        let mut presents = Vec::new();
        let mut has_batch_axis = true;
        let mut fixed_batch = None;
        for input in &model.inputs {
            let role = files.role_of(input);
            if role.ends_with("input_ids") {
                has_batch_axis = input.shape.len() > 1;
                fixed_batch = if has_batch_axis {
                    input.fixed_size(0)
                } else {
                    Some(1)
                };
            }
            if role.starts_with("past") {
                let names = present_names(role);
                let output = outputs.iter().position(|name| names.contains(name));
                presents.push(output.map(|output| Carried {
                    output,
                    input: input.name.clone(),
                }));
            }
        }
        // A past is of use only if all of it comes back, and the model takes one token at a time.
        let presents: Option<Vec<Carried>> = presents.into_iter().collect();
        Ok(Self {
            model,
            files,
            logits: logits.unwrap_or(0),
            presents: match fixed_length {
                None => presents.unwrap_or_default(),
                Some(_) => Vec::new(),
            },
            length: fixed_length.unwrap_or(length),
            is_length_fixed: fixed_length.is_some(),
            has_batch_axis,
            fixed_batch,
        })
    }

    pub fn row_length(&self) -> usize {
        self.length
    }

    pub fn has_past(&self) -> bool {
        !self.presents.is_empty()
    }

    /// The tokens of the rows with these numbers.
    pub fn write(&mut self, prompts: &RowPrompts, rows: Range<usize>) -> Result<Vec<Vec<i64>>> {
        let batch = self.fixed_batch.unwrap_or(rows.len());
        let mut written = Vec::new();
        for first in rows.clone().step_by(batch) {
            let mut drafts = Vec::from_iter((first..first + batch).map(|row| prompts.draft(row)));
            for known in 1..self.length {
                let mut logits = self.next_logits(&drafts, known);
                if known > 1 {
                    logits = logits.with_context(|| {
                        format!("at token {known} of a `length` of {}", self.length)
                    });
                }
                let scores = logits?.numbers();
                for (draft, scores) in drafts.iter_mut().zip(scores.chunks(scores.len() / batch)) {
                    draft.add_token(scores)?;
                }
            }
            written.extend(drafts.into_iter().map(|draft| draft.tokens));
        }
        written.truncate(rows.len());
        Ok(written)
    }

    /// For the token after the `known` ones that each draft has.
    fn next_logits(&mut self, drafts: &[RowDraft], known: usize) -> Result<Tensor> {
        let cached = if self.has_past() { known - 1 } else { 0 };
        let padding = if self.is_length_fixed {
            self.length - known
        } else {
            0
        };
        let mut ids = Vec::new();
        for draft in drafts {
            ids.extend(&draft.tokens[cached..]);
            ids.resize(ids.len() + padding, 0);
        }
        let step = TokenStep {
            ids: &ids,
            rows: drafts.len(),
            cached,
            padding,
        };
        let mut feeds = Vec::new();
        for input in &self.model.inputs {
            let is_carried = self.presents.iter().any(|past| past.input == input.name);
            if cached == 0 || !is_carried {
                feeds.push(Feed::from_array(input, &step.feed(self.files, input)?)?);
            }
        }

        let position = known - 1 - cached;
        let reading = Reading {
            output: self.logits,
            summary: Summary::Position(position),
        };
        let mut outputs = self.model.run_changed(&feeds, &[reading], &self.presents)?;
        let mut logits = outputs.pop().context("the model has no output")?;
        if !self.has_batch_axis && logits.shape.len() == 2 {
            logits.shape.insert(0, 1);
            logits = logits.at_position(position);
        }
        let tokens = logits.shape.last().copied().unwrap_or(0);
        ensure!(
            logits.is_real() && tokens > 0 && logits.element_count() == drafts.len() * tokens,
            "its output `{}` is no list of scores for the next token",
            logits.name
        );
        Ok(logits)
    }
}
