//! An outside program, as a `command` step states it, and running it in a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use anyhow::{Context as _, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::printed::{Secrets, ShowLines, Transcript};
use crate::cancel::CancelToken;
use crate::children;

/// What any program needs to start. All else must be declared.
const ALWAYS_PASSED: [&str; 7] = [
    "PATH",
    "HOME",
    "TMPDIR",
    "SYSTEMROOT",
    "USERPROFILE",
    "TEMP",
    "PATHEXT",
];

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Command {
    /// The program and its arguments. No shell reads them.
    pub run: Vec<String>,
    /// The files that it writes, as names or globs. Without any, it runs for each model, and turns `input.onnx`
    /// into `output.onnx`.
    pub outputs: BTreeSet<String>,
    /// Variables to set. A change reruns the step.
    pub(super) env: BTreeMap<String, String>,
    /// Variables to pass on, such as tokens and proxies. Their values are no part of the cache key.
    pub(super) pass_env: BTreeSet<String>,
}

pub struct ProgramEnding {
    pub status: ExitStatus,
    /// The status, and the last lines that it printed.
    pub description: String,
    /// Its end, with secrets masked.
    pub stdout: String,
}

impl Command {
    /// Runs in `folder`, and fails only if the program cannot start or is cancelled. If it runs long, `show` gets
    /// its lines as it prints them.
    pub fn run_in(
        &self,
        folder: &Path,
        show: ShowLines,
        cancel: &CancelToken,
    ) -> Result<ProgramEnding> {
        let folder = std::path::absolute(folder)?;
        let name = &self.run[0];
        let mut program = std::process::Command::new(prepare_program(name, &folder)?);
        program
            .args(&self.run[1..])
            .current_dir(folder)
            .env_clear()
            // Or else Python holds back what it prints to a pipe, mostly until it ends.
            .env("PYTHONUNBUFFERED", "1")
            .envs(self.inherited_variables())
            .envs(&self.env);
        let secrets = Secrets::new(self.pass_env.iter().filter_map(std::env::var_os));
        let mut transcript = Transcript::new(&secrets, show);
        let status = children::run(&mut program, &mut transcript, cancel).with_context(|| {
            format!(
                "cannot run `{name}`, which must be on the PATH, an absolute path, or among the step's `inputs`"
            )
        })?;
        cancel.check()?;
        let stdout = secrets.hide(&transcript.take_stdout());
        let last_lines = transcript.finish();
        Ok(ProgramEnding {
            status,
            description: format!("`{name}` ended with {status}{last_lines}"),
            stdout: String::from_utf8_lossy(&stdout).into_owned(),
        })
    }

    pub fn sets_path(&self) -> bool {
        self.env.contains_key("PATH")
    }

    fn inherited_variables(&self) -> Vec<(&str, OsString)> {
        let declared = self.pass_env.iter().map(String::as_str);
        let mut variables = Vec::new();
        for name in ALWAYS_PASSED.into_iter().chain(declared) {
            if let Some(value) = std::env::var_os(name) {
                variables.push((name, value));
            }
        }
        variables
    }
}

/// The path by which to start a program. A bare name is left for the PATH to resolve.
fn prepare_program(name: &str, folder: &Path) -> Result<PathBuf> {
    if !name.contains('/') {
        return Ok(name.into());
    }
    let program = folder.join(name);
    // Neither the hub nor the cache keeps a file's mode, so one of the step's inputs needs it set.
    #[cfg(unix)]
    if let Ok(real_program) = program.canonicalize()
        && let Ok(real_folder) = folder.canonicalize()
        && real_program.starts_with(real_folder)
    {
        use std::os::unix::fs::PermissionsExt;
        fs_err::set_permissions(&program, PermissionsExt::from_mode(0o755))?;
    }
    Ok(program)
}
