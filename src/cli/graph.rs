//! `qbuild graph`: a recipe's steps with what is cached, as a tree, in Mermaid or in DOT.

use std::collections::HashMap;

use anyhow::Result;
use console::style;

use super::args::{GraphArgs, GraphFormat};
use super::progress::Progress;
use super::requests as orders;
use super::terminal::{one_line, print_error, to_stdout};
use crate::engine::{self, BuildRequest, Options, Status};
use crate::recipe::NamedSource;

struct Node {
    title: String,
    detail: String,
    /// `None` for a source.
    status: Option<Status>,
    /// What it starts from, then any other inputs.
    parents: Vec<usize>,
}

pub fn run(args: &GraphArgs) -> Result<u8> {
    let (paths, targets) = orders::recipes_and_targets(&args.recipe, &args.targets);
    let remote = args.remote.options()?;
    let options = Options {
        targets,
        dry_run: true,
        keep_going: true,
        remote,
        ..Options::new(&args.cache.path)
    };
    let (loading, options) = args.load.apply(options, false);
    let orders = orders::load(&paths, None, &loading)?;
    let reports = engine::build(&orders, &options, &Progress::plain(true))?;
    let statuses = reports
        .iter()
        .flat_map(|report| &report.steps)
        .map(|step| (step.label.as_str(), step.status))
        .collect();
    let mut nodes = Vec::new();
    orders
        .iter()
        .for_each(|order| add_nodes(&mut nodes, order, &statuses));
    let lines = match args.format {
        GraphFormat::Tree => tree(&nodes),
        GraphFormat::Mermaid => mermaid(&nodes),
        GraphFormat::Dot => dot(&nodes),
    };
    lines.iter().for_each(|line| to_stdout(line));
    Ok(reports
        .iter()
        .flat_map(|report| &report.errors)
        .map(print_error)
        .max()
        .unwrap_or(0))
}

/// Adds the steps that have a status, each after its parents.
fn add_nodes(
    nodes: &mut Vec<Node>,
    BuildRequest { recipe, .. }: &BuildRequest,
    statuses: &HashMap<&str, Status>,
) {
    let mut add = |title: &str, detail: &str, status, parents| {
        let [title, detail] = [title, detail].map(one_line);
        nodes.push(Node {
            title,
            detail,
            status,
            parents,
        });
        nodes.len() - 1
    };
    let (mut exports, mut models, mut steps) = (HashMap::new(), HashMap::new(), HashMap::new());
    let makers = |inputs: &[NamedSource], exports: &HashMap<usize, usize>| -> Vec<usize> {
        let makers = inputs
            .iter()
            .filter_map(|input| exports.get(&recipe.export_of(&input.location)?).copied());
        Vec::from_iter(makers.collect::<indexmap::IndexSet<usize>>())
    };
    for index in recipe.exports_for([], &Vec::from_iter(0..recipe.exports.len())) {
        let (export, label) = (
            &recipe.exports[index],
            format!("{}{}", recipe.prefix, recipe.exports[index].name),
        );
        if let Some(status) = statuses.get(&*label) {
            exports.insert(
                index,
                add(
                    &label,
                    export.op.kind.name,
                    Some(*status),
                    makers(&export.setup.inputs, &exports),
                ),
            );
        }
    }
    for (index, step) in recipe.steps.iter().enumerate() {
        let Some(status) = statuses.get(&*recipe.label(step)) else {
            continue;
        };
        let model = *models.entry(step.model).or_insert_with(|| {
            let model = &recipe.models[step.model];
            let parents = makers(std::slice::from_ref(model), &exports);
            add(
                &format!("{}{}", recipe.prefix, model.name),
                &model.location.to_string(),
                None,
                parents,
            )
        });
        let gate = if step.verify.is_some() { ", gated" } else { "" };
        let output = step
            .output
            .as_ref()
            .map(|output| format!(" → {}", output.name))
            .unwrap_or_default();
        let parents = [
            vec![step.from.map_or(model, |from| steps[&from])],
            makers(&step.setup.inputs, &exports),
        ]
        .concat();
        steps.insert(
            index,
            add(
                &step.name,
                &format!("{}{gate}{output}", step.op.kind.name),
                Some(*status),
                parents,
            ),
        );
    }
}

