//! Roles and hazards of small graphs, each a pattern that real exports have.

use std::collections::BTreeMap;

use super::hazards::Hazards;
use super::roles::{self, Roles};
use crate::kernels::Simd;
use crate::kernels::extremes::Extremes;
use crate::kernels::range::Magnitude;
use crate::onnx::builder::GraphBuilder;
use crate::onnx::{DataType, Flow, Graph, Type};

/// A graph in which `h` is the result of a layer on the input `x`.
fn after_layer() -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    builder.input("x", DataType::Float, "2, 2");
    builder.weight("w", &[2, 2]);
    builder.node("MatMul", &["x", "w"], &["h"]);
    builder
}

fn cast(builder: &mut GraphBuilder, input: &str, to: DataType, output: &str) {
    builder
        .node("Cast", &[input], &[output])
        .int("to", to as i64);
}

struct Analysed {
    graph: Graph,
    flow: Flow,
    hazards: Hazards,
}

impl Analysed {
    /// Makes `y` the output.
    fn new(builder: GraphBuilder) -> Self {
        Self::with_measured(builder, &[])
    }

    fn with_measured(mut builder: GraphBuilder, measured: &[(&str, f32)]) -> Self {
        builder.output("y", DataType::Float, "*");
        let graph = builder.graph();
        let flow = Flow::of(&graph);
        let mut constants = BTreeMap::new();
        for value in graph.value_ids() {
            if graph[value].ty == Type::FLOAT
                && let Some(tensor) = graph.constant(value)
            {
                let entries = tensor.small_values().unwrap();
                constants.insert(value, Magnitude::of(Simd::best(), &entries));
            }
        }
        let mut seen = BTreeMap::new();
        for (name, reach) in measured {
            let mut extremes = Extremes::default();
            extremes.add(&[*reach]);
            seen.insert(graph.value_named(name), extremes);
        }
        let hazards = Hazards::find(&graph, &flow, &constants, &seen);
        Self {
            graph,
            flow,
            hazards,
        }
    }

    fn roles(&self) -> &Roles {
        &self.hazards.roles
    }

    /// The marked values' names, sorted.
    fn names(&self, marks: &[bool]) -> Vec<&str> {
        let marked = self.graph.value_ids().filter(|value| marks[value.0]);
        let mut names: Vec<&str> = marked
            .map(|value| self.graph[value].name.as_str())
            .collect();
        names.sort_unstable();
        names
    }

    /// The results of the units that must compute in float32.
    fn risky(&self) -> Vec<&str> {
        let is_risky = |value| {
            self.flow
                .writer(value)
                .is_some_and(|unit| self.hazards.risky[unit])
        };
        let marks: Vec<bool> = self.graph.value_ids().map(is_risky).collect();
        self.names(&marks)
    }
}

#[test]
fn values_are_learned_from_a_layer_up_to_a_shape() {
    let mut builder = after_layer();
    builder.floats("one", &[], &[1.0]);
    builder.node("Shape", &["h"], &["shape"]);
    builder.node("Expand", &["one", "shape"], &["ones"]);
    builder.node("Add", &["h", "ones"], &["y"]);
    let found = Analysed::new(builder);
    assert_eq!(found.names(&found.roles().learned), ["h", "y"]);
    assert_eq!(found.names(&found.roles().fixed), ["one", "ones", "w"]);
    assert!(found.risky().is_empty());
}

#[test]
fn what_decides_a_length_is_exact() {
    let mut builder = after_layer();
    builder.input("samples", DataType::Int64, "1");
    builder.floats("stride", &[], &[4.0]);
    cast(&mut builder, "samples", DataType::Float, "length");
    builder.node("Div", &["length", "stride"], &["frames"]);
    cast(&mut builder, "frames", DataType::Int64, "whole");
    builder.output("whole", DataType::Int64, "1");
    builder.node("Relu", &["h"], &["y"]);
    let found = Analysed::new(builder);
    assert_eq!(
        found.names(&found.roles().exact),
        ["frames", "length", "stride"]
    );
    assert_eq!(found.names(&found.hazards.counts), ["frames", "length"]);
    assert_eq!(found.risky(), ["frames", "length", "whole"]);
}

#[test]
fn scales_are_exact_but_a_rounded_activation_is_not() {
    let mut builder = after_layer();
    builder.floats("scales", &[2], &[1.0, 1.5]);
    builder.node("Floor", &["h"], &["rounded"]);
    builder.node("Resize", &["rounded", "", "scales"], &["y"]);
    let found = Analysed::new(builder);
    assert_eq!(found.names(&found.roles().exact), ["scales"]);
}

#[test]
fn a_logarithm_is_fed_through_shifts_but_not_through_layers() {
    let mut builder = after_layer();
    builder.floats("floor", &[], &[1e-10]);
    builder.node("Max", &["h", "floor"], &["positive"]);
    builder.node("Log", &["positive"], &["y"]);
    let found = Analysed::new(builder);
    let feeds_log = roles::feeds_log(&found.graph, &found.flow);
    assert_eq!(found.names(&feeds_log), ["floor", "h", "positive"]);
}

