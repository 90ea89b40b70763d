//! The graph of `qbuild rank`.

use super::planner::RecipePlanner;
use super::targets::wanted_steps;
use crate::engine::graph::{ActionGraph, ActionKind, Input, Role};
use crate::recipe::{Recipe, SamplePurpose};

/// Ranking builds what each target starts from, and neither gates nor publishes anything.
pub fn plan_ranking(recipe: &Recipe, targets: &[String], samples: usize) -> ActionGraph {
    let mut graph = ActionGraph::default();
    let mut planner = RecipePlanner::new(&mut graph, 0, recipe);
    planner.runs_gates = false;
    let mut previous = None;
    for step in wanted_steps(recipe, targets) {
        let mut inputs = planner.conversion_inputs(step);
        inputs.extend(planner.samples(step, SamplePurpose::HeldOut));
        // Each holds two whole models in memory, so they take turns.
        if let Some(previous) = previous {
            inputs.push(Input::required(Role::Order, previous));
        }
        previous = Some(planner.add(ActionKind::Rank { step, samples }, inputs));
    }
    graph
}
