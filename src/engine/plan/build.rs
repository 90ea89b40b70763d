//! The graph of a build: its targets, the checks before anything is written, and publishing.

use std::collections::BTreeMap;

use super::planner::RecipePlanner;
use super::targets::wanted_steps;
use crate::consumers::consumer_of;
use crate::engine::graph::{Action, ActionGraph, ActionId, ActionKind, Input, Role};
use crate::engine::options::{BuildRequest, Options};
use crate::recipe::RecipeError;

/// `selected` are those of `all` that have a target.
pub fn plan_build(
    all: &[BuildRequest],
    selected: &[&BuildRequest],
    options: &Options,
) -> Result<ActionGraph, RecipeError> {
    let mut graph = ActionGraph::default();
    let mut reads_from_steps = false;
    for (index, request) in selected.iter().enumerate() {
        let mut planner = RecipePlanner::new(&mut graph, index, &request.recipe);
        planner.add_build(options)?;
        reads_from_steps |= planner.reads_from_steps();
    }
    if all.len() > 1 || reads_from_steps {
        add_check_of_all_inputs(&mut graph);
    }
    time_last(&mut graph);
    Ok(graph)
}

/// No recipe publishes before the guard has seen all that any of them reads.
fn add_check_of_all_inputs(graph: &mut ActionGraph) {
    let mut inputs = Vec::new();
    let mut writers = Vec::new();
    for id in graph.ids() {
        match &graph.action(id).kind {
            ActionKind::CheckInputs => inputs.push(Input::required(Role::Order, id)),
            ActionKind::PublishModels | ActionKind::PublishFiles => writers.push(id),
            kind if kind.is_read() => inputs.push(Input::optional(Role::Order, id)),
            _ => {}
        }
    }
    let check = graph.add(
        Action {
            recipe: 0,
            kind: ActionKind::CheckAllInputs,
        },
        inputs,
    );
    for writer in writers {
        graph.add_input(writer, Input::required(Role::Order, check));
    }
}

/// Timing needs the machine to itself, so it waits for all else, and each recipe's for the one before.
fn time_last(graph: &mut ActionGraph) {
    let (timings, mut before): (Vec<ActionId>, Vec<ActionId>) = graph
        .ids()
        .partition(|id| matches!(graph.action(*id).kind, ActionKind::Time));
    for timing in timings {
        for earlier in before {
            graph.add_input(timing, Input::optional(Role::Order, earlier));
        }
        before = vec![timing];
    }
}

