//! Which steps the targets need, and the graph of tasks that builds and publishes them.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use petgraph::graph::DiGraph;

use super::Inputs;
use crate::conventions::sherpa;
use crate::recipe::{Consumer, Recipe, RecipeError};
use crate::suggest;

/// The numbers index the recipe's steps.
#[derive(Clone, Copy, Debug)]
pub enum Task {
    Step(usize),
    Verify(usize),
    Publish(usize),
    Files,
}

pub struct Plan {
    /// The targets.
    pub wanted: BTreeSet<usize>,
    pub steps: BTreeSet<usize>,
    pub models: BTreeSet<usize>,
    published: BTreeSet<usize>,
    /// The results that must suit their consumer, or nothing is built.
    pub checked: BTreeSet<usize>,
}

impl Plan {
    pub fn new(recipe: &Recipe, targets: &[String]) -> Result<Self, RecipeError> {
        let has_output = |step: &usize| recipe.steps[*step].output.is_some();
        let mut wanted: BTreeSet<usize> = (0..recipe.steps.len())
            .filter(|step| targets.is_empty() && (has_output(step) || recipe.steps[*step].verify.is_some()))
            .collect();
        for target in targets {
            wanted.extend(matching_steps(recipe, target)?);
        }
        if wanted.is_empty() && recipe.files.is_empty() {
            return Err(RecipeError::plain("the recipe publishes nothing")
                .help("give a step an `output`, or name a step as the target"));
        }
        let mut steps = BTreeSet::new();
        for step in &wanted {
            let mut next = Some(*step);
            while let Some(step) = next.filter(|step| steps.insert(*step)) {
                next = recipe.steps[step].from;
            }
        }
        let mut models: BTreeSet<usize> = steps.iter().map(|step| recipe.steps[*step].model).collect();
        let published: BTreeSet<usize> = wanted.iter().copied().filter(has_output).collect();
        let mut checked = BTreeSet::new();
        if let (Some(Consumer::SherpaOnnx), Some(span)) = (recipe.publish.consumer, &recipe.publish.span) {
            let index = |name| {
                let found = recipe.models.iter().position(|model| model.name == name);
                found.ok_or_else(|| span.error(format!("sherpa-onnx needs a model named `{name}`")))
            };
            let (encoder, joiner) = (index(sherpa::ENCODER)?, index(sherpa::JOINER)?);
            checked.extend(published.iter().filter(|step| recipe.steps[**step].model == encoder));
            models.extend((!checked.is_empty()).then_some(joiner));
        }
        Ok(Self { wanted, steps, models, published, checked })
    }

    /// Tasks are numbered by priority: the steps of large models first, so that small ones fill the gaps.
    /// Unless `keep_going`, every gate comes before every output, so that a failed one leaves the whole set as it was.
    pub fn tasks(&self, recipe: &Recipe, inputs: &Inputs, keep_going: bool) -> DiGraph<Task, ()> {
        let mut steps: Vec<usize> = self.steps.iter().copied().collect();
        steps.sort_by_key(|step| Reverse(inputs.model(recipe.steps[*step].model).map(|source| source.bytes())));
        let mut graph = DiGraph::new();
        let (mut built, mut gates, mut writes) = (HashMap::new(), Vec::new(), Vec::new());
        for step in steps {
            let mut node = graph.add_node(Task::Step(step));
            if let Some(from) = recipe.steps[step].from {
                graph.add_edge(built[&from], node, ());
            }
            if recipe.steps[step].verify.is_some() {
                let gate = graph.add_node(Task::Verify(step));
                graph.add_edge(std::mem::replace(&mut node, gate), gate, ());
                gates.extend((!keep_going).then_some(gate));
            }
            built.insert(step, node);
            if self.published.contains(&step) {
                let write = graph.add_node(Task::Publish(step));
                graph.add_edge(node, write, ());
                writes.push(write);
            }
        }
        writes.push(graph.add_node(Task::Files));

        for write in writes {
            gates.iter().for_each(|gate| _ = graph.add_edge(*gate, write, ()));
        }
        graph
    }
}

fn matching_steps(recipe: &Recipe, target: &str) -> Result<Vec<usize>, RecipeError> {
    let is_match = |step: &usize| recipe.steps[*step].name == target || recipe.label(&recipe.steps[*step]) == target;
    let found: Vec<usize> = (0..recipe.steps.len()).filter(is_match).collect();
    if !found.is_empty() {
        return Ok(found);
    }
    let known: BTreeSet<String> = recipe
        .steps
        .iter()
        .map(|step| if target.contains(':') { recipe.label(step) } else { step.name.clone() })
        .collect();
    Err(RecipeError::plain(format!("unknown target `{target}`"))
        .help(suggest::hint(target, known.iter().map(String::as_str))))
}
