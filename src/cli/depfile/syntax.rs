//! Writes paths and rules so that Make and Ninja read them alike.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::paths::as_text;

pub fn rules(targets: &[String], prerequisites: &BTreeSet<String>) -> String {
    let mut main_rule = format!("{}:", targets.join(" "));
    let mut empty_rules = String::new();
    for path in prerequisites {
        main_rule += &format!(" \\\n  {path}");
        // With a rule of its own, a file that is deleted later makes the build run instead of making Make stop.
        empty_rules += &format!("\n{path}:\n");
    }
    format!("{main_rule}\n{empty_rules}")
}

/// Whether the text has the shape that `rules` gives it.
pub fn looks_like_rules(text: &str) -> bool {
    let first_line = text.lines().next().unwrap_or_default();
    first_line.ends_with(": \\") && text.ends_with(":\n")
}

/// `None` if no spelling means this path to both. Ninja keeps the backslash that Make needs before `[` or `%`, and
/// Make has no escape at all for `;` or `=`.
pub fn prerequisite(path: &Path) -> Option<String> {
    let is_plain = |character: char| {
        !character.is_ascii()
            || character.is_ascii_alphanumeric()
            || "/._-+,@{}!#$".contains(character)
    };
    let text = as_text(path).ok()?;
    // At an end of the name, these would mean a member of an archive, the home folder, or the end of a target.
    let is_plain_inside = |character: char| is_plain(character) || " :()~".contains(character);
    let is_readable =
        text.starts_with(is_plain) && text.ends_with(is_plain) && text.chars().all(is_plain_inside);
    is_readable.then(|| escape(&text, " #:"))
}

/// A target must be the name that the user's own rule has, so one that Make cannot read is refused.
pub fn target(path: &Path) -> Result<String> {
    let text = as_text(path)?;
    ensure!(
        !text.contains(char::is_control) && !text.contains([';', '=', '|', '%', '\\']),
        "Make would misread a character of {text:?}; name another target with `--depfile-target`"
    );
    // Make takes brackets as they are unless they match a file, and Ninja takes them in no other way.
    let has_match = glob::glob(&text).is_ok_and(|mut paths| paths.next().is_some());
    let special = if has_match { " #:*?[" } else { " #:*?" };
    Ok(escape(&text, special))
}

/// Doubles each `$`, and puts a backslash before the `special` characters.
fn escape(text: &str, special: &str) -> String {
    let mut escaped = text.replace('$', "$$");
    for character in special.chars() {
        escaped = escaped.replace(character, &format!("\\{character}"));
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_prerequisite_is_escaped_and_has_an_empty_rule() {
        let prerequisites = ["a b", "c$#"].map(|name| prerequisite(Path::new(name)).unwrap());
        let text = rules(&["x".into(), "y".into()], &prerequisites.into());
        assert_eq!(text, "x y: \\\n  a\\ b \\\n  c$$\\#\n\na\\ b:\n\nc$$\\#:\n");
        assert!(looks_like_rules(&text));
    }

    #[test]
    fn a_name_that_make_and_ninja_read_differently_is_not_spelled() {
        for name in [
            "a[1].onnx",
            "100%.onnx",
            "a=b",
            "lib(m)",
            "~a",
            "a:",
            "a\nb",
        ] {
            assert_eq!(prerequisite(Path::new(name)), None, "{name}");
        }
    }

    #[test]
    fn a_target_that_make_cannot_read_is_refused() {
        let error = target(Path::new("100%.onnx")).unwrap_err();
        assert!(
            error.to_string().starts_with("Make would misread"),
            "{error}"
        );
    }
}
