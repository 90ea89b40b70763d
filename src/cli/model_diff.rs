//! Lists how two inspected models differ.

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::terminal::count;
use crate::engine::{Facts, Inspected, Tally};
use crate::onnx::Port;
use crate::reports::size;

#[derive(Serialize)]
pub struct Difference {
    pub kind: &'static str,
    pub name: String,
    /// `None` where a model has no such thing.
    pub first: Option<String>,
    pub second: Option<String>,
}

/// A model's facts of one kind, as text by name.
type FactTexts = IndexMap<String, String>;
type DescribeFacts = fn(&Facts) -> FactTexts;

const FACT_KINDS: [(&str, DescribeFacts); 8] = [
    ("model", describe_model),
    ("opset", describe_opsets),
    ("input", |facts| describe_ports(&facts.interface.inputs)),
    ("output", |facts| describe_ports(&facts.interface.outputs)),
    ("metadata", |facts| facts.metadata.clone()),
    ("type", |facts| describe_tallies(&facts.types, "tensor")),
    ("operator", |facts| describe_tallies(&facts.ops, "node")),
    ("tensor", describe_tensors),
];

/// Differences of one kind come together.
pub fn differences(first: &Inspected, second: &Inspected) -> Result<Vec<Difference>> {
    let mut differences = Vec::new();
    for (kind, describe) in FACT_KINDS {
        let in_first = describe(&first.facts);
        let in_second = describe(&second.facts);
        let names: IndexSet<&String> = in_first.keys().chain(in_second.keys()).collect();
        for name in names {
            let mut difference = Difference {
                kind,
                name: name.clone(),
                first: in_first.get(name).cloned(),
                second: in_second.get(name).cloned(),
            };
            if difference.first != difference.second {
                differences.push(difference);
            } else if kind == "tensor" && !first.has_same_values(second, name)? {
                difference.second = Some("other values".to_owned());
                differences.push(difference);
            }
        }
    }
    Ok(differences)
}

fn describe_model(facts: &Facts) -> FactTexts {
    FactTexts::from([
        ("bytes".to_owned(), facts.bytes.to_string()),
        ("data files".to_owned(), facts.data_files.to_string()),
        ("IR version".to_owned(), facts.ir_version.to_string()),
        ("producer".to_owned(), facts.producer.clone()),
    ])
}

fn describe_opsets(facts: &Facts) -> FactTexts {
    facts
        .opsets
        .iter()
        .map(|(domain, version)| (domain.clone(), version.to_string()))
        .collect()
}

/// The position is part of the text, because some runtimes bind inputs and outputs by position.
fn describe_ports(ports: &[Port]) -> FactTexts {
    let mut texts = FactTexts::new();
    for (index, port) in ports.iter().enumerate() {
        texts.insert(port.name.clone(), format!("{}. {}", index + 1, port.ty));
    }
    texts
}

fn describe_tallies(tallies: &IndexMap<String, Tally>, noun: &str) -> FactTexts {
    let mut texts = FactTexts::new();
    for (name, tally) in tallies {
        let text = format!("{}, {}", count(tally.count, noun), size(tally.bytes));
        texts.insert(name.clone(), text);
    }
    texts
}

fn describe_tensors(facts: &Facts) -> FactTexts {
    facts
        .tensors
        .iter()
        .map(|tensor| (tensor.name.clone(), tensor.ty.clone()))
        .collect()
}