impl Node {
    fn state(&self) -> Option<&'static str> {
        self.status.map(|status| {
            if status == Status::Cached {
                "cached"
            } else {
                "to build"
            }
        })
    }

    fn lines(&self) -> impl Iterator<Item = &str> {
        [&*self.title, &*self.detail]
            .into_iter()
            .chain(self.state())
    }

    fn colour(&self) -> &'static str {
        match self.status {
            None => "#e8e8e8",
            Some(Status::Cached) => "#c8ecc8",
            Some(_) => "#ffe9a8",
        }
    }
}

fn tree(nodes: &[Node]) -> Vec<String> {
    let mut children: HashMap<Option<usize>, Vec<usize>> = HashMap::new();
    nodes.iter().enumerate().for_each(|(index, node)| {
        children
            .entry(node.parents.first().copied())
            .or_default()
            .push(index)
    });
    let below = |parent| {
        children
            .get(&parent)
            .into_iter()
            .flatten()
            .rev()
            .copied()
            .enumerate()
    };
    // Each with what its own line starts with, and what those of its children do.
    let mut stack: Vec<_> = below(None)
        .map(|(_, root)| (root, String::new(), String::new()))
        .collect();
    let mut lines = Vec::new();
    while let Some((index, start, indent)) = stack.pop() {
        let node = &nodes[index];
        let state = node.state().map(|state| {
            if node.status == Some(Status::Cached) {
                style(state).green()
            } else {
                style(state).yellow()
            }
        });
        let state = state
            .map(|state| format!("  [{state}]"))
            .unwrap_or_default();
        lines.push(format!(
            "{start}{}  {}{state}",
            style(&node.title).bold(),
            node.detail
        ));
        for (from_last, child) in below(Some(index)) {
            let (branch, trunk) = if from_last == 0 {
                ("└── ", "    ")
            } else {
                ("├── ", "│   ")
            };
            stack.push((
                child,
                format!("{indent}{branch}"),
                format!("{indent}{trunk}"),
            ));
        }
    }
    lines
}

fn mermaid(nodes: &[Node]) -> Vec<String> {
    let escape = |c: char| {
        if c.is_ascii_punctuation() && !"-_./,".contains(c) {
            format!("#{};", c as u32)
        } else {
            c.to_string()
        }
    };
    let mut lines = vec!["flowchart LR".to_owned()];
    for (index, node) in nodes.iter().enumerate() {
        let label: Vec<String> = node
            .lines()
            .map(|line| line.chars().map(escape).collect())
            .collect();
        lines.push(format!(
            "    n{index}[\"{}\"]\n    style n{index} fill:{},color:#000",
            label.join("<br>"),
            node.colour()
        ));
        lines.extend(
            node.parents
                .iter()
                .map(|parent| format!("    n{parent} --> n{index}")),
        );
    }
    lines
}

fn dot(nodes: &[Node]) -> Vec<String> {
    let mut lines =
        vec!["digraph {\n    rankdir=LR\n    node [shape=box, style=filled]".to_owned()];
    for (index, node) in nodes.iter().enumerate() {
        let label: Vec<String> = node
            .lines()
            .map(|line| {
                line.replace('\\', "\\\\")
                    .replace('"', "\\\"")
                    .replace('&', "&amp;")
            })
            .collect();
        lines.push(format!(
            "    n{index} [label=\"{}\", fillcolor=\"{}\"]",
            label.join("\\n"),
            node.colour()
        ));
        lines.extend(
            node.parents
                .iter()
                .map(|parent| format!("    n{parent} -> n{index}")),
        );
    }
    lines.push("}".to_owned());
    lines
}
