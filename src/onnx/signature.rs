//! The operators' own type rules, from the table that `scripts/signatures.py` writes.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::graph::Graph;
use super::node::Node;
use super::proto::DataType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// All slots of one variable have one type.
    Variable {
        name: &'static str,
        allows_half: bool,
    },
    Fixed(DataType),
    Any,
}

pub struct Signature {
    since: i64,
    inputs: Rules,
    outputs: Rules,
}

struct Rules {
    rules: Vec<Rule>,
    last_repeats: bool,
}

/// By domain, then operator; oldest first.
type SignatureTable = HashMap<&'static str, HashMap<&'static str, Vec<Signature>>>;

static TABLE: LazyLock<SignatureTable> = LazyLock::new(parse_table);

fn parse_table() -> SignatureTable {
    let mut table = SignatureTable::new();
    for line in include_str!("signatures.txt").lines() {
        if line.starts_with('#') {
            continue;
        }
        let (head, outputs) = line.split_once("->").expect("each line has an arrow");
        let head: Vec<&str> = head.split_whitespace().collect();
        let outputs: Vec<&str> = outputs.split_whitespace().collect();
        let [domain, operator, since, inputs @ ..] = &head[..] else {
            panic!("each line starts with a domain, an operator and a version");
        };
        let operators = table.entry(domain).or_default();
        operators.entry(operator).or_default().push(Signature {
            since: since.parse().expect("the third word is a version"),
            inputs: Rules::parse(inputs),
            outputs: Rules::parse(&outputs),
        });
    }
    table
}

impl Signature {
    /// `None` for an operator that neither ONNX nor ONNX Runtime defines at the model's opset.
    pub fn of(graph: &Graph, node: &Node) -> Option<&'static Self> {
        let opset = graph.opset(node.domain())?;
        TABLE
            .get(node.domain())?
            .get(node.op_type())?
            .iter()
            .rfind(|signature| signature.since <= opset)
    }

    /// The operators of all known domains.
    pub fn operators() -> impl Iterator<Item = &'static str> {
        TABLE
            .values()
            .flat_map(|operators| operators.keys().copied())
    }

    pub fn input(&self, index: usize) -> Rule {
        self.inputs.get(index)
    }

    pub fn output(&self, index: usize) -> Rule {
        self.outputs.get(index)
    }
}

impl Rule {
    fn parse(word: &'static str) -> Self {
        let word = word.trim_end_matches("...");
        if word == "?" {
            return Self::Any;
        }
        if let Some(name) = word.strip_prefix('=') {
            return DataType::from_str_name(name).map_or(Self::Any, Self::Fixed);
        }
        Self::Variable {
            name: word.trim_end_matches('\''),
            allows_half: word.ends_with('\''),
        }
    }
}

impl Rules {
    fn parse(words: &[&'static str]) -> Self {
        Self {
            rules: words.iter().copied().map(Rule::parse).collect(),
            last_repeats: words.last().is_some_and(|word| word.ends_with("...")),
        }
    }

    fn get(&self, index: usize) -> Rule {
        match (self.rules.get(index), self.rules.last()) {
            (Some(rule), _) => *rule,
            (None, Some(last)) if self.last_repeats => *last,
            _ => Rule::Any,
        }
    }
}
