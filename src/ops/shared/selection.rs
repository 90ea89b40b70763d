//! `exclude` and `only`: which nodes a step may change.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use globset::{Glob, GlobBuilder, GlobSetBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::onnx::{Graph, NodeId};
use crate::suggest;

/// Globs over node and weight names.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Globs {
    patterns: BTreeSet<String>,
    #[serde(skip)]
    may_miss: bool,
}

impl Globs {
    /// For each node, whether a pattern matches its name or that of a constant which it reads.
    /// A pattern always matches its own text, so any name can be pasted as it is.
    pub fn matching_nodes(&self, graph: &Graph, key: &str) -> Result<Vec<bool>> {
        if self.patterns.is_empty() {
            return Ok(graph.node_ids().map(|_| false).collect());
        }
        let globs: Vec<(&String, Glob)> = self
            .patterns
            .iter()
            .filter_map(|text| Some((text, compile(text).ok()?)))
            .collect();
        let set = globs
            .iter()
            .fold(&mut GlobSetBuilder::new(), |set, (_, glob)| {
                set.add(glob.clone())
            })
            .build()?;
        let mut unmatched: BTreeSet<&str> = self.patterns.iter().map(String::as_str).collect();
        let mut matches = |name: &str| {
            let patterns: Vec<&String> = set
                .matches(name)
                .into_iter()
                .map(|i| globs[i].0)
                .chain(self.patterns.get(name))
                .collect();
            patterns
                .iter()
                .for_each(|pattern| _ = unmatched.remove(pattern.as_str()));
            !patterns.is_empty()
        };
        let found = graph
            .node_ids()
            .map(|node| names_of(graph, node).filter(|name| matches(name)).count() > 0)
            .collect();
        let Some(pattern) = unmatched.first().filter(|_| !self.may_miss) else {
            return Ok(found);
        };
        let names = graph.node_ids().flat_map(|node| names_of(graph, node));
        let hint = match (compile(pattern), suggest::nearest(pattern, names)) {
            (Err(error), _) => format!("as a glob it is not valid: {}", error.kind()),
            (_, Some(name)) => format!("did you mean `{name}`?"),
            _ => "a pattern must cover the whole name, as `*head*` does".to_owned(),
        };
        bail!(
            "`{key}` pattern `{pattern}` matches no node or weight; {hint} (`for.MODEL.{key}` limits it to one model)"
        )
    }

    pub fn extend(&mut self, patterns: impl IntoIterator<Item = String>) {
        self.patterns.extend(patterns);
    }

    pub fn allow_unmatched(&mut self) {
        self.may_miss = true;
    }

    pub fn patterns(&self) -> impl Iterator<Item = &str> {
        self.patterns.iter().map(String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.patterns.is_empty()
    }
}

fn compile(pattern: &str) -> Result<Glob, globset::Error> {
    GlobBuilder::new(pattern).backslash_escape(true).build()
}

fn names_of(graph: &Graph, node: NodeId) -> impl Iterator<Item = &str> {
    let constants = graph[node]
        .inputs
        .iter()
        .flatten()
        .filter_map(|input| Some([*input, graph.weight(*input)?.source]));
    constants
        .flatten()
        .map(|value| graph[value].name.as_str())
        .chain([graph.label(node)])
}

/// A step's `exclude` and `only`.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub exclude: &'a Globs,
    pub only: &'a Globs,
}

/// A glob that matches this name and no other.
pub fn pattern_for(name: &str) -> String {
    globset::escape(name).replace('\\', "\\\\")
}