#[test]
fn a_mask_is_wide_up_to_its_softmax() {
    let mut builder = after_layer();
    builder.input("hidden", DataType::Bool, "2, 2");
    builder.floats("lowest", &[], &[f32::MIN]);
    cast(&mut builder, "hidden", DataType::Float, "flag");
    builder.node("Mul", &["flag", "lowest"], &["mask"]);
    builder.node("Add", &["h", "mask"], &["scores"]);
    builder.node("Softmax", &["scores"], &["odds"]);
    builder.node("Neg", &["odds"], &["y"]);
    let found = Analysed::new(builder);
    assert_eq!(found.names(&found.hazards.flags), ["flag", "mask"]);
    assert_eq!(
        found.names(&found.hazards.in_mask),
        ["flag", "lowest", "mask"]
    );
    assert_eq!(
        found.names(&found.hazards.wide),
        ["lowest", "mask", "scores"]
    );
    assert_eq!(found.risky(), ["flag", "mask", "odds", "scores"]);
}

#[test]
fn a_small_bias_before_a_softmax_hides_nothing() {
    let mut builder = after_layer();
    builder.floats("bias", &[2], &[0.5, -3.0]);
    builder.node("Add", &["h", "bias"], &["scores"]);
    builder.node("Softmax", &["scores"], &["y"]);
    let found = Analysed::new(builder);
    assert_eq!(found.roles().masks.len(), 1);
    assert!(found.hazards.masks.is_empty());
    assert!(found.risky().is_empty());
}

#[test]
fn a_spelled_out_norm_is_guarded_up_to_its_division() {
    let mut builder = after_layer();
    builder.floats("epsilon", &[], &[1e-6]);
    builder.node("Identity", &["h"], &["copy"]);
    builder.node("Mul", &["h", "copy"], &["square"]);
    builder.node("ReduceMean", &["square"], &["mean"]);
    builder.node("Add", &["mean", "epsilon"], &["sum"]);
    builder.node("Sqrt", &["sum"], &["root"]);
    builder.node("Div", &["h", "root"], &["normed"]);
    builder.node("Relu", &["normed"], &["y"]);
    let found = Analysed::new(builder);
    assert_eq!(
        found.names(&found.hazards.guarded),
        ["epsilon", "mean", "root", "square", "sum"]
    );
    assert_eq!(found.risky(), ["mean", "normed", "root", "square", "sum"]);
}

#[test]
fn the_cube_in_a_gelu_is_not_guarded() {
    let mut builder = after_layer();
    builder.floats("three", &[], &[3.0]);
    builder.node("Pow", &["h", "three"], &["cube"]);
    builder.node("Add", &["h", "cube"], &["sum"]);
    builder.node("Tanh", &["sum"], &["gate"]);
    builder.node("Mul", &["h", "gate"], &["y"]);
    assert!(Analysed::new(builder).risky().is_empty());
}

#[test]
fn a_huge_constant_spreads_only_where_it_can_be_picked() {
    for (op, limit, spreads) in [
        ("Min", 1e9, false),
        ("Min", -1e9, true),
        ("Max", -1e9, false),
        ("Max", 1e9, true),
    ] {
        let mut builder = after_layer();
        builder.floats("limit", &[], &[limit]);
        builder.node(op, &["h", "limit"], &["y"]);
        let found = Analysed::new(builder);
        let is_wide = found.hazards.wide[found.graph.value_named("y").0];
        assert_eq!(is_wide, spreads, "{op} with {limit}");
    }
}

#[test]
fn a_huge_value_is_followed_out_of_a_branch() {
    let mut then_branch = GraphBuilder::new();
    then_branch.node("Add", &["h", "large"], &["raised"]);
    then_branch.output("raised", DataType::Float, "*");
    let mut else_branch = GraphBuilder::new();
    else_branch.node("Neg", &["h"], &["negated"]);
    else_branch.output("negated", DataType::Float, "*");

    let mut builder = after_layer();
    builder.input("choice", DataType::Bool, "");
    builder.floats("large", &[], &[1e6]);
    builder
        .node("If", &["choice"], &["chosen"])
        .subgraph("then_branch", &then_branch)
        .subgraph("else_branch", &else_branch);
    builder.node("Tanh", &["chosen"], &["y"]);
    let found = Analysed::new(builder);
    assert_eq!(
        found.names(&found.hazards.wide),
        ["chosen", "large", "raised"]
    );
}

#[test]
fn an_activation_that_was_seen_to_be_large_is_wide() {
    let mut builder = after_layer();
    builder.node("Relu", &["h"], &["positive"]);
    builder.node("Neg", &["positive"], &["y"]);
    let found = Analysed::with_measured(builder, &[("h", -40_000.0), ("positive", 30_000.0)]);
    assert_eq!(found.names(&found.hazards.wide), ["h"]);
    assert_eq!(found.risky(), ["h", "positive"]);
}
