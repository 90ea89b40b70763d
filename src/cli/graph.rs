//! `qbuild graph`: a recipe's steps with what is cached, as a tree, in Mermaid or in DOT.

use anyhow::Result;
use console::style;

use super::args::{GraphArgs, GraphFormat};
use super::progress::ProgressDisplay;
use super::requests;
use super::terminal::{SUCCESS, one_line, print_error, to_stdout};
use crate::engine::{self, Options, OutlineNode};
use crate::reports::Status;

pub fn run(args: &GraphArgs) -> Result<u8> {
    let (paths, targets) = requests::recipes_and_targets(&args.recipe, &args.targets);
    let options = Options {
        targets,
        dry_run: true,
        keep_going: true,
        allows_commands: args.consent.allow_commands,
        remote: args.remote.options()?,
        ..Options::new(&args.cache.path)
    };
    let (load_options, options) = args.load.apply(options, false);
    let requests = requests::load(&paths, None, &load_options)?;
    let outline = engine::outline(&requests, &options, &ProgressDisplay::plain(true))?;
    let lines = match args.format {
        GraphFormat::Tree => tree(&outline.nodes),
        GraphFormat::Mermaid => mermaid(&outline.nodes),
        GraphFormat::Dot => dot(&outline.nodes),
    };
    for line in lines {
        to_stdout(&line);
    }
    Ok(outline
        .errors
        .iter()
        .map(print_error)
        .max()
        .unwrap_or(SUCCESS))
}

fn state(status: Status) -> &'static str {
    if status == Status::Cached {
        "cached"
    } else {
        "to build"
    }
}

fn label_lines(node: &OutlineNode) -> Vec<String> {
    let mut lines = vec![one_line(&node.title), one_line(&node.detail)];
    if let Some(status) = node.status {
        lines.push(state(status).to_owned());
    }
    lines
}

fn fill_colour(node: &OutlineNode) -> &'static str {
    match node.status {
        None => "#e8e8e8",
        Some(Status::Cached) => "#c8ecc8",
        Some(_) => "#ffe9a8",
    }
}

/// A node that is yet to be printed.
struct TreeEntry {
    node: usize,
    /// What its own line starts with.
    branch: String,
    /// What the lines of its children start with.
    indent: String,
}

/// Each node hangs from its first input, and names any others.
fn tree(nodes: &[OutlineNode]) -> Vec<String> {
    let mut children = vec![Vec::new(); nodes.len()];
    let mut stack = Vec::new();
    // Backwards, so that the stack gives them back in order.
    for (index, node) in nodes.iter().enumerate().rev() {
        match node.inputs.first() {
            Some(parent) => children[*parent].push(index),
            None => stack.push(TreeEntry {
                node: index,
                branch: String::new(),
                indent: String::new(),
            }),
        }
    }
    let mut lines = Vec::new();
    while let Some(entry) = stack.pop() {
        lines.push(format!(
            "{}{}",
            entry.branch,
            tree_line(&nodes[entry.node], nodes)
        ));
        for (from_last, child) in children[entry.node].iter().enumerate() {
            let (branch, trunk) = if from_last == 0 {
                ("└── ", "    ")
            } else {
                ("├── ", "│   ")
            };
            stack.push(TreeEntry {
                node: *child,
                branch: format!("{}{branch}", entry.indent),
                indent: format!("{}{trunk}", entry.indent),
            });
        }
    }
    lines
}

fn tree_line(node: &OutlineNode, nodes: &[OutlineNode]) -> String {
    let mut line = format!(
        "{}  {}",
        style(one_line(&node.title)).bold(),
        one_line(&node.detail)
    );
    if let [_, further @ ..] = &node.inputs[..]
        && !further.is_empty()
    {
        let titles: Vec<String> = further
            .iter()
            .map(|input| one_line(&nodes[*input].title))
            .collect();
        line += &format!("  (also reads {})", titles.join(", "));
    }
    match node.status {
        None => line,
        Some(status @ Status::Cached) => format!("{line}  [{}]", style(state(status)).green()),
        Some(status) => format!("{line}  [{}]", style(state(status)).yellow()),
    }
}

fn mermaid(nodes: &[OutlineNode]) -> Vec<String> {
    let mut lines = vec!["flowchart LR".to_owned()];
    for (index, node) in nodes.iter().enumerate() {
        let label: Vec<String> = label_lines(node)
            .iter()
            .map(|line| escape_for_mermaid(line))
            .collect();
        lines.push(format!("    n{index}[\"{}\"]", label.join("<br>")));
        lines.push(format!(
            "    style n{index} fill:{},color:#000",
            fill_colour(node)
        ));
        for input in &node.inputs {
            lines.push(format!("    n{input} --> n{index}"));
        }
    }
    lines
}

fn escape_for_mermaid(text: &str) -> String {
    let mut escaped = String::new();
    for character in text.chars() {
        if character.is_ascii_punctuation() && !"-_./,".contains(character) {
            escaped += &format!("#{};", character as u32);
        } else {
            escaped.push(character);
        }
    }
    escaped
}

fn dot(nodes: &[OutlineNode]) -> Vec<String> {
    let mut lines =
        vec!["digraph {\n    rankdir=LR\n    node [shape=box, style=filled]".to_owned()];
    for (index, node) in nodes.iter().enumerate() {
        let label: Vec<String> = label_lines(node)
            .iter()
            .map(|line| escape_for_dot(line))
            .collect();
        lines.push(format!(
            "    n{index} [label=\"{}\", fillcolor=\"{}\"]",
            label.join("\\n"),
            fill_colour(node)
        ));
        for input in &node.inputs {
            lines.push(format!("    n{input} -> n{index}"));
        }
    }
    lines.push("}".to_owned());
    lines
}

fn escape_for_dot(text: &str) -> String {
    text.replace('\\', "\\\\")
        .replace('"', "\\\"")
        .replace('&', "&amp;")
}