impl RecipePlanner<'_> {
    fn add_build(&mut self, options: &Options) -> Result<(), RecipeError> {
        let recipe = self.recipe;
        let wanted = wanted_steps(recipe, &options.targets);
        if options.targets.is_empty() && wanted.is_empty() && recipe.files.is_empty() {
            let message = format!(
                "{}the recipe publishes nothing",
                recipe.prefix.replace('/', ": ")
            );
            let help = "give a step an `output`, or name a step as the target";
            return Err(RecipeError::plain(message).help(help));
        }
        for (index, export) in recipe.exports.iter().enumerate() {
            if options.targets.contains(&export.name) {
                self.export(index);
            }
        }
        for step in &wanted {
            self.conversion(*step);
        }
        let mut published = wanted.clone();
        published.retain(|step| recipe.steps[*step].output.is_some());
        let files = self.files(&published);

        let consumer_check = self.consumer_check(&published, &files)?;
        let mut checks = vec![self.input_check()];
        // A dry run judges nothing, and lists the outputs of all results that it has.
        if !options.dry_run {
            checks.extend(consumer_check);
        }
        // Every gate comes before every output, so that a failed one leaves the whole set as it was.
        if !options.keep_going && !options.dry_run {
            checks.extend(self.gates.values());
        }
        self.add_publishing(&published, files, &checks);
        if options.latency && !options.dry_run {
            let results = wanted.iter().map(|step| self.conversions[step]);
            let inputs = results
                .map(|result| Input::required(Role::Result, result))
                .collect();
            self.add(ActionKind::Time, inputs);
        }
        Ok(())
    }

    fn reads_from_steps(&self) -> bool {
        self.after_conversions
            .iter()
            .any(|id| self.graph.action(*id).kind.is_read())
    }

    /// Reads what is published as it is.
    fn files(&mut self, published: &[usize]) -> Vec<Input> {
        let recipe = self.recipe;
        let other_steps = (0..recipe.steps.len()).filter(|step| !published.contains(step));
        let unwanted_sidecars: Vec<String> = other_steps
            .filter_map(|step| recipe.publish.sidecar_of(&recipe.steps[step]))
            .collect();
        let mut files = Vec::new();
        for (index, file) in recipe.files.iter().enumerate() {
            if unwanted_sidecars.contains(&file.name) {
                continue;
            }
            let inputs = self.producers(&file.location);
            files.push(Input::optional(
                Role::Files,
                self.add(ActionKind::ReadFile(index), inputs),
            ));
        }
        if let Some(first) = recipe.models.first()
            && !recipe.publish.companions.is_empty()
        {
            let mut inputs = self.producers(&first.location);
            // Reading the model settles which commit of a hub repository its companions come from.
            if let Some(model) = self.models.get(&0) {
                inputs.push(Input::optional(Role::Order, *model));
            }
            files.push(Input::optional(
                Role::Files,
                self.add(ActionKind::ReadCompanions, inputs),
            ));
        }
        files
    }

    fn consumer_check(
        &mut self,
        published: &[usize],
        files: &[Input],
    ) -> Result<Option<ActionId>, RecipeError> {
        let recipe = self.recipe;
        let (Some(check), Some(span)) = (consumer_of(recipe).check(), &recipe.publish.span) else {
            return Ok(None);
        };
        let models = check
            .models(&recipe.model_names())
            .map_err(|error| span.error(error.to_string()))?;
        let mut inputs = Vec::new();
        for step in published
            .iter()
            .filter(|step| models.contains(&recipe.steps[**step].model))
        {
            inputs.push(Input::optional(Role::Result, self.conversions[step]));
        }
        if inputs.is_empty() {
            return Ok(None);
        }
        for model in models {
            inputs.push(Input::required(Role::Model, self.model(model)));
        }
        inputs.extend(
            files
                .iter()
                .map(|file| Input::required(Role::Files, file.action)),
        );
        Ok(Some(self.add(ActionKind::CheckConsumer, inputs)))
    }

    /// All that can be read before any conversion is, so that a bad recipe fails before it costs time.
    fn input_check(&mut self) -> ActionId {
        let early = self
            .graph
            .ids_of(self.recipe_index)
            .filter(|id| !self.after_conversions.contains(id));
        let inputs = early.map(|id| Input::optional(Role::Order, id)).collect();
        let check = self.add(ActionKind::CheckInputs, inputs);
        for conversion in self.conversions.values() {
            self.graph
                .add_input(*conversion, Input::required(Role::Order, check));
        }
        check
    }

    fn add_publishing(&mut self, published: &[usize], mut files: Vec<Input>, checks: &[ActionId]) {
        let passed = || {
            checks
                .iter()
                .map(|check| Input::required(Role::Order, *check))
        };
        let mut by_model: BTreeMap<usize, Vec<Input>> = BTreeMap::new();
        for step in published {
            let inputs = by_model.entry(self.recipe.steps[*step].model).or_default();
            inputs.push(Input::optional(Role::Result, self.conversions[step]));
            if let Some(gate) = self.gates.get(step) {
                inputs.push(Input::optional(Role::Order, *gate));
            }
        }
        let mut writers = Vec::new();
        for mut inputs in by_model.into_values() {
            inputs.extend(passed());
            writers.push(self.add(ActionKind::PublishModels, inputs));
        }
        files.extend(passed());
        writers.push(self.add(ActionKind::PublishFiles, files));
        let inputs = writers
            .into_iter()
            .map(|writer| Input::optional(Role::Order, writer));
        self.add(ActionKind::Describe, inputs.collect());
    }
}
