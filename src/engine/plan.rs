//! From recipes and targets to the graph of actions. Only what the targets need becomes a part of it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::graph::{Action, ActionGraph, ActionId, ActionKind, Input, Role};
use super::options::{BuildRequest, Options};
use crate::consumers::consumer_of;
use crate::ops::Goal;
use crate::recipe::{CommandSetup, Producer, Recipe, RecipeError, Samples};
use crate::source::Location;
use crate::suggest;

/// With targets, only the recipes that have one of them are built.
pub fn select_requests<'a>(
    requests: &'a [BuildRequest],
    targets: &[String],
) -> Result<Vec<&'a BuildRequest>, RecipeError> {
    if targets.is_empty() {
        return Ok(requests.iter().collect());
    }
    let known: BTreeSet<String> = requests
        .iter()
        .flat_map(|request| target_names(&request.recipe))
        .collect();
    if let Some(unknown) = targets.iter().find(|target| !known.contains(*target)) {
        let alike = known
            .iter()
            .filter(|name| name.contains(':') == unknown.contains(':'));
        let hint = suggest::hint(unknown, alike.map(String::as_str));
        return Err(RecipeError::plain(format!("unknown target `{unknown}`")).help(hint));
    }
    let has_target =
        |request: &&BuildRequest| target_names(&request.recipe).any(|name| targets.contains(&name));
    Ok(requests.iter().filter(has_target).collect())
}

fn target_names(recipe: &Recipe) -> impl Iterator<Item = String> {
    let steps = recipe
        .steps
        .iter()
        .flat_map(|step| [step.name.clone(), recipe.target(step)]);
    steps.chain(recipe.exports.iter().map(|export| export.name.clone()))
}

/// The steps that the targets name or, without targets, those that are published or gated.
fn wanted_steps(recipe: &Recipe, targets: &[String]) -> Vec<usize> {
    let mut wanted = Vec::new();
    for (index, step) in recipe.steps.iter().enumerate() {
        let is_wanted = if targets.is_empty() {
            step.output.is_some() || step.verify.is_some() || step.target.is_some()
        } else {
            targets.contains(&step.name) || targets.contains(&recipe.target(step))
        };
        if is_wanted {
            wanted.push(index);
        }
    }
    wanted
}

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

/// Ranking builds what each target starts from, and neither gates nor publishes anything.
pub fn plan_ranking(recipe: &Recipe, targets: &[String], samples: usize) -> ActionGraph {
    let mut graph = ActionGraph::default();
    let mut planner = RecipePlanner::new(&mut graph, 0, recipe);
    planner.runs_gates = false;
    let mut previous = None;
    for step in wanted_steps(recipe, targets) {
        let mut inputs = planner.conversion_inputs(step);
        if let Some(held_out) = planner.held_out(step) {
            inputs.push(Input::required(Role::HeldOut, held_out));
        }
        // Each holds two whole models in memory, so they take turns.
        if let Some(previous) = previous {
            inputs.push(Input::required(Role::Order, previous));
        }
        previous = Some(planner.add(ActionKind::Rank { step, samples }, inputs));
    }
    graph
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

/// Adds one recipe's actions, each once and after its inputs. Reading the recipe has refused cycles.
struct RecipePlanner<'a> {
    graph: &'a mut ActionGraph,
    recipe_index: usize,
    recipe: &'a Recipe,
    runs_gates: bool,
    models: HashMap<usize, ActionId>,
    exports: HashMap<usize, ActionId>,
    conversions: BTreeMap<usize, ActionId>,
    gates: BTreeMap<usize, ActionId>,
    samples: HashMap<Vec<Location>, ActionId>,
    command_inputs: HashMap<Location, ActionId>,
    /// The conversions, and all that waits for one.
    after_conversions: HashSet<ActionId>,
}

impl<'a> RecipePlanner<'a> {
    fn new(graph: &'a mut ActionGraph, recipe_index: usize, recipe: &'a Recipe) -> Self {
        Self {
            graph,
            recipe_index,
            recipe,
            runs_gates: true,
            models: HashMap::new(),
            exports: HashMap::new(),
            conversions: BTreeMap::new(),
            gates: BTreeMap::new(),
            samples: HashMap::new(),
            command_inputs: HashMap::new(),
            after_conversions: HashSet::new(),
        }
    }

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
        let files = self.files();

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

    fn add(&mut self, kind: ActionKind, inputs: Vec<Input>) -> ActionId {
        let is_late = matches!(kind, ActionKind::Convert(_))
            || inputs
                .iter()
                .any(|input| self.after_conversions.contains(&input.action));
        let id = self.graph.add(
            Action {
                recipe: self.recipe_index,
                kind,
            },
            inputs,
        );
        if is_late {
            self.after_conversions.insert(id);
        }
        id
    }

    fn reads_from_steps(&self) -> bool {
        self.after_conversions
            .iter()
            .any(|id| self.graph.action(*id).kind.is_read())
    }

    fn model(&mut self, index: usize) -> ActionId {
        if let Some(id) = self.models.get(&index) {
            return *id;
        }
        let inputs = self.producers(&self.recipe.models[index].location);
        let id = self.add(ActionKind::ReadModel(index), inputs);
        self.models.insert(index, id);
        id
    }

