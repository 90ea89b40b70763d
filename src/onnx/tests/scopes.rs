//! Names in nested scopes, and the inlining of functions.

use crate::onnx::DataType::{Bool, Float};
use crate::onnx::builder::{GraphBuilder, LOCAL_DOMAIN, op_types};
use crate::onnx::{Graph, ScopeId};

fn error_of(builder: &GraphBuilder) -> String {
    format!("{:#}", Graph::decode(&builder.encode()).err().unwrap())
}

/// A graph or function body from `x` to `y`, with no nodes yet.
fn from_x_to_y() -> GraphBuilder {
    let mut builder = GraphBuilder::new();
    builder.input("x", Float, "2").output("y", Float, "2");
    builder
}

/// An If whose branches both call a value of their own `local`, and read `outer`, which the file defines after them.
fn branching() -> GraphBuilder {
    let mut branch = GraphBuilder::new();
    branch.node("Neg", &["outer"], &["local"]);
    branch.output("local", Float, "2");
    let mut builder = from_x_to_y();
    builder.input("flag", Bool, "");
    builder
        .node("If", &["flag"], &["y"])
        .subgraph("then_branch", &branch)
        .subgraph("else_branch", &branch);
    builder.node("Relu", &["x"], &["outer"]);
    builder
}

#[test]
fn branches_have_their_own_names_and_share_outer_ones() {
    let graph = branching().graph();
    let locals = graph
        .value_ids()
        .filter(|value| graph[*value].name == "local");
    assert_eq!(locals.count(), 2);
    assert_eq!(graph.uses().of(graph.value_named("outer")).len(), 2);
    assert_eq!(op_types(&graph.into_model().unwrap()), ["Relu", "If"]);
}

#[test]
fn a_new_name_avoids_those_of_subgraphs() {
    let mut graph = branching().graph();
    for expected in ["local_1", "local_2"] {
        let value = graph.add_value(ScopeId::MAIN, "local", Float);
        assert_eq!(graph[value].name, expected);
    }
}

#[test]
fn a_value_in_a_branch_can_be_exposed() {
    let mut graph = branching().graph();
    let local = graph.value_named("local");
    let exposed = graph.expose(graph[local].scope, local).unwrap().unwrap();
    assert_eq!(graph[exposed].scope, ScopeId::MAIN);
    let owner = graph.producer(exposed).unwrap();
    assert!(
        owner
            .bodies
            .iter()
            .all(|body| graph[*body].outputs.len() == 2)
    );
}

#[test]
fn bad_names_are_refused() {
    let mut builder = from_x_to_y();
    assert_eq!(error_of(&builder), "nothing produces the graph output `y`");
    builder.node("Relu", &["missing"], &["y"]).named("first");
    assert_eq!(
        error_of(&builder),
        "Relu node `first`: it reads `missing`, which nothing produces"
    );
    builder.node("Relu", &["x"], &["y"]);
    assert_eq!(error_of(&builder), "the value `y` is defined twice");

    let mut leaking = branching();
    leaking.node("Relu", &["local"], &["z"]);
    assert!(error_of(&leaking).contains("it reads `local`"));
}

#[test]
fn cycles_are_refused_even_where_no_output_needs_them() {
    let mut needed = from_x_to_y();
    needed.node("Add", &["x", "y"], &["y"]);
    assert_eq!(
        error_of(&needed),
        "the graph has a cycle through the Add node `y`"
    );

    let mut aside = from_x_to_y();
    aside.node("Relu", &["x"], &["y"]);
    aside.node("Neg", &["a"], &["a"]);
    assert_eq!(
        error_of(&aside),
        "the graph has a cycle at or after the Neg node `a`"
    );
}

#[test]
fn a_function_is_inlined_with_its_callers_attributes() {
    let mut body = from_x_to_y();
    body.node("Elu", &["x"], &["inner"])
        .named("elu")
        .reference("alpha", "slope");
    body.node("Neg", &["inner"], &["y"]);
    let mut builder = from_x_to_y();
    builder.function("Block", &body);
    builder
        .node("Block", &["x"], &["half"])
        .domain(LOCAL_DOMAIN)
        .float("slope", 0.5);
    builder
        .node("Block", &["half"], &["Block/inner"])
        .domain(LOCAL_DOMAIN)
        .named("second");
    builder.node("Relu", &["Block/inner"], &["y"]);

    let graph = builder.graph();
    let first = &graph[graph.node_producing("Block/inner_1")];
    assert_eq!(
        (first.name(), first.float("alpha")),
        ("Block/elu", Some(0.5))
    );
    let second = &graph[graph.node_producing("second/inner")];
    assert_eq!((second.name(), second.float("alpha")), ("second/elu", None));
    let model = graph.into_model().unwrap();
    assert_eq!(op_types(&model), ["Elu", "Neg", "Elu", "Neg", "Relu"]);
    assert!(model.functions.is_empty());
}

#[test]
fn a_function_may_return_its_input() {
    let mut body = GraphBuilder::new();
    body.input("x", Float, "").output("x", Float, "");
    let mut builder = from_x_to_y();
    builder.function("Same", &body);
    builder.node("Same", &["x"], &["y"]).domain(LOCAL_DOMAIN);
    assert_eq!(
        op_types(&builder.graph().into_model().unwrap()),
        ["Identity"]
    );
}

#[test]
fn bad_functions_are_refused() {
    let mut caller = from_x_to_y();
    caller.node("Block", &["x"], &["y"]).domain(LOCAL_DOMAIN);
    let endless = error_of(caller.clone().function("Block", &caller));
    assert!(endless.contains("call each other in a cycle"), "{endless}");
    let empty = error_of(caller.function("Block", &from_x_to_y()));
    assert_eq!(empty, "the function `Block` does not produce `y`");
}
