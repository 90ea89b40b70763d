//! `qbuild inspect`: what one model holds, or how two differ.

use std::path::Path;

use anyhow::{Result, anyhow};
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;

use super::args::InspectArgs;
use super::progress::Progress;
use super::table::Align::{Left, Right};
use super::{count, one_line, printable, size, table, to_stdout, usage};
use crate::engine::{Facts, Inspected, Tally};
use crate::onnx::Port;
use crate::source::Location;

#[derive(Serialize)]
struct Difference {
    kind: &'static str,
    name: String,
    /// `None` where a model has no such thing.
    first: Option<String>,
    second: Option<String>,
}

pub fn run(args: &InspectArgs) -> Result<u8> {
    let progress = Progress::plain(false);
    let read = |text: &String| {
        let location = Location::parse(text, Path::new(""))
            .map_err(|expected| usage(anyhow!("`{text}` is not a model: {expected}")))?;
        Inspected::read(&location, &progress.hub())
    };
    let (first, second) = (
        read(&args.model)?,
        args.other.as_ref().map(read).transpose()?,
    );
    match (second, args.json) {
        (None, true) => to_stdout(&format!("{:#}", json!(first.facts))),
        (None, false) => describe(&first.facts, args.top),
        (Some(second), true) => to_stdout(&format!(
            "{:#}",
            json!({ "models": [&first.facts, &second.facts], "differences": differences(&first, &second)? })
        )),
        (Some(second), false) => compare(&first, &second, args.top)?,
    }
    Ok(0)
}

fn describe(facts: &Facts, top: usize) {
    let share = |bytes: u64| format!("{:.1}%", 100.0 * bytes as f64 / facts.bytes as f64);
    let data = if facts.data_files > 0 {
        format!(" with {}", count(facts.data_files, "data file"))
    } else {
        String::new()
    };
    let opsets: Vec<String> = facts
        .opsets
        .iter()
        .map(|(domain, version)| format!("{domain} {version}"))
        .collect();
    let producer = if facts.producer.is_empty() {
        String::new()
    } else {
        format!(", made by {}", facts.producer)
    };
    to_stdout(&one_line(&format!(
        "{}: {}{data}",
        facts.path,
        size(facts.bytes)
    )));
    to_stdout(&one_line(&format!(
        "IR {}, {}{producer}",
        facts.ir_version,
        opsets.join(", ")
    )));
    for (title, ports) in [
        ("input", &facts.interface.inputs),
        ("output", &facts.interface.outputs),
    ] {
        section(
            &[(title, Left), ("type", Left)],
            ports
                .iter()
                .map(|port| vec![port.name.clone(), port.ty.clone()]),
            top,
        );
    }
    section(
        &[("metadata", Left), ("value", Left)],
        facts
            .metadata
            .iter()
            .map(|(key, value)| vec![key.clone(), value.clone()]),
        usize::MAX,
    );
    for (title, counted, tallies) in [
        ("type", "tensors", &facts.types),
        ("operator", "nodes", &facts.ops),
    ] {
        let rows = tallies.iter().map(|(name, tally)| {
            vec![
                name.clone(),
                tally.count.to_string(),
                size(tally.bytes),
                share(tally.bytes),
            ]
        });
        section(
            &[
                (title, Left),
                (counted, Right),
                ("size", Right),
                ("share", Right),
            ],
            rows,
            top,
        );
    }
    let rows = facts.tensors.iter().map(|tensor| {
        vec![
            tensor.name.clone(),
            tensor.ty.clone(),
            size(tensor.bytes),
            share(tensor.bytes),
        ]
    });
    section(
        &[
            ("tensor", Left),
            ("type", Left),
            ("size", Right),
            ("share", Right),
        ],
        rows,
        top,
    );
    let rows = facts
        .variants
        .iter()
        .map(|(name, bytes)| vec![(*name).to_owned(), size(*bytes), share(*bytes)]);
    section(
        &[("variant", Left), ("about", Right), ("share", Right)],
        rows,
        usize::MAX,
    );
}

