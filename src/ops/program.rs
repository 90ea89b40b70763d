//! An outside program, as a `command` step states it, and running it in a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context as _, Result, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
/// How much of a log's end an error shows.
const SHOWN_BYTES: u64 = 8 << 10;
/// Shorter values, such as 1, are no secrets, and hiding them would garble the text.
const MIN_SECRET_BYTES: usize = 8;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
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

impl Command {
    /// Runs in `folder`. What the program prints goes to files in `logs`, and is shown if it fails.
    pub fn run_in(&self, folder: &Path, logs: &Path) -> Result<()> {
        let folder = std::path::absolute(folder)?;
        let name = &self.run[0];
        let stdout = logs.join("stdout");
        let stderr = logs.join("stderr");
        let status = std::process::Command::new(prepare_program(name, &folder)?)
            .args(&self.run[1..])
            .current_dir(folder)
            .env_clear()
            .envs(self.inherited_variables())
            .envs(&self.env)
            .stdin(Stdio::null())
            .stdout(fs_err::File::create(&stdout)?.into_file())
            .stderr(fs_err::File::create(&stderr)?.into_file())
            .status()
            .with_context(|| {
                format!(
                    "cannot run `{name}`, which must be on the PATH, an absolute path, or among the step's `inputs`"
                )
            })?;
        if status.success() {
            return Ok(());
        }
        let mut last_lines = end_of_log(&stderr)?;
        if last_lines.is_empty() {
            last_lines = end_of_log(&stdout)?;
        }
        let last_lines = self.hide_secrets(last_lines);
        bail!("`{name}` ended with {status}{last_lines}")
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

    /// Masks the values of `pass_env`.
    fn hide_secrets(&self, mut text: String) -> String {
        let mut secrets = Vec::new();
        for name in &self.pass_env {
            let Ok(value) = std::env::var(name) else {
                continue;
            };
            // The log's lines have been indented and its tabs expanded, so only these parts still match.
            for part in value.split(['\n', '\r', '\t']).map(str::trim) {
                if part.len() >= MIN_SECRET_BYTES {
                    secrets.push(part.to_owned());
                }
            }
        }
        // One secret may hold another, and masking the shorter first would leave the rest to be seen.
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        for secret in secrets {
            text = text.replace(&secret, "***");
        }
        text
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

/// The last lines of a file, each on a new line and indented.
pub fn end_of_log(path: &Path) -> Result<String> {
    let mut file = fs_err::File::open(path)?;
    let start = file.metadata()?.len().saturating_sub(SHOWN_BYTES);
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let text = console::strip_ansi_codes(&String::from_utf8_lossy(&bytes)).replace('\t', "    ");

    let mut lines = text.split(['\n', '\r']);
    // The first line was cut somewhere, so it goes unless it is the only one.
    if start > 0 && text.trim_end().contains('\n') {
        lines.next();
    }
    Ok(lines
        .filter(|line| !line.trim().is_empty())
        .map(|line| format!("\n  {line}"))
        .collect())
}
