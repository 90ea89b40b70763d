//! The settings of a build, and running it.

use std::path::{Path, PathBuf};

use super::error::Error;
use super::progress::{Progress, ProgressObserver};
use super::results::Built;
use crate::cancel::{CancelToken, Cancelled};
use crate::engine::{self, BuildRequest, Observer, Options};
use crate::recipe::{Recipe, RecipeError};
use crate::reports::Report;
use crate::store::RemoteOptions;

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
    cancel: CancelToken,
}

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
            cancel: CancelToken::new(),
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

    /// Stops the build once `token` is cancelled: no further step starts, and commands and downloads from the hub are
    /// cut short. Steps that have ended stay cached.
    ///
    /// It still waits for a file that is being written, git, an install, a transfer to or from a remote, and another
    /// build's lock. Without a `model_worker`, a model finishes its run in the background.
    pub fn cancel_with(self, token: &CancelToken) -> Self {
        Self {
            cancel: token.clone(),
            ..self
        }
    }

    /// Builds, and returns when that is done. From async code, call it on a thread that may block.
    pub fn run(&self) -> Result<Built, Error> {
        self.run_with_progress(|_| {})
    }

    /// As [`run`](Self::run). `on_progress` is called from several threads, which wait for it.
    pub fn run_with_progress(&self, on_progress: impl Fn(Progress) + Sync) -> Result<Built, Error> {
        let observer = ProgressObserver::new(&on_progress);
        let mut report = self.run_engine(&observer).unwrap_or_else(Report::of_error);
        let mut errors = std::mem::take(&mut report.errors);
        let built = Built::of(&report, observer.finish());
        if errors.is_empty() {
            return Ok(built);
        }
        // Each action that was under way has failed in its own words.
        if self.cancel.is_cancelled() {
            errors = vec![Cancelled.into()];
        }
        Err(Error::new(errors, built.steps))
    }

    fn run_engine(&self, observer: &dyn Observer) -> anyhow::Result<Report> {
        let options = self.engine_options()?;
        let request = self.load_request(&options)?;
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
        options.cancel = self.cancel.clone();
        if let Some(address) = &self.remote {
            let remote = RemoteOptions::new(address)
                .map_err(|error| RecipeError::plain(error.to_string()))?;
            options.remote = Some(remote);
        }
        Ok(options)
    }

    fn load_request(&self, options: &Options) -> Result<BuildRequest, RecipeError> {
        let recipe = Recipe::load(&self.recipe, &options.load_options(&self.overrides))?;
        let out = match &self.out {
            Some(out) => out.clone(),
            None => Path::new("out").join(recipe.name()),
        };
        Ok(BuildRequest { recipe, out })
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;
    use tempfile::TempDir;

    use super::*;
    use crate::onnx::DataType;
    use crate::onnx::builder::GraphBuilder;

    fn two_steps() -> (TempDir, Build) {
        let folder = tempfile::tempdir().unwrap();
        let mut model = GraphBuilder::new();
        model
            .input("x", DataType::Float, "1,64")
            .output("y", DataType::Float, "1,64");
        model
            .weight("w", &[64, 64])
            .node("MatMul", &["x", "w"], &["y"]);
        model.write(&folder.path().join("model.onnx"));
        let recipe = "models.model = 'model.onnx'
            steps.q4 = { op = 'nbits', output = 'q4.onnx' }
            steps.q4f16 = { op = 'fp16', from = 'q4', output = 'q4f16.onnx' }";
        std::fs::write(folder.path().join("recipe.toml"), recipe).unwrap();
        let build = Build::new(folder.path().join("recipe.toml"))
            .cache(folder.path().join("cache"))
            .out(folder.path().join("out"));
        (folder, build)
    }

    #[test]
    fn each_task_that_starts_ends() {
        let (_folder, build) = two_steps();
        let started = Mutex::new(std::collections::BTreeSet::new());
        let ended = Mutex::new(std::collections::BTreeSet::new());
        let note = |progress: Progress| match progress {
            Progress::Working { task, .. } => drop(started.lock().insert(task.to_owned())),
            Progress::Ended { task } => drop(ended.lock().insert(task.to_owned())),
            _ => {}
        };
        build.run_with_progress(note).unwrap();
        assert!(started.lock().contains("model:q4f16"));
        assert_eq!(started.into_inner(), ended.into_inner());
    }

    #[test]
    fn a_cancelled_build_publishes_nothing_and_keeps_its_finished_steps() {
        let (folder, build) = two_steps();
        let token = CancelToken::new();
        let cancel_after_a_step = |progress: Progress| {
            if let Progress::Step(_) = progress {
                token.cancel();
            }
        };
        let cancellable = build.clone().cancel_with(&token);
        let error = cancellable
            .run_with_progress(cancel_after_a_step)
            .unwrap_err();
        assert!(error.is_cancelled() && !error.is_usage(), "{error}");
        assert!(!folder.path().join("out").exists());

        let steps = build.run().unwrap().steps;
        assert_eq!(
            Vec::from_iter(steps.iter().map(|step| step.is_cached)),
            [true, false]
        );
    }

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
