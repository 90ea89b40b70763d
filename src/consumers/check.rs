//! A consumer's check of finished results, and what it looks at.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::onnx::{Interface, ModelProto, fixed_size};

pub trait Check {
    /// Tells its verdicts from those of other checks.
    fn identity(&self) -> String;

    /// Which of a recipe's models have their published results checked. Fails if one is missing.
    fn models(&self, names: &[&str]) -> Result<Vec<usize>> {
        Ok((0..names.len()).collect())
    }

    /// Whether it needs a published file.
    fn reads(&self, file: &str) -> bool;

    /// Fails if the program would not load the results, and then none of the recipe's files is
    /// published. Returns warnings.
    fn run(&self, files: &CheckedFiles) -> Result<Vec<String>>;
}

#[derive(Default)]
pub struct CheckedFiles {
    pub results: Vec<CheckedResult>,
    /// The models as they were exported.
    pub sources: BTreeMap<String, CheckedModel>,
    pub files: BTreeMap<String, Vec<u8>>,
}

pub struct CheckedResult {
    pub label: String,
    /// The name of the model that it was made from.
    pub source: String,
    /// Its name in the output folder.
    pub output: String,
    pub model: CheckedModel,
}

pub struct CheckedModel {
    /// It has the metadata, inputs and outputs, and no nodes.
    pub outline: ModelProto,
    pub interface: Interface,
}

/// By what a program finds a model's inputs and outputs.
#[derive(Clone, Copy, PartialEq)]
pub enum Binding {
    Position,
    Name,
    NameAndPosition,
}

impl CheckedFiles {
    /// The content of the file whose name ends so.
    pub fn file(&self, ending: &str) -> Result<&[u8]> {
        let found = self.files.iter().find(|(name, _)| name.ends_with(ending));
        let (_, content) = found
            .with_context(|| format!("there is no {ending} beside the model or in [files]"))?;
        Ok(content)
    }

    /// For a program that feeds each result as it would feed its source.
    pub fn require_same_ports(&self, program: &str, binding: Binding) -> Result<()> {
        for result in &self.results {
            same_ports(&result.model, &self.sources[&result.source], binding)
                .with_context(|| format!("{program} would not run {}", result.label))?;
        }
        Ok(())
    }
}

fn same_ports(result: &CheckedModel, source: &CheckedModel, binding: Binding) -> Result<()> {
    let (found, expected) = (&result.interface, &source.interface);
    let sides = [
        ("inputs", &found.inputs, &expected.inputs),
        ("outputs", &found.outputs, &expected.outputs),
    ];
    for (side, found, expected) in sides {
        ensure!(
            found.len() == expected.len(),
            "it has {} {side}, and its source has {}",
            found.len(),
            expected.len()
        );
        for (in_place, original) in found.iter().zip(expected) {
            let namesake = found.iter().find(|port| port.name == original.name);
            ensure!(
                binding == Binding::Position || namesake.is_some(),
                "it has no `{}` among its {side}",
                original.name
            );
            let has_moved = in_place.name != original.name
                && expected.iter().any(|other| other.name == in_place.name);
            ensure!(
                binding == Binding::Name || !has_moved,
                "its {side} are in another order: `{}` stands in the place of `{}`",
                in_place.name,
                original.name
            );
            let port = namesake.unwrap_or(in_place);
            ensure!(
                port.element_type() == original.element_type(),
                "`{}` is {}, and must stay {}; `fp16` needs `keep_io_types = true`",
                port.name,
                port.element_type(),
                original.element_type()
            );
        }
    }
    Ok(())
}

pub fn metadata<'a>(model: &'a ModelProto, key: &str) -> Option<&'a str> {
    let mut entries = model.metadata_props.iter();
    Some(entries.find(|entry| entry.key() == key)?.value())
}

/// The last dimension of its first output.
pub fn output_width(model: &ModelProto) -> Option<i64> {
    fixed_size(model.graph.as_ref()?.output.first()?, -1)
}
