//! The operators' own type rules, from the table that `scripts/signatures.py` writes.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::{DataType, Graph, Node};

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
type Table = HashMap<&'static str, HashMap<&'static str, Vec<Signature>>>;

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let mut table = Table::new();
    for line in include_str!("signatures.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
    {
        let (head, outputs) = line.split_once("->").expect("each line has an arrow");
        let words: Vec<&str> = head.split_whitespace().collect();
        let since = words[2].parse().expect("the third word is a version");
        let outputs: Vec<&str> = outputs.split_whitespace().collect();
        let signature = Signature {
            since,
            inputs: Rules::parse(&words[3..]),
            outputs: Rules::parse(&outputs),
        };
        table
            .entry(words[0])
            .or_default()
            .entry(words[1])
            .or_default()
            .push(signature);
    }
    table
});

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

impl Rules {
    fn parse(words: &[&'static str]) -> Self {
        let rule = |word: &&'static str| match word.trim_end_matches("...") {
            "?" => Rule::Any,
            word => match word.strip_prefix('=') {
                Some(name) => DataType::from_str_name(name).map_or(Rule::Any, Rule::Fixed),
                None => Rule::Variable {
                    name: word.trim_end_matches('\''),
                    allows_half: word.ends_with('\''),
                },
            },
        };
        Self {
            rules: words.iter().map(rule).collect(),
            last_repeats: words.last().is_some_and(|word| word.ends_with("...")),
        }
    }

    fn get(&self, index: usize) -> Rule {
        self.rules
            .get(index)
            .or(self.rules.last().filter(|_| self.last_repeats))
            .copied()
            .unwrap_or(Rule::Any)
    }
}
