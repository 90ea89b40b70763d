//! Which steps the targets need, and the graph of tasks that builds and publishes them.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use petgraph::graph::DiGraph;

use super::{BuildRequest, Inputs};
use crate::conventions::sherpa;
use crate::recipe::{Consumer, Recipe, RecipeError};
use crate::source::Location;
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
    /// The commands that make what the rest reads, each after those that it reads itself.
    pub exports: Vec<usize>,
    published: BTreeSet<usize>,
    /// The results that must suit their consumer, or nothing is built.
    pub checked: BTreeSet<usize>,
}

impl Plan {
    /// With targets, only the recipes that have one of them are built.
    pub fn for_each<'a>(
        orders: &'a [BuildRequest],
        targets: &[String],
    ) -> Result<Vec<(&'a BuildRequest, Self)>, RecipeError> {
        let has =
            |order: &BuildRequest, target: &str| names(&order.recipe).any(|name| name == target);
        if let Some(target) = targets
            .iter()
            .find(|target| !orders.iter().any(|order| has(order, target)))
        {
            let known = orders.iter().flat_map(|order| names(&order.recipe));
            let known: BTreeSet<String> = known
                .filter(|name| name.contains(':') == target.contains(':'))
                .collect();
            let hint = suggest::hint(target, known.iter().map(String::as_str));
            return Err(RecipeError::plain(format!("unknown target `{target}`")).help(hint));
        }
        let chosen = orders
            .iter()
            .filter(|order| targets.is_empty() || targets.iter().any(|target| has(order, target)));
        chosen
            .map(|order| Ok((order, Self::new(&order.recipe, targets)?)))
            .collect()
    }

    fn new(recipe: &Recipe, targets: &[String]) -> Result<Self, RecipeError> {
        let has_output = |step: &usize| recipe.steps[*step].output.is_some();
        let is_wanted = |index: &usize| match &recipe.steps[*index] {
            step if targets.is_empty() => step.output.is_some() || step.verify.is_some(),
            step => targets.contains(&step.name) || targets.contains(&recipe.target(step)),
        };
        let wanted: BTreeSet<usize> = (0..recipe.steps.len()).filter(is_wanted).collect();
        if targets.is_empty() && wanted.is_empty() && recipe.files.is_empty() {
            return Err(RecipeError::plain(format!(
                "{}the recipe publishes nothing",
                recipe.prefix.replace('/', ": ")
            ))
            .help("give a step an `output`, or name a step as the target"));
        }
        let mut steps = BTreeSet::new();
        for step in &wanted {
            let mut next = Some(*step);
            while let Some(step) = next.filter(|step| steps.insert(*step)) {
                next = recipe.steps[step].from;
            }
        }
        let mut models: BTreeSet<usize> =
            steps.iter().map(|step| recipe.steps[*step].model).collect();
        let published: BTreeSet<usize> = wanted.iter().copied().filter(has_output).collect();
        let mut checked = BTreeSet::new();
        if let (Some(Consumer::SherpaOnnx), Some(span)) =
            (recipe.publish.consumer, &recipe.publish.span)
        {
            let index = |name| {
                let found = recipe.models.iter().position(|model| model.name == name);
                found.ok_or_else(|| span.error(format!("sherpa-onnx needs a model named `{name}`")))
            };
            let (encoder, joiner) = (index(sherpa::ENCODER)?, index(sherpa::JOINER)?);
            checked.extend(
                published
                    .iter()
                    .filter(|step| recipe.steps[**step].model == encoder),
            );
            models.extend((!checked.is_empty()).then_some(joiner));
        }
        let planned = steps.iter().map(|step| &recipe.steps[*step]);
        let samples: Vec<Location> = planned
            .clone()
            .flat_map(|step| step.samples().flat_map(|data| data.files()))
            .collect();
        let beside = recipe
            .models
            .first()
            .filter(|_| !recipe.publish.companions.is_empty());
        let inputs = models
            .iter()
            .map(|model| &recipe.models[*model])
            .chain(&recipe.files)
            .chain(beside);
        let inputs = inputs
            .chain(planned.flat_map(|step| &step.setup.inputs))
            .map(|input| &input.location);
        let named: Vec<usize> = (0..recipe.exports.len())
            .filter(|index| targets.contains(&recipe.exports[*index].name))
            .collect();
        let exports = recipe.exports_for(inputs.chain(&samples), &named);
        Ok(Self {
            wanted,
            steps,
            models,
            exports,
            published,
            checked,
        })
    }

    /// Tasks are numbered by priority: the steps of large models first, so that small ones fill the gaps.
    /// Unless `keep_going`, every gate comes before every output, so that a failed one leaves the whole set as it was.
    pub fn add_tasks(
        &self,
        graph: &mut DiGraph<(usize, Task), ()>,
        owner: usize,
        recipe: &Recipe,
        inputs: &Inputs,
        keep_going: bool,
    ) {
        let mut steps: Vec<usize> = self.steps.iter().copied().collect();
        steps.sort_by_key(|step| {
            Reverse(
                inputs
                    .model(recipe.steps[*step].model)
                    .map(|source| source.bytes()),
            )
        });
        let (mut built, mut gates, mut writes) = (HashMap::new(), Vec::new(), Vec::new());
        for step in steps {
            let mut node = graph.add_node((owner, Task::Step(step)));
            if let Some(from) = recipe.steps[step].from {
                graph.add_edge(built[&from], node, ());
            }
            if recipe.steps[step].verify.is_some() {
                let gate = graph.add_node((owner, Task::Verify(step)));
                graph.add_edge(std::mem::replace(&mut node, gate), gate, ());
                gates.extend((!keep_going).then_some(gate));
            }
            built.insert(step, node);
            if self.published.contains(&step) {
                let write = graph.add_node((owner, Task::Publish(step)));
                graph.add_edge(node, write, ());
                writes.push(write);
            }
        }
        writes.push(graph.add_node((owner, Task::Files)));

        for write in writes {
            gates
                .iter()
                .for_each(|gate| _ = graph.add_edge(*gate, write, ()));
        }
    }
}

/// All that can be named as a target.
fn names(recipe: &Recipe) -> impl Iterator<Item = String> {
    let steps = recipe
        .steps
        .iter()
        .flat_map(|step| [step.name.clone(), recipe.target(step)]);
    steps.chain(recipe.exports.iter().map(|export| export.name.clone()))
}
