//! The graph of actions cut down to the parts that users know: sources, sample data and steps.

use std::collections::HashMap;

use indexmap::IndexSet;

use super::context::{ActionContext, Run};
use super::graph::{ActionId, ActionKind, Role};
use crate::reports::Status;

pub struct RunOutline {
    /// Each after its inputs.
    pub nodes: Vec<OutlineNode>,
    pub errors: Vec<anyhow::Error>,
}

pub struct OutlineNode {
    pub title: String,
    pub detail: String,
    /// `None` for what is only read.
    pub status: Option<Status>,
    /// Indices of other nodes: what it starts from, then any further inputs.
    pub inputs: Vec<usize>,
}

pub(super) fn outline_nodes(run: &Run) -> Vec<OutlineNode> {
    let mut nodes = Vec::new();
    // The nodes that stand for each action: its own or, for one that is not shown, those of its inputs.
    let mut shown_as: HashMap<ActionId, IndexSet<usize>> = HashMap::new();
    for id in run.graph.ids() {
        let mut inputs = IndexSet::new();
        for input in data_inputs(run.at(id)) {
            inputs.extend(&shown_as[&input]);
        }
        if let Some((title, detail)) = describe(run.at(id)) {
            nodes.push(OutlineNode {
                title,
                detail,
                status: run.at(id).report().map(|report| report.status),
                inputs: inputs.into_iter().collect(),
            });
            inputs = [nodes.len() - 1].into();
        }
        shown_as.insert(id, inputs);
    }
    nodes
}

/// What a user would say that the action reads. A gate's samples and files count as its step's.
fn data_inputs(action: ActionContext) -> Vec<ActionId> {
    let has_from = action.input(Role::From).is_some();
    let mut inputs = Vec::new();
    for input in action.run.graph.inputs(action.id) {
        if input.role != Role::Order && !(has_from && input.role == Role::Model) {
            inputs.push(input.action);
        }
    }
    if let (ActionKind::Convert(_), Some(gate)) = (action.kind, action.gate()) {
        for input in action.run.graph.inputs(gate.id) {
            if let Role::HeldOut | Role::CommandInput(_) = input.role {
                inputs.push(input.action);
            }
        }
    }
    inputs
}

/// The title and the detail of an action that is shown.
fn describe(action: ActionContext) -> Option<(String, String)> {
    let recipe = action.recipe;
    match action.kind {
        ActionKind::ReadModel(index) => {
            let model = &recipe.models[*index];
            Some((
                format!("{}{}", recipe.prefix, model.name),
                model.location.to_string(),
            ))
        }
        // Samples that a step made are shown as an edge from that step.
        ActionKind::ReadSamples(samples) => match &samples.location {
            Some(location) if location.step().is_some() => None,
            Some(location) => Some((location.to_string(), "samples".to_owned())),
            None => Some(("generated text".to_owned(), "samples".to_owned())),
        },
        ActionKind::Export(index) => {
            let export = &recipe.exports[*index];
            Some((
                format!("{}{}", recipe.prefix, export.name),
                export.op.kind.name.to_owned(),
            ))
        }
        ActionKind::Convert(index) => {
            let step = &recipe.steps[*index];
            let mut detail = step.op.kind.name.to_owned();
            if step.verify.is_some() {
                detail += ", gated";
            }
            if let Some(output) = &step.output {
                detail += &format!(" → {}", output.name);
            }
            Some((step.name.clone(), detail))
        }
        _ => None,
    }
}
