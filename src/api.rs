//! The library's public face: build a recipe, and learn what came of it.

use std::fmt;
use std::path::{Path, PathBuf};

use indexmap::IndexSet;
use parking_lot::Mutex;

use crate::engine::{
    self, BuildRequest, Event, Observer, Options, OutputReport, Report, Status, StepReport,
};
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
    allows_commands: bool,
    model_worker: Option<PathBuf>,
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
        Self {
            recipe: recipe.into(),
            out: None,
            cache: "cache".into(),
            overrides: Vec::new(),
            targets: Vec::new(),
            jobs: Options::all_cores(),
            remote: None,
            is_locked: false,
            allows_commands: false,
            model_worker: None,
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

    /// Lets git includes run commands and read files outside their repositories, as `--allow-commands`.
    pub fn allow_commands(self, allows_commands: bool) -> Self {
        Self {
            allows_commands,
            ..self
        }
    }

    /// Runs models in child processes of this `qbuild` program, which must be of the library's version. A model
    /// that crashes ONNX Runtime then fails its step. Without it, models run in this process, which such a crash ends.
    pub fn model_worker(self, program: impl Into<PathBuf>) -> Self {
        Self {
            model_worker: Some(program.into()),
            ..self
        }
    }

    /// Builds, and returns when that is done. From async code, call it on a thread that may block.
    pub fn run(&self) -> Result<Built, Error> {
        let warnings = WarningCollector::default();
        let report = self
            .run_engine(&warnings)
            .map_err(|error| Error(vec![error]))?;
        if !report.errors.is_empty() {
            return Err(Error(report.errors));
        }
        Ok(Built {
            steps: report.steps.into_iter().map(Step::from_report).collect(),
            outputs: report
                .outputs
                .into_iter()
                .map(Output::from_report)
                .collect(),
            warnings: warnings.0.into_inner().into_iter().collect(),
        })
    }

    fn run_engine(&self, observer: &dyn Observer) -> anyhow::Result<Report> {
        let options = self.engine_options()?;
        let request = self.load_request()?;
        let mut reports = engine::build(&[request], &options, observer)?;
        Ok(reports.remove(0))
    }

    fn engine_options(&self) -> Result<Options, RecipeError> {
        let mut options = Options::new(&self.cache);
        options.targets = self.targets.clone();
        options.jobs = self.jobs;
        options.is_locked = self.is_locked;
        options.allows_commands = self.allows_commands;
        options.workers.program = self.model_worker.clone();
        if let Some(address) = &self.remote {
            let remote = RemoteOptions::new(address)
                .map_err(|error| RecipeError::plain(error.to_string()))?;
            options.remote = Some(remote);
        }
        Ok(options)
    }

    fn load_request(&self) -> Result<BuildRequest, RecipeError> {
        let options = LoadOptions {
            overrides: self.overrides.clone(),
            checkouts: Store::checkouts(&self.cache),
            is_locked: self.is_locked,
            allows_commands: self.allows_commands,
            ..LoadOptions::default()
        };
        let recipe = Recipe::load(&self.recipe, &options)?;
        let out = match &self.out {
            Some(out) => out.clone(),
            None => Path::new("out").join(recipe.name()),
        };
        Ok(BuildRequest { recipe, out })
    }
}

impl Step {
    fn from_report(report: StepReport) -> Self {
        Self {
            model: report.model,
            name: report.step,
            is_cached: report.status == Status::Cached,
        }
    }
}

impl Output {
    fn from_report(report: OutputReport) -> Self {
        Self {
            path: report.path,
            bytes: report.bytes,
        }
    }
}

/// Keeps each of a build's warnings once, and ignores its other events.
#[derive(Default)]
struct WarningCollector(Mutex<IndexSet<String>>);

impl Observer for WarningCollector {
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
        let causes: Vec<String> = self.0.iter().map(|error| format!("{error:#}")).collect();
        f.write_str(&causes.join("\n"))
    }
}

/// This is what `main` prints when it returns the error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_git_include_reads_outside_its_repository_only_if_allowed() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            crate::scratch::write_whole(&folder.path().join(name), text.as_bytes()).unwrap();
        };
        // With the commit in the cache, git does not run.
        let commit = "1".repeat(40);
        write(
            &format!("cache/v1/git/{commit}-2/base.toml"),
            "files.a = '../../../../private.txt'",
        );
        write("private.txt", "dummy");
        write(
            "recipe.toml",
            &format!("include = [{{ git = 'shared', rev = '{commit}', path = 'base.toml' }}]"),
        );
        let build = Build::new(folder.path().join("recipe.toml"))
            .cache(folder.path().join("cache"))
            .out(folder.path().join("out"));

        let error = build.run().unwrap_err();
        assert!(error.is_usage(), "{error}");
        assert!(error.to_string().contains("outside its repository"));
        assert_eq!(
            build.allow_commands(true).run().unwrap().outputs[0].bytes,
            5
        );
    }
}
