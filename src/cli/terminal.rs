//! Writes lines, errors and numbers for the person at the terminal.

use std::io::{ErrorKind, Write};
use std::sync::OnceLock;

use anyhow::{Error, Result, bail};
use console::style;

use crate::recipe::RecipeError;

/// The exit statuses. Of several, the highest counts.
pub const SUCCESS: u8 = 0;
pub const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;

/// The first write that failed. It is reported at the end, so that the command still finishes its work.
static STDOUT_ERROR: OnceLock<std::io::Error> = OnceLock::new();

/// Unlike `println!`, this does not panic. A closed pipe is no error: its reader has all that it wanted.
pub fn to_stdout(line: &str) {
    if let Err(error) = writeln!(std::io::stdout().lock(), "{line}")
        && error.kind() != ErrorKind::BrokenPipe
    {
        STDOUT_ERROR.get_or_init(|| error);
    }
}

pub fn print_json(document: &serde_json::Value) {
    to_stdout(&format!("{document:#}"));
}

/// Fails if any output was lost.
pub fn check_stdout() -> Result<()> {
    if let Some(error) = STDOUT_ERROR.get() {
        bail!("cannot write to standard output: {error}");
    }
    Ok(())
}

pub fn to_stderr(line: &str) {
    // One write keeps the line whole beside those of other processes. If it fails, there is nowhere to say so.
    let line = format!("{line}\n");
    std::io::stderr().lock().write_all(line.as_bytes()).ok();
}

/// Returns the exit status that the error calls for.
pub fn print_error(error: &Error) -> u8 {
    if let Some(error) = error.downcast_ref::<RecipeError>() {
        to_stderr(&error.render(console::colors_enabled_stderr()));
        return BAD_USAGE;
    }
    let prefix = style("error:").for_stderr().red().bold();
    to_stderr(&format!("{prefix} {}", printable(&format!("{error:#}"))));
    FAILED
}

/// Marks an error as the caller's, and not the build's.
pub fn usage_error(error: Error) -> Error {
    if error.is::<RecipeError>() {
        return error;
    }
    RecipeError::plain(format!("{error:#}")).into()
}

/// Escapes control characters other than line ends. Names come from files, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_control() && character != '\n' {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Escapes line ends too.
pub fn one_line(text: &str) -> String {
    printable(text).replace('\n', "\\n")
}

/// Such as "1 step" or "2 steps".
pub fn count(number: usize, noun: &str) -> String {
    let plural = if number == 1 { "" } else { "s" };
    format!("{number} {noun}{plural}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(printable("é\u{1b}[2J\r\n"), "é\\u{1b}[2J\\r\n");
        assert_eq!(one_line("a\nb"), "a\\nb");
    }
}
