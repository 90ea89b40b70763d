//! The command line: arguments, progress, tables and JSON.

mod args;
mod build;
mod cache;
mod check;
mod depfile;
mod flags;
mod graph;
mod init;
mod inspect;
mod job;
mod lock;
mod orders;
mod progress;
mod quantize;
mod rank;
mod report;
mod summary;
mod table;
mod watch;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use std::sync::OnceLock;

use clap::{CommandFactory, Parser};
use console::style;

use crate::recipe::RecipeError;
use args::{Cli, Command};

const FAILED: u8 = 1;
const BAD_USAGE: u8 = 2;

static STDOUT_FAULT: OnceLock<std::io::Error> = OnceLock::new();

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let status = match cli.command {
        None if cli.build.watch => watch::run(&cli.build),
        None => Ok(build::from_recipes(&cli.build).0),
        Some(Command::Init(args)) => init::run(&args),
        Some(Command::Inspect(args)) => inspect::run(&args),
        Some(Command::Graph(args)) => graph::run(&args),
        Some(Command::Schema) => print(&format!("{:#}", crate::recipe::schema())),
        Some(Command::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "qbuild", &mut script);
            print(String::from_utf8_lossy(&script).trim_end())
        }
        Some(Command::Quantize(args)) => Ok(quantize::run(args)),
        Some(Command::Rank(args)) => rank::run(args),
        Some(Command::Lock(args)) => lock::run(&args),
        Some(Command::Check(args)) => check::run(&args),
        Some(Command::Cache(args)) => cache::run(&args),
        Some(Command::Job(args)) => job::run(&args),
    };
    let lost = STDOUT_FAULT
        .get()
        .map(|error| print_error(&anyhow::anyhow!("cannot write to standard output: {error}")));
    ExitCode::from(
        status
            .unwrap_or_else(|error| print_error(&error))
            .max(lost.unwrap_or(0)),
    )
}

fn print(document: &str) -> anyhow::Result<u8> {
    to_stdout(document);
    Ok(0)
}

/// Marks an error as the caller's, and not the build's.
fn usage(error: anyhow::Error) -> anyhow::Error {
    if error.is::<RecipeError>() {
        error
    } else {
        RecipeError::plain(format!("{error:#}")).into()
    }
}

/// Returns the exit status that the error calls for.
fn print_error(error: &anyhow::Error) -> u8 {
    let (text, status) = match error.downcast_ref::<RecipeError>() {
        Some(error) => (error.render(console::colors_enabled_stderr()), BAD_USAGE),
        None => (
            format!(
                "{} {}",
                style("error:").for_stderr().red().bold(),
                printable(&format!("{error:#}"))
            ),
            FAILED,
        ),
    };
    to_stderr(&text);
    status
}

/// Names come from files, and must not steer the terminal.
fn printable(text: &str) -> String {
    let escape = |c: char| {
        if c.is_control() && c != '\n' {
            c.escape_default().to_string()
        } else {
            c.to_string()
        }
    };
    text.chars().map(escape).collect()
}

fn one_line(text: &str) -> String {
    printable(text).replace('\n', "\\n")
}

/// Unlike `println!`, these do not panic on a closed pipe.
fn to_stdout(line: &str) {
    if let Some(error) = writeln!(std::io::stdout().lock(), "{line}")
        .err()
        .filter(|error| error.kind() != ErrorKind::BrokenPipe)
    {
        let _ = STDOUT_FAULT.set(error);
    }
}

fn to_stderr(line: &str) {
    let _ = std::io::stderr()
        .lock()
        .write_all(format!("{line}\n").as_bytes());
}

/// In decimal units, as the hub shows sizes.
fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().si().to_string()
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
