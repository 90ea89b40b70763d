//! `exclude` and `only`: which nodes a step may change.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use globset::{Glob, GlobBuilder, GlobSet, GlobSetBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ways::Ways;
use crate::onnx::{Graph, NodeId, ValueId};
use crate::suggest;

/// Further names by which a pattern can mean a node: those on the way of a weight that it reads.
pub struct Aliases {
    ways: Ways,
    /// Each value's own name and its producer's. They are copies, since folding removes those nodes.
    names: BTreeMap<ValueId, Vec<String>>,
    reads: Vec<(NodeId, ValueId)>,
}

impl Aliases {
    /// Each of `reads` is a node with a weight that it reads.
    pub fn new(graph: &Graph, ways: Ways, reads: Vec<(NodeId, ValueId)>) -> Self {
        let mut names = BTreeMap::new();
        for value in ways.leading_to(reads.iter().map(|(_, weight)| *weight)) {
            let mut own = vec![graph[value].name.clone()];
            if let Some(node) = graph[value].producer {
                own.push(graph.label(node).to_owned());
            }
            names.insert(value, own);
        }
        Self { ways, names, reads }
    }

    fn matching_readers(&self, matcher: &mut NameMatcher) -> Vec<NodeId> {
        let matched = self.ways.passing(|value| {
            let names = self.names.get(&value).into_iter().flatten();
            matcher.matches_any(names.map(String::as_str))
        });
        let reads = self
            .reads
            .iter()
            .filter(|(_, weight)| matched.contains(weight));
        reads.map(|(reader, _)| *reader).collect()
    }
}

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
    /// `key` is the option that holds the patterns, for the error if one of them matches nothing.
    pub fn matching_nodes(&self, graph: &Graph, aliases: &Aliases, key: &str) -> Result<Vec<bool>> {
        let (found, unmatched) = self.find(graph, aliases)?;
        if let Some(pattern) = unmatched.first()
            && !self.may_miss
        {
            bail!(
                "`{key}` pattern `{pattern}` matches no node or weight; {} (`for.MODEL.{key}` limits it to one model)",
                hint(pattern, graph, aliases)
            );
        }
        Ok(found)
    }

    /// For each of a model's input and output names, whether a pattern matches it.
    pub fn matching_names(&self, names: &[&str], key: &str) -> Result<Vec<bool>> {
        let mut matcher = NameMatcher::new(&self.patterns)?;
        let found = names
            .iter()
            .map(|name| matcher.matches_any([*name]))
            .collect();
        if let Some(pattern) = matcher.unmatched.first() {
            let hint = match suggest::nearest(pattern, names.iter().copied()) {
                Some(name) => format!("; did you mean `{name}`?"),
                None => String::new(),
            };
            bail!(
                "`{key}` pattern `{pattern}` matches no input or output{hint} (`for.MODEL.{key}` limits it to one model)"
            );
        }
        Ok(found)
    }

    /// Those of the patterns that match something in this graph.
    pub fn matching_in(&self, graph: &Graph, aliases: &Aliases) -> Result<Self> {
        let (_, unmatched) = self.find(graph, aliases)?;
        let mut matching = self.clone();
        matching
            .patterns
            .retain(|pattern| !unmatched.contains(pattern.as_str()));
        Ok(matching)
    }

    /// For each node whether it matches, and the patterns that match none.
    fn find(&self, graph: &Graph, aliases: &Aliases) -> Result<(Vec<bool>, BTreeSet<&str>)> {
        if self.patterns.is_empty() {
            return Ok((graph.node_ids().map(|_| false).collect(), BTreeSet::new()));
        }
        let mut matcher = NameMatcher::new(&self.patterns)?;
        let mut found = Vec::new();
        for node in graph.node_ids() {
            found.push(matcher.matches_any(names_of(graph, node)));
        }
        for reader in aliases.matching_readers(&mut matcher) {
            found[reader.0] = true;
        }
        Ok((found, matcher.unmatched))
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

/// A step's `exclude` and `only`.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub exclude: &'a Globs,
    pub only: &'a Globs,
}