    fn samples(&mut self, samples: &Samples) -> ActionId {
        let files = samples.files();
        if let Some(id) = self.samples.get(&files) {
            return *id;
        }
        let inputs = files.iter().flat_map(|file| self.producers(file)).collect();
        let id = self.add(ActionKind::ReadSamples(samples.clone()), inputs);
        self.samples.insert(files, id);
        id
    }

    fn held_out(&mut self, step: usize) -> Option<ActionId> {
        let samples = self.recipe.steps[step].verify.as_ref()?.data.as_ref()?;
        Some(self.samples(samples))
    }

    fn command_inputs(&mut self, setup: &CommandSetup) -> Vec<Input> {
        let mut inputs = Vec::new();
        for source in &setup.inputs {
            if !self.command_inputs.contains_key(&source.location) {
                let producers = self.producers(&source.location);
                let id = self.add(ActionKind::ReadCommandInput(source.clone()), producers);
                self.command_inputs.insert(source.location.clone(), id);
            }
            let role = Role::CommandInput(source.name.clone());
            inputs.push(Input::required(role, self.command_inputs[&source.location]));
        }
        inputs
    }

    /// What must run before a location can be read. That is nothing, unless it is a `step://` one.
    fn producers(&mut self, location: &Location) -> Vec<Input> {
        match self.recipe.producer_of(location) {
            None => Vec::new(),
            Some(Producer::Export(index)) => {
                vec![Input::required(Role::Producer, self.export(index))]
            }
            Some(Producer::Step(step)) => self.gated_result(Role::Producer, step),
            Some(Producer::Steps(steps)) => steps
                .into_iter()
                .flat_map(|step| self.gated_result(Role::Producer, step))
                .collect(),
        }
    }

    fn export(&mut self, index: usize) -> ActionId {
        if let Some(id) = self.exports.get(&index) {
            return *id;
        }
        let inputs = self.command_inputs(&self.recipe.exports[index].setup);
        let id = self.add(ActionKind::Export(index), inputs);
        self.exports.insert(index, id);
        id
    }

    /// Nothing reads a result before it has passed its gate.
    fn gated_result(&mut self, role: Role, step: usize) -> Vec<Input> {
        let mut inputs = vec![Input::required(role, self.conversion(step))];
        if let Some(gate) = self.gates.get(&step) {
            inputs.push(Input::required(Role::Order, *gate));
        }
        inputs
    }

    fn conversion(&mut self, step: usize) -> ActionId {
        // A chain of steps may be too long for recursion, so it is added from its start.
        let chain = std::iter::successors(Some(step), |step| self.recipe.steps[*step].from);
        let missing: Vec<usize> = chain
            .take_while(|step| !self.conversions.contains_key(step))
            .collect();
        for step in missing.into_iter().rev() {
            let inputs = self.conversion_inputs(step);
            let is_gated = self.runs_gates && self.has_something_to_judge(step);
            let held_out = if is_gated { self.held_out(step) } else { None };
            let id = self.add(ActionKind::Convert(step), inputs);
            self.conversions.insert(step, id);
            if is_gated {
                self.add_gate(step, id, held_out);
            }
        }
        self.conversions[&step]
    }

    fn has_something_to_judge(&self, index: usize) -> bool {
        let step = &self.recipe.steps[index];
        let has_runtimes =
            step.output.is_some() && consumer_of(self.recipe).shipped_runtimes().is_some();
        step.verify.is_some() || step.calibration.is_some() || step.target.is_some() || has_runtimes
    }

    fn conversion_inputs(&mut self, index: usize) -> Vec<Input> {
        let step = &self.recipe.steps[index];
        let mut inputs = Vec::new();
        if let Some(from) = step.from {
            inputs.extend(self.gated_result(Role::From, from));
        }
        inputs.push(Input::required(Role::Model, self.model(step.model)));
        if let Some(samples) = &step.calibration {
            inputs.push(Input::required(Role::Calibration, self.samples(samples)));
        }
        if step.op.op.goal() == Some(Goal::Gate)
            && let Some(held_out) = self.held_out(index)
        {
            inputs.push(Input::required(Role::HeldOut, held_out));
        }
        inputs.extend(self.command_inputs(&step.setup));
        inputs
    }

    fn add_gate(&mut self, step: usize, conversion: ActionId, held_out: Option<ActionId>) {
        let mut inputs = vec![Input::required(Role::Result, conversion)];
        // A dry run goes past a gate whose samples are not here yet.
        if let Some(held_out) = held_out {
            inputs.push(Input::optional(Role::HeldOut, held_out));
        }
        let id = self.add(ActionKind::Gate(step), inputs);
        self.gates.insert(step, id);
    }

    /// Reads what is published as it is.
    fn files(&mut self) -> Vec<Input> {
        let recipe = self.recipe;
        let mut files = Vec::new();
        for (index, file) in recipe.files.iter().enumerate() {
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
        let (Some(needs), Some(span)) = (consumer_of(recipe).requirements(), &recipe.publish.span)
        else {
            return Ok(None);
        };
        let mut models = Vec::new();
        for name in needs.models {
            match recipe.models.iter().position(|model| model.name == *name) {
                Some(model) => models.push(model),
                None if needs.optional_models.contains(name) => {}
                None => {
                    return Err(
                        span.error(format!("{} needs a model named `{name}`", needs.program))
                    );
                }
            }
        }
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
