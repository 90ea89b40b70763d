//! Follows a value back through the nodes that only pass it on.

use super::graph::Graph;
use super::ids::ValueId;
use super::origins::{Origin, Through};
use super::proto::DataType;
use super::types::Type;

/// A shorter walk is quicker to repeat than to remember, and ordinary models have no other.
const MIN_REMEMBERED_STEPS: usize = 8;

#[cfg(test)]
thread_local! {
    /// How many nodes this thread has walked over.
    pub static STEPS_WALKED: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

impl Graph {
    /// Asking this of every value of a chain takes linear time in all.
    pub fn origin(&self, mut value: ValueId, through: Through) -> Origin {
        let mut known = self.origins.lock();
        let mut steps = Vec::new();
        let mut origin = loop {
            if let Some(origin) = known.get(&(value, through)) {
                break *origin;
            }
            let Some(step) = self.step_back(value, through) else {
                break Origin {
                    value,
                    has_transpose: false,
                    transposed: false,
                };
            };
            steps.push((value, step));
            value = step.value;
        };
        #[cfg(test)]
        STEPS_WALKED.set(STEPS_WALKED.get() + steps.len());

        let is_remembered = steps.len() >= MIN_REMEMBERED_STEPS;
        if is_remembered {
            known.insert((value, through), origin);
        }
        for (result, step) in steps.into_iter().rev() {
            origin.has_transpose |= step.has_transpose;
            origin.transposed ^= step.transposed;
            if is_remembered {
                known.insert((result, through), origin);
            }
        }
        origin
    }

    /// The origin of a value if the chain were only its producer.
    fn step_back(&self, value: ValueId, through: Through) -> Option<Origin> {
        if self[value].is_constant() {
            return None;
        }
        let node = self.producer(value)?;
        let input = node.input(0)?;
        let passes_on = match (node.standard_op(), through) {
            ("Identity" | "Cast", Through::ExactCopies) => self[input].ty == self[value].ty,
            ("Identity" | "Cast", Through::Casts) => true,
            ("Identity" | "Transpose", Through::WeightForms) => true,
            ("Cast", Through::WeightForms) => self.is_widening(input, value),
            _ => false,
        };
        if !passes_on {
            return None;
        }
        let has_transpose = node.standard_op() == "Transpose";
        let order = node.attribute("perm");
        Some(Origin {
            value: input,
            has_transpose,
            transposed: has_transpose && order.is_none_or(|order| order.ints == [1, 0]),
        })
    }

    fn is_widening(&self, from: ValueId, to: ValueId) -> bool {
        let element = self[from].ty.element();
        self[to].ty == Type::FLOAT && element.is_some_and(DataType::widens_to_float)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::onnx::builder::GraphBuilder;
    use crate::onnx::node::Node;

    /// `w0` is a matrix, and each of `w1` to `w30` is the transpose of the one before.
    fn transposes() -> Graph {
        let mut builder = GraphBuilder::new();
        builder.weight("w0", &[2, 2]).weight("other", &[2, 2]);
        for index in 0..30 {
            let [from, to] = [index, index + 1].map(|index| format!("w{index}"));
            builder.node("Transpose", &[&from], &[&to]);
        }
        builder.output("w30", DataType::Float, "2, 2");
        Graph::decode(&builder.encode()).unwrap()
    }

    #[test]
    fn a_remembered_chain_gives_each_value_its_own_answer() {
        let graph = transposes();
        for index in (0..=30).rev() {
            let weight = graph.weight(graph.value_named(&format!("w{index}")));
            assert_eq!(weight.unwrap().transposed, index % 2 == 1);
        }
    }

    #[test]
    fn an_edit_anywhere_on_a_remembered_chain_shows() {
        let mut graph = transposes();
        let [start, other, end] = ["w0", "other", "w30"].map(|name| graph.value_named(name));
        let source = |graph: &Graph| graph.weight(end).map(|weight| weight.source);
        assert_eq!(source(&graph), Some(start));
        graph.add_node(Node::new("Relu", [other]), [start]);
        assert_eq!(source(&graph), None);
        graph.add_node(Node::new("Identity", [other]), [start]);
        assert_eq!(source(&graph), Some(other));
        let middle = graph.node_producing("w10");
        graph[middle].inputs.clear();
        assert_eq!(source(&graph), None);
    }
}
