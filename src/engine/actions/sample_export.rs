//! Writes a step's feeds as `.npz` files, so that people can see what its model gets.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::engine::context::ActionContext;
use crate::engine::graph::Role;
use crate::engine::inputs::SampleSet;
use crate::engine::state::{Product, Progress};
use crate::engine::work::{Feeds, for_each_feed};
use crate::onnx::Port;
use crate::paths::{files_matching, has_extension};
use crate::recipe::{RecipeError, RecipeStep};
use crate::reports::{WrittenSample, WrittenSamples};
use crate::runtime::Tensor;
use crate::samples::{Array, InputSpec, fill_in_head_sizes, is_written_by_qbuild, write_npz};
use crate::scratch;

const LABELS: &str = "labels";

/// Replaces what an earlier run wrote, and only once all new files are whole.
pub fn write(
    action: ActionContext,
    step: &RecipeStep,
    folder: &Path,
    limit: usize,
) -> Result<Progress> {
    let session = action.session;
    let samples = action.calibration().or_else(|| action.held_out());
    let mut samples = samples.context("its input is missing")?;
    samples.share.limit = limit;
    let model = session
        .store
        .read(action.input_model(Role::Model)?.digest)?;
    let mut inputs = InputSpec::all_of(&model)?;
    fill_in_head_sizes(&mut inputs, || Ok(model))?;

    fs_err::create_dir_all(folder)?;
    let earlier = earlier_files(folder, &samples)?;
    scratch::sweep(folder);
    let staging = scratch::folder_in(folder)?;
    let mut written = WrittenSamples {
        model: action.recipe.models[step.model].name.clone(),
        step: step.name.clone(),
        folder: folder.to_owned(),
        inputs: Vec::new(),
        samples: Vec::new(),
    };
    let label = action.recipe.label(step);
    let _activity = session.activity(format!("writing the samples of {label}"));
    for_each_feed(session, &samples, &inputs, |feeds| {
        if written.samples.is_empty() {
            written.inputs = feeds.tensors.iter().map(port_of).collect();
        }
        let file = format!("{:06}.npz", written.samples.len());
        write_npz(&staging.path().join(&file), &arrays_of(&feeds))?;
        written.samples.push(WrittenSample {
            file,
            origin: feeds.origin,
        });
        Ok(())
    })
    .with_context(|| format!("cannot write the samples of {label}"))?;

    for path in earlier {
        fs_err::remove_file(path)?;
    }
    for sample in &written.samples {
        fs_err::rename(staging.path().join(&sample.file), folder.join(&sample.file))?;
    }
    Ok(Progress::done(Product::WrittenSamples(written), Vec::new()))
}

/// A folder of samples is read whole, so new ones must not mix with the user's own.
fn earlier_files(folder: &Path, samples: &SampleSet) -> Result<Vec<PathBuf>> {
    let refusal =
        |message: String| RecipeError::plain(message).help("name another folder with `-o`");
    let real_folder = fs_err::canonicalize(folder)?;
    for source in samples.all_files().flat_map(|file| file.paths()) {
        let is_array = has_extension(source, ".npz") || has_extension(source, ".npy");
        ensure!(
            !is_array || fs_err::canonicalize(source)?.parent() != Some(&real_folder),
            refusal(format!(
                "{} holds the step's own sample data",
                folder.display()
            ))
        );
    }
    let mut paths = Vec::new();
    for name in files_matching(folder, "*.npz")? {
        let path = folder.join(name);
        ensure!(
            is_written_by_qbuild(&path),
            refusal(format!(
                "{} was not written by `qbuild samples`",
                path.display()
            ))
        );
        paths.push(path);
    }
    Ok(paths)
}

fn arrays_of(feeds: &Feeds) -> Vec<(&str, Array)> {
    let mut arrays = Vec::from_iter(
        feeds
            .tensors
            .iter()
            .map(|tensor| (tensor.name.as_str(), tensor.to_array())),
    );
    if let Some(labels) = &feeds.labels
        && arrays.iter().all(|(name, _)| *name != LABELS)
    {
        arrays.push((
            LABELS,
            Array::from_doubles(vec![labels.values.len()], &labels.values),
        ));
    }
    arrays
}

fn port_of(tensor: &Tensor) -> Port {
    Port::with_shape(&tensor.name, tensor.element, &tensor.shape)
}
