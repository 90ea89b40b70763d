//! An outside program, as a `command` step states it, and running it in a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;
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
const SHOWN_BYTES: u64 = 8 << 10;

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
        let (folder, name) = (std::path::absolute(folder)?, &self.run[0]);
        let program = if name.contains('/') {
            folder.join(name)
        } else {
            name.into()
        };
        // Neither the hub nor the cache keeps a file's mode.
        #[cfg(unix)]
        if program.canonicalize().is_ok_and(|real| {
            folder
                .canonicalize()
                .is_ok_and(|folder| real.starts_with(folder))
        }) && name.contains('/')
        {
            fs_err::set_permissions(
                &program,
                std::os::unix::fs::PermissionsExt::from_mode(0o755),
            )?;
        }
        let names = ALWAYS_PASSED
            .into_iter()
            .chain(self.pass_env.iter().map(String::as_str));
        let [out, errors] = ["stdout", "stderr"].map(|name| logs.join(name));
        let status = std::process::Command::new(program)
            .args(&self.run[1..])
            .current_dir(folder)
            .env_clear()
            .envs(names.filter_map(|name| Some((name, std::env::var_os(name)?))))
            .envs(&self.env)
            .stdin(Stdio::null())
            .stdout(fs_err::File::create(&out)?.into_file())
            .stderr(fs_err::File::create(&errors)?.into_file())
            .status()
            .with_context(|| {
                format!(
                    "cannot run `{name}`, which must be on the PATH, an absolute path, or among the step's `inputs`"
                )
            })?;
        if status.success() {
            return Ok(());
        }
        let said = Some(end_of_log(&errors)?)
            .filter(|text| !text.is_empty())
            .map_or_else(|| end_of_log(&out), Ok)?;
        // Shorter values, such as 1, are no secrets, and hiding them would garble the text.
        let values: Vec<String> = self.pass_env.iter().flat_map(std::env::var).collect();
        let mut secrets: Vec<&str> = values
            .iter()
            .flat_map(|value| value.split(['\n', '\r', '\t']))
            .map(str::trim)
            .filter(|part| part.len() >= 8)
            .collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        bail!(
            "`{name}` ended with {status}{}",
            secrets
                .iter()
                .fold(said, |text, secret| text.replace(secret, "***"))
        )
    }
}

/// The last lines of a file, each on a new line and indented.
pub fn end_of_log(path: &Path) -> Result<String> {
    let (mut file, mut bytes) = (fs_err::File::open(path)?, Vec::new());
    let start = file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(SHOWN_BYTES),
    ))?;
    file.read_to_end(&mut bytes)?;
    let text = console::strip_ansi_codes(&String::from_utf8_lossy(&bytes)).replace('\t', "    ");
    let lines = text
        .split(['\n', '\r'])
        .skip(usize::from(start > 0 && text.trim_end().contains('\n')));
    Ok(lines
        .filter(|line| !line.trim().is_empty())
        .map(|line| format!("\n  {line}"))
        .collect())
}
