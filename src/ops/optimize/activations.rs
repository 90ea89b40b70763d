//! Finds the activations that are spelled out as a value times a function of itself: Gelu and HardSwish.

use std::f64::consts::FRAC_1_SQRT_2;

use super::fusion::{FusedOperator, Fusion, Match};
use super::polynomial::{MAX_DEPTH, Polynomial};
use crate::onnx::{Graph, Node, NodeId, Type, Uses, ValueId};

const GELU: FusedOperator = FusedOperator {
    name: "Gelu",
    opset: 20,
};
const HARD_SWISH: FusedOperator = FusedOperator {
    name: "HardSwish",
    opset: 14,
};
const ROOT_OF_TWO_OVER_PI: f64 = 0.797_884_560_802_865_4;
const ZERO: Polynomial = Polynomial::line(0.0, 0.0);
const HALF: Polynomial = Polynomial::line(0.0, 0.5);

/// The activation of `x` is `offset(x) + factor(x) * gate(argument(x))`.
struct Spelling {
    operator: FusedOperator,
    argument: Polynomial,
    offset: Polynomial,
    factor: Polynomial,
}

pub fn find(graph: &Graph) -> Vec<Match> {
    let uses = graph.uses();
    graph
        .node_ids()
        .filter_map(|gate| match_at(graph, &uses, gate))
        .collect()
}

fn match_at(graph: &Graph, uses: &Uses, anchor: NodeId) -> Option<Match> {
    let gate = &graph[anchor];
    let spelling = Spelling::around(graph, gate)?;
    let argument = gate.input(0)?;
    let variable = sources(graph, argument).into_iter().find(|variable| {
        Polynomial::of(graph, argument, *variable)
            .is_some_and(|found| found.is_close_to(spelling.argument))
    });
    let output =
        variable.and_then(|variable| spelling.result(graph, uses, gate.output(0)?, variable));

    // The other gates are common by themselves.
    let is_telling =
        gate.standard_op() == "Erf" || (gate.standard_op() == "Tanh" && is_cubic(graph, argument));
    let fusion = match (variable, output) {
        (Some(variable), Some(_)) if graph[variable].ty != Type::FLOAT => {
            Err("it is not in float32")
        }
        (Some(variable), Some(output)) => {
            let mut node = Node::new(spelling.operator.name, [variable]);
            if gate.standard_op() == "Tanh" {
                node.set_text("approximate", "tanh");
            }
            Ok(Fusion {
                node,
                output,
                missing_gain: None,
            })
        }
        _ if !is_telling => return None,
        (Some(_), None) => {
            Err("what follows is not half its input times one plus this, or has other readers")
        }
        (None, _) => Err("its argument has other constants"),
    };
    Some(Match {
        operator: spelling.operator,
        anchor,
        fusion,
    })
}

impl Spelling {
    fn around(graph: &Graph, gate: &Node) -> Option<Self> {
        let gelu = |argument| Self {
            operator: GELU,
            argument,
            offset: HALF,
            factor: HALF,
        };
        let hard_swish = |argument, slope| Self {
            operator: HARD_SWISH,
            argument,
            offset: ZERO,
            factor: Polynomial::line(0.0, slope),
        };
        let ramp = Polynomial::line(0.5, 1.0 / 6.0);
        match gate.standard_op() {
            "Erf" => Some(gelu(Polynomial::line(0.0, FRAC_1_SQRT_2))),
            "Tanh" => Some(gelu(Polynomial([
                0.0,
                ROOT_OF_TWO_OVER_PI,
                0.0,
                0.044_715 * ROOT_OF_TWO_OVER_PI,
            ]))),
            "HardSigmoid" => {
                let own = Polynomial::line(
                    gate.float("beta").unwrap_or(0.5).into(),
                    gate.float("alpha")?.into(),
                );
                own.is_close_to(ramp)
                    .then(|| hard_swish(Polynomial::line(0.0, 1.0), 1.0))
            }
            "Clip" => match (bound(graph, gate, 1, "min")?, bound(graph, gate, 2, "max")?) {
                (0.0, 6.0) => Some(hard_swish(Polynomial::line(3.0, 1.0), 1.0 / 6.0)),
                (0.0, 1.0) => Some(hard_swish(ramp, 1.0)),
                _ => None,
            },
            _ => None,
        }
    }

    /// Follows the gate's result until it has become the activation of `variable`.
    fn result(
        &self,
        graph: &Graph,
        uses: &Uses,
        mut value: ValueId,
        variable: ValueId,
    ) -> Option<ValueId> {
        let mut offset = ZERO;
        let mut factor = Polynomial::line(1.0, 0.0);
        for _ in 0..MAX_DEPTH {
            let (reader, index) = uses.sole_reader(value)?;
            let node = &graph[reader];
            let other = node.input(1 - index.min(1))?;
            match (node.standard_op(), index) {
                ("Add", _) => offset = offset.plus(Polynomial::of(graph, other, variable)?),
                ("Mul", _) => {
                    let other = Polynomial::of(graph, other, variable)?;
                    (offset, factor) = (offset.times(other)?, factor.times(other)?);
                }
                ("Div", 0) => {
                    let divisor = graph.scalar(other)?;
                    (offset, factor) = (offset.divided_by(divisor)?, factor.divided_by(divisor)?);
                }
                _ => return None,
            }
            value = node.output(0)?;
            if offset.is_close_to(self.offset) && factor.is_close_to(self.factor) {
                return Some(value);
            }
        }
        None
    }
}

fn bound(graph: &Graph, clip: &Node, index: usize, attribute: &str) -> Option<f32> {
    clip.float(attribute)
        .or_else(|| graph.scalar(clip.input(index)?))
}

/// A value and those that it is computed from by plain arithmetic, the nearest first.
fn sources(graph: &Graph, value: ValueId) -> Vec<ValueId> {
    let mut found = vec![value];
    let mut level = 0..1;
    for _ in 0..MAX_DEPTH {
        for index in level.clone() {
            let node = graph.producer(found[index]);
            if let Some(node) =
                node.filter(|node| matches!(node.standard_op(), "Add" | "Mul" | "Div" | "Pow"))
            {
                found.extend(
                    node.inputs
                        .iter()
                        .flatten()
                        .filter(|input| !graph[**input].is_constant()),
                );
            }
        }
        level = level.end..found.len();
    }
    found
}

fn is_cubic(graph: &Graph, value: ValueId) -> bool {
    let mut variables = sources(graph, value).into_iter();
    variables.any(|variable| {
        Polynomial::of(graph, value, variable).is_some_and(|found| found.0[3] != 0.0)
    })
}