fn compare(first: &Inspected, second: &Inspected, top: usize) -> Result<()> {
    let differences = differences(first, second)?;
    to_stdout(&printable(&format!(
        "first:  {}\nsecond: {}",
        first.facts.path, second.facts.path
    )));
    for alike in differences.chunk_by(|one, other| one.kind == other.kind) {
        let shown = |value: &Option<String>| value.clone().unwrap_or_else(|| "-".to_owned());
        let rows = alike.iter().map(|difference| {
            vec![
                difference.name.clone(),
                shown(&difference.first),
                shown(&difference.second),
            ]
        });
        section(
            &[(alike[0].kind, Left), ("first", Left), ("second", Left)],
            rows,
            top,
        );
    }
    if differences.is_empty() {
        to_stdout(
            "They have the same size, inputs, outputs, opsets, metadata, operator counts and tensors.",
        );
    }
    Ok(())
}

fn differences(first: &Inspected, second: &Inspected) -> Result<Vec<Difference>> {
    let mut differences = Vec::new();
    for ((kind, ours), (_, theirs)) in entries(&first.facts)
        .into_iter()
        .zip(entries(&second.facts))
    {
        for name in ours
            .keys()
            .chain(theirs.keys().filter(|name| !ours.contains_key(*name)))
        {
            let (one, mut other) = (ours.get(name).cloned(), theirs.get(name).cloned());
            if kind == "tensor" && one == other && !first.has_same_values(second, name)? {
                other = Some("other values".to_owned());
            }
            differences.extend((one != other).then(|| Difference {
                kind,
                name: name.clone(),
                first: one,
                second: other,
            }));
        }
    }
    Ok(differences)
}

/// All facts as text, by kind and name.
fn entries(facts: &Facts) -> [(&'static str, IndexMap<String, String>); 8] {
    // Some runtimes bind inputs and outputs by position.
    let ports = |ports: &[Port]| {
        ports
            .iter()
            .zip(1..)
            .map(|(port, place)| (port.name.clone(), format!("{place}. {}", port.ty)))
            .collect()
    };
    let tallies = |tallies: &IndexMap<String, Tally>, noun| {
        tallies
            .iter()
            .map(|(name, tally)| {
                (
                    name.clone(),
                    format!("{}, {}", count(tally.count, noun), size(tally.bytes)),
                )
            })
            .collect()
    };
    let general = [
        ("bytes", facts.bytes.to_string()),
        ("data files", facts.data_files.to_string()),
        ("IR version", facts.ir_version.to_string()),
        ("producer", facts.producer.clone()),
    ];
    [
        (
            "model",
            general
                .into_iter()
                .map(|(name, value)| (name.to_owned(), value))
                .collect(),
        ),
        (
            "opset",
            facts
                .opsets
                .iter()
                .map(|(domain, version)| (domain.clone(), version.to_string()))
                .collect(),
        ),
        ("input", ports(&facts.interface.inputs)),
        ("output", ports(&facts.interface.outputs)),
        ("metadata", facts.metadata.clone()),
        ("type", tallies(&facts.types, "tensor")),
        ("operator", tallies(&facts.ops, "node")),
        (
            "tensor",
            facts
                .tensors
                .iter()
                .map(|tensor| (tensor.name.clone(), tensor.ty.clone()))
                .collect(),
        ),
    ]
}

/// A table of at most `top` rows, or nothing if there are none.
fn section(
    columns: &[(&str, table::Align)],
    rows: impl ExactSizeIterator<Item = Vec<String>>,
    top: usize,
) {
    const WIDEST: usize = 100;
    let total = rows.len();
    let cell = |text: String| console::truncate_str(&one_line(&text), WIDEST, "…").into_owned();
    if total > 0 {
        to_stdout("");
        table::print(
            columns,
            rows.take(top)
                .map(|row| row.into_iter().map(cell).collect())
                .collect(),
        );
    }
    if total > top {
        to_stdout(&format!("and {} more", total - top));
    }
}
