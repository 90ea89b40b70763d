//! `qbuild check`: compares a folder with its manifest.

use anyhow::Result;
use serde_json::json;

use super::args::CheckArgs;
use super::terminal::{FAILED, SUCCESS, count, print_json, printable, to_stdout};
use crate::publish::{self, Fault};

pub fn run(args: &CheckArgs) -> Result<u8> {
    let (files, faults) = publish::check_folder(&args.folder)?;
    // Files that the manifest does not list are always shown, but fail the check only with `--strict`.
    let failures = faults
        .iter()
        .filter(|Fault { fault, .. }| args.strict || *fault != "unlisted")
        .count();
    let passed = failures == 0;
    if args.json {
        print_json(&json!({ "passed": passed, "files": files, "faults": faults }));
    } else {
        for Fault { file, fault } in &faults {
            to_stdout(&format!("{fault:>8} {}", printable(file)));
        }
        let verdict = if passed {
            "all as built".to_owned()
        } else {
            count(failures, "fault")
        };
        to_stdout(&format!(
            "{} in the manifest: {verdict}",
            count(files, "file")
        ));
    }
    Ok(if passed { SUCCESS } else { FAILED })
}
