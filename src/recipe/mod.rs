//! From TOML to a checked description of what to build.

mod commands;
mod error;
mod item;
mod load;
mod models;
mod output;
mod samples;
mod schema;
mod steps;
mod template;

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

pub use commands::{CommandSetup, Export, MODEL_IN, MODEL_OUT};
pub use error::{RecipeError, Span};
pub use output::StepOutput;
pub use samples::{Gate, Samples};
pub use schema::schema;

use crate::ops::ConfiguredOp;
use crate::source::{Location, LockFile, Network, Pin};
use item::Item;
use load::Loaded;
use template::Variables;

type Result<T, E = RecipeError> = std::result::Result<T, E>;

const KEYS: &[&str] = &[
    "version", "include", "vars", "models", "files", "steps", "publish",
];

/// What decides how a recipe is read.
#[derive(Clone, Default)]
pub struct LoadOptions {
    /// The `--set` options, as names and values.
    pub overrides: Vec<(String, String)>,
    /// Where recipe repositories are kept.
    pub checkouts: PathBuf,
    pub network: Network,
    /// Refuses what the lock file does not pin.
    pub is_locked: bool,
}

#[derive(Default)]
pub struct Recipe {
    /// What labels start with, when several recipes are built together.
    pub prefix: String,
    /// The recipe's own file, then those that it includes.
    pub paths: Vec<PathBuf>,
    pub models: Vec<NamedSource>,
    /// The folders in which globs looked for models.
    searched: Vec<PathBuf>,
    pub files: Vec<NamedSource>,
    /// One entry for each step and model. A step comes after the one that it starts from.
    pub steps: Vec<RecipeStep>,
    pub exports: Vec<Export>,
    pub publish: Publish,
    pub lock: LockFile,
    /// The git includes that were read.
    pub git: Vec<Pin>,
    /// Files whose content a command supplies, by name.
    pub generated: Vec<(String, Vec<u8>)>,
}

#[derive(Clone)]
pub struct NamedSource {
    pub name: String,
    pub location: Location,
    pub span: Span,
}

pub struct RecipeStep {
    /// An index into the models.
    pub model: usize,
    pub name: String,
    /// An index into the steps, or `None` for the model itself.
    pub from: Option<usize>,
    pub op: ConfiguredOp,
    pub calibration: Option<Samples>,
    pub verify: Option<Gate>,
    pub output: Option<StepOutput>,
    pub setup: CommandSetup,
}

impl RecipeStep {
    pub fn samples(&self) -> impl Iterator<Item = &Samples> {
        self.calibration
            .iter()
            .chain(self.verify.iter().flat_map(|gate| &gate.data))
    }
}

