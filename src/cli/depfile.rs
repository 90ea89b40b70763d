//! `--depfile`: tells Make and Ninja which files a build read.

use std::collections::BTreeSet;
use std::path::{MAIN_SEPARATOR, Path};

use anyhow::{Context, Result, bail};

use crate::engine::Report;
use crate::recipe::RecipeError;
use crate::scratch;

/// Without a `target`, the rule is for all outputs.
pub fn write(path: &Path, target: Option<&Path>, reports: &[Report]) -> Result<()> {
    let targets: Vec<&Path> = match target {
        Some(target) => vec![target],
        None => reports
            .iter()
            .flat_map(|report| &report.outputs)
            .map(|output| output.path.as_path())
            .collect(),
    };
    if targets.is_empty() {
        let help = "name the rule's target with `--depfile-target`";
        bail!(RecipeError::plain("the build has no output").help(help));
    }
    let prerequisites: BTreeSet<&Path> = reports
        .iter()
        .flat_map(|report| &report.read)
        .map(|path| path.as_path())
        .filter(|path| path.exists())
        .collect();

    let failure = || format!("cannot write the depfile {}", path.display());
    let text = rules(&targets, &prerequisites).with_context(failure)?;
    scratch::write_whole(path, text.as_bytes()).with_context(failure)
}

fn rules(targets: &[&Path], prerequisites: &BTreeSet<&Path>) -> Result<String> {
    let targets: Vec<String> = targets
        .iter()
        .map(|path| escape(path))
        .collect::<Result<_>>()?;
    let mut main_rule = format!("{}:", targets.join(" "));
    let mut empty_rules = String::new();
    for path in prerequisites {
        let path = escape(path)?;
        main_rule += &format!(" \\\n  {path}");
        // With a rule of its own, a file that is deleted later makes the build run instead of making Make stop.
        empty_rules += &format!("\n{path}:\n");
    }
    Ok(format!("{main_rule}\n{empty_rules}"))
}

fn escape(path: &Path) -> Result<String> {
    let Some(text) = path.to_str() else {
        bail!("{} is not UTF-8", path.display());
    };
    let text = text.replace(MAIN_SEPARATOR, "/");
    if text.contains(char::is_control) || text.contains([';', '=', '|', '%', '\\']) {
        bail!("Make would misread a character of {text:?}; rename it");
    }
    let mut escaped = String::new();
    for character in text.chars() {
        match character {
            '$' => escaped.push('$'),
            ' ' | '#' | ':' | '[' | '*' | '?' => escaped.push('\\'),
            _ => {}
        }
        escaped.push(character);
    }
    Ok(escaped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_prerequisite_is_escaped_and_has_an_empty_rule() {
        let prerequisites = BTreeSet::from([Path::new("a b"), Path::new("c$#")]);
        let text = rules(&[Path::new("x"), Path::new("y")], &prerequisites).unwrap();
        assert_eq!(text, "x y: \\\n  a\\ b \\\n  c$$\\#\n\na\\ b:\n\nc$$\\#:\n");
    }

    #[test]
    fn a_name_that_make_cannot_read_is_refused() {
        let error = escape(Path::new("100%.onnx")).unwrap_err();
        assert!(
            error.to_string().starts_with("Make would misread"),
            "{error}"
        );
    }
}
