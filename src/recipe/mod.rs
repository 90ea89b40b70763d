//! From TOML to a checked description of what to build.

mod error;
mod item;
mod load;
mod output;
mod samples;
mod steps;
mod template;

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

pub use error::{RecipeError, Span};
pub use output::Output;
pub use samples::{Gate, Samples};

use crate::ops::Configured;
use crate::source::Location;
use item::{Item, Table};
use template::Variables;

type Result<T, E = RecipeError> = std::result::Result<T, E>;

const KEYS: &[&str] = &["version", "include", "vars", "models", "files", "steps", "publish"];

pub struct Recipe {
    /// The recipe's own file, then those that it includes.
    pub paths: Vec<PathBuf>,
    pub models: Vec<Input>,
    pub files: Vec<Input>,
    /// One entry for each step and model. A step comes after the one that it starts from.
    pub steps: Vec<Step>,
    pub publish: Publish,
    /// Files whose content a command supplies, by name.
    pub generated: Vec<(String, Vec<u8>)>,
}

#[derive(Clone)]
pub struct Input {
    pub name: String,
    pub location: Location,
    pub span: Span,
}

pub struct Step {
    /// An index into the models.
    pub model: usize,
    pub name: String,
    /// An index into the steps, or `None` for the model itself.
    pub from: Option<usize>,
    pub op: Configured,
    pub calibration: Option<Samples>,
    pub verify: Option<Gate>,
    pub output: Option<Output>,
}

/// What goes with the models.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Publish {
    /// Files to publish if they lie beside the first model, or above its `onnx` folder.
    pub companions: Vec<String>,
    /// The name of a file of SHA-256 sums, as `sha256sum -c` reads it.
    pub checksums: Option<String>,
    /// The program that will load the files. qbuild checks or writes what that program needs.
    pub consumer: Option<Consumer>,
    #[serde(skip)]
    pub span: Option<Span>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
pub enum Consumer {
    #[serde(rename = "transformers.js")]
    TransformersJs,
    #[serde(rename = "sherpa-onnx")]
    SherpaOnnx,
}

impl Recipe {
    /// `overrides` are the `--set` options, as names and values.
    pub fn load(path: &Path, overrides: &[(String, String)]) -> Result<Self> {
        let (root, paths) = load::from_file(path)?;
        Self::resolve(root, paths, overrides)
    }

    /// A recipe that no file holds. Its relative paths start at the working directory.
    pub fn from_text(name: &str, text: String, overrides: &[(String, String)]) -> Result<Self> {
        let (root, paths) = load::from_text(name, text)?;
        Self::resolve(root, paths, overrides)
    }

    fn resolve(root: Table, paths: Vec<PathBuf>, overrides: &[(String, String)]) -> Result<Self> {
        let variables = Variables::new(root.table("vars")?, overrides)?;
        let inputs = |key, name: &dyn Fn(&Item) -> Result<String>| -> Result<Vec<Input>> {
            let input = |(key, value): &(Item, Item)| {
                let value = variables.expand(value, &[])?;
                Ok(Input { name: name(key)?, location: value.location()?, span: value.span })
            };
            root.table(key)?.entries().map(input).collect()
        };
        let models = inputs("models", &|key| Ok(key.text()?.to_owned()))?;
        let files = inputs("files", &|key| output::relative_name(&variables.expand(key, &[])?))?;
        if models.is_empty() && files.is_empty() {
            let error = RecipeError::plain(format!(
                "{} has no models",
                paths.first().map_or(Path::new("the recipe"), |p| p).display()
            ));
            return Err(error.help("add a [models] table with a line such as `model = \"model.onnx\"`"));
        }
        let steps = steps::resolve(&root.table("steps")?, &models, &variables)?;
        let publish = root.get("publish").map(|table| Publish::resolve(&variables.expand(table, &[])?)).transpose()?;
        Ok(Self { paths, models, files, steps, publish: publish.unwrap_or_default(), generated: Vec::new() })
    }

    /// A step, then the one that it starts from, and so on.
    pub fn chain(&self, step: usize) -> impl Iterator<Item = &Step> {
        std::iter::successors(Some(&self.steps[step]), |step| step.from.map(|from| &self.steps[from]))
    }

    /// `MODEL:STEP`
    pub fn label(&self, step: &Step) -> String {
        format!("{}:{}", self.models[step.model].name, step.name)
    }
}

impl Publish {
    fn resolve(item: &Item) -> Result<Self> {
        let table = item.table()?;
        table.reject_unknown(&["companions", "checksums", "consumer"], "[publish]")?;
        let mut publish: Self = item.deserialize()?;
        let companions = table.get("companions").map(Item::array).transpose()?.unwrap_or_default();
        publish.companions = companions.iter().map(output::relative_name).collect::<Result<_>>()?;
        publish.checksums = table.get("checksums").map(output::relative_name).transpose()?;
        publish.span = Some(item.span.clone());
        Ok(publish)
    }
}
