//! `qbuild inspect`: what one model holds, or how two differ.

use std::path::Path;

use anyhow::{Result, anyhow};
use indexmap::IndexMap;
use serde_json::json;

use super::args::InspectArgs;
use super::model_diff::{self, Difference};
use super::progress::ProgressDisplay;
use super::table::Align::{Left, Right};
use super::table::print_section;
use super::terminal::{SUCCESS, count, one_line, print_json, printable, to_stdout, usage_error};
use crate::engine::{Facts, Inspected, Tally};
use crate::onnx::Port;
use crate::reports::{percent_of, size};
use crate::source::Location;

const ALL_ROWS: usize = usize::MAX;

pub fn run(args: &InspectArgs) -> Result<u8> {
    let progress = ProgressDisplay::plain(false);
    let first = read_model(&args.model, &progress)?;
    let Some(other) = &args.other else {
        if args.json {
            print_json(&json!(first.facts));
        } else {
            print_facts(&first.facts, args.top);
        }
        return Ok(SUCCESS);
    };
    let second = read_model(other, &progress)?;
    let differences = model_diff::differences(&first, &second)?;
    if args.json {
        let models = [&first.facts, &second.facts];
        print_json(&json!({ "models": models, "differences": differences }));
    } else {
        let paths = format!(
            "first:  {}\nsecond: {}",
            first.facts.path, second.facts.path
        );
        to_stdout(&printable(&paths));
        print_differences(&differences, args.top);
    }
    Ok(SUCCESS)
}

fn read_model(source: &str, progress: &ProgressDisplay) -> Result<Inspected> {
    let location = Location::parse(source, Path::new(""))
        .map_err(|expected| usage_error(anyhow!("`{source}` is not a model: {expected}")))?;
    Inspected::read(&location, &progress.hub())
}

fn print_facts(facts: &Facts, top: usize) {
    print_heading(facts);
    print_ports("input", &facts.interface.inputs, top);
    print_ports("output", &facts.interface.outputs, top);
    print_metadata(facts);
    print_tallies("type", "tensors", &facts.types, facts.bytes, top);
    print_tallies("operator", "nodes", &facts.ops, facts.bytes, top);
    print_tensors(facts, top);
    print_variant_sizes(facts);
}

fn print_heading(facts: &Facts) {
    let mut files = format!("{}: {}", facts.path, size(facts.bytes));
    if facts.data_files > 0 {
        files += &format!(" with {}", count(facts.data_files, "data file"));
    }
    to_stdout(&one_line(&files));

    let opsets: Vec<String> = facts
        .opsets
        .iter()
        .map(|(domain, version)| format!("{domain} {version}"))
        .collect();
    let mut versions = format!("IR {}, {}", facts.ir_version, opsets.join(", "));
    if !facts.producer.is_empty() {
        versions += &format!(", made by {}", facts.producer);
    }
    to_stdout(&one_line(&versions));
}

fn print_ports(title: &str, ports: &[Port], top: usize) {
    let mut rows = Vec::new();
    for port in ports {
        rows.push(vec![port.name.clone(), port.ty.clone()]);
    }
    print_section(&[(title, Left), ("type", Left)], &rows, top);
}

fn print_metadata(facts: &Facts) {
    let mut rows = Vec::new();
    for (key, value) in &facts.metadata {
        rows.push(vec![key.clone(), value.clone()]);
    }
    print_section(&[("metadata", Left), ("value", Left)], &rows, ALL_ROWS);
}

fn print_tallies(
    title: &str,
    count_title: &str,
    tallies: &IndexMap<String, Tally>,
    model_bytes: u64,
    top: usize,
) {
    let mut rows = Vec::new();
    for (name, tally) in tallies {
        rows.push(vec![
            name.clone(),
            tally.count.to_string(),
            size(tally.bytes),
            percent_of(tally.bytes, model_bytes),
        ]);
    }
    let columns = [
        (title, Left),
        (count_title, Right),
        ("size", Right),
        ("share", Right),
    ];
    print_section(&columns, &rows, top);
}

fn print_tensors(facts: &Facts, top: usize) {
    let mut rows = Vec::new();
    for tensor in &facts.tensors {
        rows.push(vec![
            tensor.name.clone(),
            tensor.ty.clone(),
            size(tensor.bytes),
            percent_of(tensor.bytes, facts.bytes),
        ]);
    }
    let columns = [
        ("tensor", Left),
        ("type", Left),
        ("size", Right),
        ("share", Right),
    ];
    print_section(&columns, &rows, top);
}

fn print_variant_sizes(facts: &Facts) {
    let mut rows = Vec::new();
    for (name, &bytes) in &facts.variants {
        rows.push(vec![
            name.to_string(),
            size(bytes),
            percent_of(bytes, facts.bytes),
        ]);
    }
    let columns = [("variant", Left), ("about", Right), ("share", Right)];
    print_section(&columns, &rows, ALL_ROWS);
}

fn print_differences(differences: &[Difference], top: usize) {
    if differences.is_empty() {
        to_stdout(
            "They have the same size, inputs, outputs, opsets, metadata, operator counts and tensors.",
        );
    }
    for of_one_kind in differences.chunk_by(|one, next| one.kind == next.kind) {
        let mut rows = Vec::new();
        for difference in of_one_kind {
            rows.push(vec![
                difference.name.clone(),
                difference.first.as_deref().unwrap_or("-").to_owned(),
                difference.second.as_deref().unwrap_or("-").to_owned(),
            ]);
        }
        let columns = [
            (of_one_kind[0].kind, Left),
            ("first", Left),
            ("second", Left),
        ];
        print_section(&columns, &rows, top);
    }
}