impl<'a> Selection<'a> {
    pub fn new(exclude: &'a Globs, only: &'a Globs) -> Self {
        Self { exclude, only }
    }

    /// For each node, why it must stay as it is.
    pub fn vetoes(self, graph: &Graph, aliases: &Aliases) -> Result<Vec<Option<&'static str>>> {
        let is_excluded = self.exclude.matching_nodes(graph, aliases, "exclude")?;
        let is_listed = self.only.matching_nodes(graph, aliases, "only")?;
        let mut vetoes = Vec::with_capacity(is_excluded.len());
        for node in graph.node_ids() {
            let veto = if is_excluded[node.0] {
                Some("excluded")
            } else if self.only.is_empty() || is_listed[node.0] || passes_weight_on(graph, node) {
                None
            } else {
                Some("not in `only`")
            };
            vetoes.push(veto);
        }
        Ok(vetoes)
    }
}

/// An Identity, Transpose or Cast on a weight's way belongs to the node at its end.
fn passes_weight_on(graph: &Graph, node: NodeId) -> bool {
    let Some(output) = graph[node].output(0) else {
        return false;
    };
    !graph[node].inputs.is_empty() && graph.weight(output).is_some()
}

/// Matches names against patterns, and notes which patterns have not matched yet.
struct NameMatcher<'a> {
    patterns: &'a BTreeSet<String>,
    /// The patterns that are valid globs, in the order of `set`.
    globs: Vec<&'a str>,
    set: GlobSet,
    unmatched: BTreeSet<&'a str>,
}

impl<'a> NameMatcher<'a> {
    fn new(patterns: &'a BTreeSet<String>) -> Result<Self> {
        let mut globs = Vec::new();
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            if let Ok(glob) = compile(pattern) {
                globs.push(pattern.as_str());
                set.add(glob);
            }
        }
        Ok(Self {
            patterns,
            globs,
            set: set.build()?,
            unmatched: patterns.iter().map(String::as_str).collect(),
        })
    }

    /// Every name is tried, since each may be the only one that some pattern matches.
    fn matches_any<'n>(&mut self, names: impl IntoIterator<Item = &'n str>) -> bool {
        let mut is_match = false;
        for name in names {
            is_match |= self.matches(name);
        }
        is_match
    }

    fn matches(&mut self, name: &str) -> bool {
        // A pattern always matches its own text, so any name can be pasted as it is.
        let mut is_match = self.patterns.contains(name);
        self.unmatched.remove(name);
        for index in self.set.matches(name) {
            self.unmatched.remove(self.globs[index]);
            is_match = true;
        }
        is_match
    }
}

fn compile(pattern: &str) -> Result<Glob, globset::Error> {
    GlobBuilder::new(pattern).backslash_escape(true).build()
}

/// The names by which a pattern can mean a node, without its aliases.
fn names_of(graph: &Graph, node: NodeId) -> Vec<&str> {
    let mut names = Vec::new();
    for input in graph[node].inputs.iter().flatten() {
        if let Some(weight) = graph.weight(*input) {
            names.push(graph[*input].name.as_str());
            names.push(graph[weight.source].name.as_str());
        }
    }
    names.push(graph.label(node));
    names
}

/// What may be wrong with a pattern that matches nothing.
fn hint(pattern: &str, graph: &Graph, aliases: &Aliases) -> String {
    if let Err(error) = compile(pattern) {
        return format!("as a glob it is not valid: {}", error.kind());
    }
    let names = graph
        .node_ids()
        .flat_map(|node| names_of(graph, node))
        .chain(aliases.names.values().flatten().map(String::as_str));
    match suggest::nearest(pattern, names) {
        Some(name) => format!("did you mean `{name}`?"),
        None => "a pattern must cover the whole name, as `*head*` does".to_owned(),
    }
}

/// A glob that matches this name and no other.
pub fn pattern_for(name: &str) -> String {
    globset::escape(name).replace('\\', "\\\\")
}
