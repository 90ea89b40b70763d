//! The library's public face: build a recipe, and learn what came of it.

use std::fmt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;

use crate::engine::{self, BuildRequest, Event, Observer, Options, Status};
use crate::recipe::{LoadOptions, Recipe, RecipeError};
use crate::store::{RemoteOptions, Store};

/// One build of one recipe. Its defaults are those of the `qbuild` command, but it reads no `QBUILD_` variable for
/// them, and it prints nothing.
#[derive(Clone, Debug)]
#[must_use]
pub struct Build {
    recipe: PathBuf,
    out: Option<PathBuf>,
    cache: PathBuf,
    overrides: Vec<(String, String)>,
    targets: Vec<String>,
    jobs: usize,
    remote: Option<String>,
    is_locked: bool,
}

/// What a build that succeeded did.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Built {
    /// Each step, after the one that it starts from.
    pub steps: Vec<Step>,
    /// Every published file, data files too.
    pub outputs: Vec<Output>,
    /// What the command would have printed as warnings.
    pub warnings: Vec<String>,
}

/// One step for one model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// Empty for a command with `outputs`.
    pub model: String,
    /// The step's name in the recipe.
    pub name: String,
    /// Whether its result came from a cache.
    pub is_cached: bool,
}

/// A file in the output folder.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// The output folder, then the file's name.
    pub path: PathBuf,
    /// The file's size.
    pub bytes: u64,
}

/// Why a build failed, with all causes in its text.
pub struct Error(Vec<anyhow::Error>);

impl Build {
    /// Starts from the path of a recipe.
    pub fn new(recipe: impl Into<PathBuf>) -> Self {
        let (cache, jobs) = ("cache".into(), Options::all_cores());
        Self {
            recipe: recipe.into(),
            out: None,
            cache,
            overrides: Vec::new(),
            targets: Vec::new(),
            jobs,
            remote: None,
            is_locked: false,
        }
    }

    /// The output folder, as `--out`.
    pub fn out(self, folder: impl Into<PathBuf>) -> Self {
        Self {
            out: Some(folder.into()),
            ..self
        }
    }

    /// The cache folder, as `--cache`.
    pub fn cache(self, folder: impl Into<PathBuf>) -> Self {
        Self {
            cache: folder.into(),
            ..self
        }
    }

    /// Overrides a variable, as `--set`.
    pub fn set(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.overrides.push((name.into(), value.into()));
        self
    }

    /// Adds `STEP` or `MODEL:STEP` to the targets.
    pub fn target(mut self, target: impl Into<String>) -> Self {
        self.targets.push(target.into());
        self
    }

    /// How many threads to use, as `-j`. Zero counts as one.
    pub fn jobs(self, jobs: usize) -> Self {
        Self {
            jobs: jobs.max(1),
            ..self
        }
    }

    /// A shared cache to read and write, as `--remote`.
    pub fn remote(self, address: impl Into<String>) -> Self {
        Self {
            remote: Some(address.into()),
            ..self
        }
    }

    /// Fails rather than change the lock file, as `--locked`.
    pub fn locked(self, is_locked: bool) -> Self {
        Self { is_locked, ..self }
    }

    /// Builds, and returns when that is done. From async code, call it on a thread that may block.
    pub fn run(&self) -> Result<Built, Error> {
        let warnings = Warnings::default();
        let report = self.report(&warnings).map_err(|error| Error(vec![error]))?;
        if !report.errors.is_empty() {
            return Err(Error(report.errors));
        }
        let steps = report.steps.into_iter().map(|step| Step {
            model: step.model,
            name: step.step,
            is_cached: step.status == Status::Cached,
        });
        Ok(Built {
            steps: steps.collect(),
            outputs: report
                .outputs
                .into_iter()
                .map(|output| Output {
                    path: output.path,
                    bytes: output.bytes,
                })
                .collect(),
            warnings: warnings.0.into_inner().into_iter().collect(),
        })
    }

    fn report(&self, warnings: &Warnings) -> anyhow::Result<engine::Report> {
        let Self {
            recipe,
            out,
            cache,
            overrides,
            targets,
            jobs,
            remote,
            is_locked,
        } = self.clone();
        let remote = remote
            .map(|address| RemoteOptions::new(&address))
            .transpose()
            .map_err(|error| RecipeError::plain(error.to_string()))?;
        let recipe = Recipe::load(
            &recipe,
            &LoadOptions {
                overrides,
                checkouts: Store::checkouts(&cache),
                is_locked,
                ..LoadOptions::default()
            },
        )?;
        let order = BuildRequest {
            out: out.unwrap_or_else(|| Path::new("out").join(recipe.name())),
            recipe,
        };
        Ok(engine::build(
            &[order],
            &Options {
                targets,
                jobs,
                remote,
                is_locked,
                ..Options::new(&cache)
            },
            warnings,
        )?
        .remove(0))
    }
}

#[derive(Default)]
struct Warnings(Mutex<indexmap::IndexSet<String>>);

impl Observer for Warnings {
    fn notify(&self, event: Event) {
        if let Event::Warning(text) = event {
            self.0.lock().insert(text.to_owned());
        }
    }
}

impl Error {
    /// Whether the recipe or the settings are at fault, for which the command exits with 2.
    pub fn is_usage(&self) -> bool {
        self.0.iter().any(|error| error.is::<RecipeError>())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(|error| format!("{error:#}"))).join("\n"))
    }
}

/// This is what `main` prints when it returns the error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