/// What goes with the models.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Publish {
    /// Files to publish if they lie beside the first model, or above its `onnx` folder.
    pub companions: Vec<String>,
    /// The name of a file of SHA-256 sums, as `sha256sum -c` reads it.
    pub checksums: Option<String>,
    /// Writes `qbuild-manifest.json`, which `qbuild check` reads.
    pub manifest: bool,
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
    pub fn load(path: &Path, loading: &LoadOptions) -> Result<Self> {
        Self::resolve(load::from_file(path, loading)?, &loading.overrides)
    }

    /// Several recipes, with each override applied to those that have its variable. Where a path is flagged as
    /// optional, a file without models is a part of other recipes, and is passed over.
    pub fn load_all(paths: &[(PathBuf, bool)], loading: &LoadOptions) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (path, is_optional) in paths {
            let loaded = load::from_file(path, loading)?;
            if !is_optional
                || loaded
                    .root
                    .get("models")
                    .or(loaded.root.get("files"))
                    .is_some()
            {
                all.push((loaded.root.table("vars")?, loaded));
            }
        }
        let is_known: Vec<bool> = loading
            .overrides
            .iter()
            .map(|(name, _)| all.iter().any(|(vars, _)| template::defines(vars, name)))
            .collect();
        let resolve = |(vars, loaded)| {
            let applies = |((name, _), is_known): &(&(String, String), &bool)| {
                !**is_known || template::defines(&vars, name)
            };
            let overrides = loading
                .overrides
                .iter()
                .zip(&is_known)
                .filter(applies)
                .map(|(pair, _)| pair.clone());
            Self::resolve(loaded, &Vec::from_iter(overrides))
        };
        all.into_iter().map(resolve).collect()
    }

    /// A recipe that no file holds. Its relative paths start at the working directory.
    pub fn from_text(name: &str, text: String, loading: &LoadOptions) -> Result<Self> {
        Self::resolve(load::from_text(name, text, loading)?, &loading.overrides)
    }

    fn resolve(
        Loaded {
            root,
            paths,
            lock,
            git,
        }: Loaded,
        overrides: &[(String, String)],
    ) -> Result<Self> {
        let variables = Variables::new(root.table("vars")?, overrides)?;
        let (models, searched) = models::resolve(&root.table("models")?, &variables)?;
        let file = |(key, value): &(Item, Item)| {
            let (name, value) = (
                output::relative_name(&variables.expand(key, &[])?)?,
                variables.expand(value, &[])?,
            );
            Ok(NamedSource {
                name,
                location: value.location()?,
                span: value.span,
            })
        };
        let files: Vec<NamedSource> = root
            .table("files")?
            .entries()
            .map(file)
            .collect::<Result<_>>()?;
        if models.is_empty() && files.is_empty() {
            let error = RecipeError::plain(format!(
                "{} has no models",
                paths
                    .first()
                    .map_or(Path::new("the recipe"), |p| p)
                    .display()
            ));
            return Err(
                error.help("add a [models] table with a line such as `model = \"model.onnx\"`")
            );
        }
        let (steps, exports) = steps::resolve(&root.table("steps")?, &models, &variables)?;
        let publish = root
            .get("publish")
            .map(|table| Publish::resolve(&variables.expand(table, &[])?))
            .transpose()?;
        let publish = publish.unwrap_or_default();
        let recipe = Self {
            paths,
            models,
            searched,
            files,
            steps,
            exports,
            publish,
            lock,
            git,
            ..Self::default()
        };
        recipe.check_exports().map(|()| recipe)
    }

    /// Every source that the recipe names, with its place there.
    pub fn locations(&self) -> Vec<(Location, Option<&Span>)> {
        let setups = self
            .exports
            .iter()
            .map(|export| &export.setup)
            .chain(self.steps.iter().map(|step| &step.setup));
        let inputs = self
            .models
            .iter()
            .chain(&self.files)
            .chain(setups.flat_map(|setup| &setup.inputs));
        let samples = self.steps.iter().flat_map(RecipeStep::samples);
        let samples = samples.flat_map(|data| {
            data.files()
                .into_iter()
                .map(|file| (file, data.span.as_ref()))
        });
        inputs
            .map(|input| (input.location.clone(), Some(&input.span)))
            .chain(samples)
            .collect()
    }

    /// The recipe's files, its lock file, the sources that it names on disk, and the folders that its globs search.
    pub fn local_paths(&self) -> Vec<PathBuf> {
        let sources = self
            .locations()
            .into_iter()
            .filter_map(|(location, _)| Some(location.local()?.to_owned()));
        self.paths
            .iter()
            .chain(&self.lock.path)
            .chain(&self.searched)
            .cloned()
            .chain(sources)
            .collect()
    }

    /// The stem of its file.
    pub fn name(&self) -> String {
        self.paths
            .first()
            .and_then(|path| path.file_stem())
            .unwrap_or_default()
            .display()
            .to_string()
    }

    /// A step, then the one that it starts from, and so on.
    pub fn chain(&self, step: usize) -> impl Iterator<Item = &RecipeStep> {
        std::iter::successors(Some(&self.steps[step]), |step| {
            step.from.map(|from| &self.steps[from])
        })
    }

    pub fn label(&self, step: &RecipeStep) -> String {
        format!("{}{}", self.prefix, self.target(step))
    }

    /// `MODEL:STEP`
    pub fn target(&self, step: &RecipeStep) -> String {
        format!("{}:{}", self.models[step.model].name, step.name)
    }
}

impl Publish {
    pub fn needs_sums(&self) -> bool {
        self.checksums.is_some() || self.manifest
    }

    fn resolve(item: &Item) -> Result<Self> {
        let table = item.table()?;
        table.reject_unknown(
            &["companions", "checksums", "manifest", "consumer"],
            "[publish]",
        )?;
        let mut publish: Self = item.deserialize()?;
        let companions = table
            .get("companions")
            .map(Item::array)
            .transpose()?
            .unwrap_or_default();
        publish.companions = companions
            .iter()
            .map(output::relative_name)
            .collect::<Result<_>>()?;
        publish.checksums = table
            .get("checksums")
            .map(output::relative_name)
            .transpose()?;
        publish.span = Some(item.span.clone());
        Ok(publish)
    }
}
