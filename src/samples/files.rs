//! Streams the samples of any form, as a model's inputs want them.

use anyhow::{Context, Result, bail, ensure};

use super::array::Array;
use super::batch::Batcher;
use super::classes::FolderClasses;
use super::form::{FileKind, SampleForm};
use super::input::InputSpec;
use super::sample::{Enough, Sample, VisitSample};
use super::source::{SampleFile, SampleFiles};
use super::{arrays, audio, image, text};
use crate::suggest;

pub fn for_each_sample(
    source: &SampleFiles,
    inputs: &[InputSpec],
    mut visit: impl FnMut(Sample) -> Result<()>,
) -> Result<()> {
    let mut constants = Vec::new();
    let mut sampled = Vec::new();
    for name in source.values.keys() {
        let names = inputs.iter().map(|input| input.name.as_str());
        ensure!(
            names.clone().any(|known| known == name),
            "`values` names `{name}`, which is not an input of the model; {}",
            suggest::hint(name, names)
        );
    }
    for (position, input) in inputs.iter().enumerate() {
        match source.values.get(&input.name) {
            Some(value) => constants.push((position, value.array_for(input)?)),
            None => sampled.push(input.clone()),
        }
    }

    let mut count = 0;
    let mut visit_batch = |mut sample: Sample| {
        for (position, array) in &constants {
            sample.inputs.insert(*position, array.clone());
        }
        visit(sample)?;
        count += 1;
        ensure!(count < source.limit, Enough);
        Ok(())
    };
    let mut batcher = Batcher::new(&sampled, &mut visit_batch);
    let outcome = for_each_row(source, &sampled, &mut |row| batcher.push(row));
    Enough::allow(outcome.and_then(|()| batcher.finish()))
}

fn for_each_row(source: &SampleFiles, inputs: &[InputSpec], visit: VisitSample) -> Result<()> {
    // Arrays have an error of their own, which shows what the file has.
    if source.form.file_kind() != FileKind::Arrays
        && let Some(fault) = arrays::unknown_rename(source, inputs)
    {
        bail!(fault);
    }
    let naming = || source.files[0].naming();
    match &source.form {
        SampleForm::Stacked
        | SampleForm::Folder
        | SampleForm::StackedNpy
        | SampleForm::NpyFolder => arrays::for_each(source, inputs, visit),
        SampleForm::Text(rows) => {
            text::for_each_excerpt(source, *rows, inputs, visit).with_context(naming)
        }
        SampleForm::Generated(_) => text::for_each_generated_row(source, inputs, visit),
        SampleForm::Lines(options) => {
            text::for_each_line(source, options, inputs, visit).with_context(naming)
        }
        SampleForm::Images(options) => {
            let feeder = image::ImageFeeder::new(source, options, inputs)?;
            for_each_file(source, |file| feeder.feed(&file.path), visit)
        }
        SampleForm::Audio(options) => {
            let feeder = audio::AudioFeeder::new(source, options, inputs)?;
            for_each_file(source, |file| feeder.feed(&file.path), visit)
        }
    }
}

/// For the forms in which each file is one row.
fn for_each_file(
    source: &SampleFiles,
    feed: impl Fn(&SampleFile) -> Result<Vec<Array>>,
    visit: VisitSample,
) -> Result<()> {
    let classes = match source.labels {
        Some(_) => Some(FolderClasses::new(source)?),
        None => None,
    };
    for file in &source.files {
        let mut visit_file = || {
            let labels = classes
                .as_ref()
                .map(|classes| classes.labels_of(&file.name));
            visit(Sample {
                labels: labels.transpose()?,
                inputs: feed(file)?,
                batch_share: 1.0,
                origin: file.shown.clone(),
            })
        };
        visit_file().with_context(|| format!("with the sample {}", file.shown))?;
    }
    Ok(())
}
