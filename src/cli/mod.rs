//! The command line: arguments, progress, tables and JSON.
//!
//! Each command is the module of its name, and returns its exit status. `qbuild RECIPE` is `build`.

mod args;
mod build;
mod cache;
mod check;
mod depfile;
mod event_lines;
mod flags;
mod graph;
mod init;
mod inspect;
mod job;
mod lock;
mod model_diff;
mod progress;
mod quantize;
mod rank;
mod requests;
mod samples;
mod summary;
mod table;
mod terminal;
mod watch;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::{recipe, runtime};
use args::{Cli, CliCommand};
use terminal::{SUCCESS, print_error, print_json, to_stdout};

pub fn main() -> ExitCode {
    let mut status = match run_command(Cli::parse()) {
        Ok(status) => status,
        Err(error) => print_error(&error),
    };
    if let Err(error) = terminal::check_stdout() {
        status = status.max(print_error(&error));
    }
    ExitCode::from(status)
}

fn run_command(cli: Cli) -> Result<u8> {
    let Some(command) = cli.command else {
        if cli.build.watch {
            return watch::run(&cli.build);
        }
        return Ok(build::run(&cli.build, &Arc::default()));
    };
    match command {
        CliCommand::Init(args) => init::run(&args),
        CliCommand::Inspect(args) => inspect::run(&args),
        CliCommand::Graph(args) => graph::run(&args),
        CliCommand::Quantize(args) => Ok(quantize::run(&args)),
        CliCommand::Rank(args) => rank::run(args),
        CliCommand::Samples(args) => samples::run(args),
        CliCommand::Lock(args) => lock::run(&args),
        CliCommand::Check(args) => check::run(&args),
        CliCommand::Cache(args) => cache::run(&args),
        CliCommand::Job(args) => job::run(&args),
        CliCommand::ModelWorker => {
            runtime::serve_parent()?;
            Ok(SUCCESS)
        }
        CliCommand::Schema => {
            print_json(&recipe::schema());
            Ok(SUCCESS)
        }
        CliCommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "qbuild", &mut script);
            to_stdout(String::from_utf8_lossy(&script).trim_end());
            Ok(SUCCESS)
        }
    }
}
