//! Unpacks an official wheel, with the user's own pip or uv, and so from their own index.

use std::path::Path;
use std::process::Command;

use indexmap::IndexMap;

use crate::children;

/// A Python for which the pinned versions have wheels on every platform. Only a wheel's library or program is
/// used, and that is the same for any Python, so the installer's own need not have one.
const WHEEL_PYTHON: &str = "3.12";

struct Installer {
    command: &'static [&'static str],
    options: &'static [&'static str],
}

impl Installer {
    const fn pip(command: &'static [&'static str]) -> Self {
        // Older pips hold a wheel to their own Python, whichever one they were asked for. `--user`,
        // which a configuration may set, cannot go with `--target`. A notice of a newer pip would
        // follow the error, and be shown in its place.
        let options = &[
            "--implementation=cp",
            "--ignore-requires-python",
            "--no-compile",
            "--no-user",
            "--disable-pip-version-check",
        ];
        Self { command, options }
    }
}

/// Tried in this order.
const INSTALLERS: [Installer; 4] = [
    Installer::pip(&["python3", "-m", "pip"]),
    Installer {
        command: &["uv", "pip"],
        options: &[],
    },
    Installer::pip(&["python", "-m", "pip"]),
    Installer::pip(&["pip"]),
];

/// The error is a reason, which can follow the word "and".
pub fn unpack_wheel(package: &str, version: &str, target: &Path) -> Result<(), String> {
    // The first may say only that this Python has no pip, so each new reason is kept.
    let mut failures = IndexMap::new();
    for installer in INSTALLERS {
        let mut command = Command::new(installer.command[0]);
        command
            .args(&installer.command[1..])
            .args(["install", "--quiet", "--no-deps", "--only-binary", ":all:"])
            .args(["--python-version", WHEEL_PYTHON])
            .args(installer.options)
            .arg("--target")
            .arg(target)
            .arg(format!("{package}=={version}"));
        let Ok(output) = children::output(&mut command) else {
            continue;
        };
        if output.status.success() {
            return Ok(());
        }
        let stderr = String::from_utf8_lossy(&output.stderr);
        let last_line = stderr.trim().lines().last().unwrap_or_default().trim();
        let installer = installer.command.join(" ");
        failures
            .entry(last_line.to_owned())
            .or_insert(format!("`{installer} install` failed ({last_line})"));
    }
    if failures.is_empty() {
        return Err("neither pip nor uv is there to install it".to_owned());
    }
    Err(Vec::from_iter(failures.into_values()).join(", and "))
}
