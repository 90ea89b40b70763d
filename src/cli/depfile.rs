//! `--depfile`: tells Make and Ninja which files a build read.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::engine::Report;
use crate::recipe::RecipeError;
use crate::scratch;

/// Without a `target`, the rule is for all outputs.
pub fn write(path: &Path, target: Option<&Path>, reports: &[Report]) -> Result<()> {
    let outputs = reports
        .iter()
        .flat_map(|report| &report.outputs)
        .map(|output| output.path.as_path());
    let targets: Vec<&Path> = target.map_or_else(|| outputs.collect(), |target| vec![target]);
    ensure!(
        !targets.is_empty(),
        RecipeError::plain("the build has no output")
            .help("name the rule's target with `--depfile-target`")
    );
    let read: BTreeSet<&PathBuf> = reports
        .iter()
        .flat_map(|report| &report.read)
        .filter(|path| path.exists())
        .collect();
    let text = || {
        let targets: Vec<String> = targets
            .iter()
            .map(|path| spell(path))
            .collect::<Result<_>>()?;
        let read: Vec<String> = read.iter().map(|path| spell(path)).collect::<Result<_>>()?;
        let needs: String = read.iter().map(|path| format!(" \\\n  {path}")).collect();
        // With a rule of its own, a file that is deleted later makes the build run instead of making Make stop.
        let rules: String = read.iter().map(|path| format!("\n{path}:\n")).collect();
        anyhow::Ok(format!("{}:{needs}\n{rules}", targets.join(" ")))
    };
    let written = text().and_then(|text| Ok(scratch::write_whole(path, text.as_bytes())?));
    written.with_context(|| format!("cannot write the depfile {}", path.display()))
}

fn spell(path: &Path) -> Result<String> {
    let text = path
        .to_str()
        .with_context(|| format!("{} is not UTF-8", path.display()))?
        .replace(std::path::MAIN_SEPARATOR, "/");
    let has_meaning = |c: char| c.is_control() || ";=|%\\".contains(c);
    ensure!(
        !text.contains(has_meaning),
        "Make would misread a character of {text:?}; rename it"
    );
    Ok(" #:[*?"
        .chars()
        .fold(text.replace('$', "$$"), |text, special| {
            text.replace(special, &format!("\\{special}"))
        }))
}
