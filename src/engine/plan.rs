//! From recipes and targets to the graph of actions. Only what the targets need becomes a part of it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::graph::{Action, ActionGraph, ActionId, ActionKind, Input, Role};
use super::options::{BuildRequest, Options, SampleExport};
use crate::consumers::consumer_of;
use crate::ops::Goal;
use crate::recipe::{
    CommandSetup, Producer, Recipe, RecipeError, SamplePurpose, Samples, SideFileSearch,
};
use crate::samples::{FileKind, Picking, SideFile};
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
        if let Some(held_out) = planner.samples(step, SamplePurpose::HeldOut) {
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

/// Writing samples converts nothing, unless a step makes them.
pub fn plan_sample_export(
    recipe: &Recipe,
    targets: &[String],
    export: &SampleExport,
) -> Result<ActionGraph, RecipeError> {
    let mut graph = ActionGraph::default();
    let mut planner = RecipePlanner::new(&mut graph, 0, recipe);
    let wanted = wanted_steps(recipe, targets);
    for target in &wanted {
        let Some((step, purpose)) = samples_to_export(recipe, *target, export.is_held_out) else {
            continue;
        };
        let model = recipe.steps[step].model;
        let mut inputs = vec![Input::required(Role::Model, planner.model(model))];
        let role = match purpose {
            SamplePurpose::Calibration => Role::Calibration,
            SamplePurpose::HeldOut => Role::HeldOut,
        };
        inputs.extend(
            planner
                .samples(step, purpose)
                .map(|id| Input::required(role, id)),
        );
        let mut folder = export.folder.clone();
        if wanted.len() > 1 {
            folder.push(&recipe.models[model].name);
        }
        let limit = export.limit.unwrap_or(usize::MAX);
        planner.add(
            ActionKind::WriteSamples {
                step,
                folder,
                limit,
            },
            inputs,
        );
    }
    if graph.ids().len() == 0 {
        let lacking = if export.is_held_out {
            "`verify` with `data`"
        } else {
            "sample data"
        };
        return Err(RecipeError::plain(format!(
            "`{}` has no {lacking}",
            targets.join(", ")
        )));
    }
    Ok(graph)
}

/// The calibration of a step or of one that it starts from, or else its gate's data.
fn samples_to_export(
    recipe: &Recipe,
    target: usize,
    is_held_out: bool,
) -> Option<(usize, SamplePurpose)> {
    let mut choices = Vec::new();
    if !is_held_out {
        let chain = std::iter::successors(Some(target), |step| recipe.steps[*step].from);
        choices.extend(chain.map(|step| (step, SamplePurpose::Calibration)));
    }
    choices.push((target, SamplePurpose::HeldOut));
    choices
        .into_iter()
        .find(|(step, purpose)| recipe.steps[*step].samples_for(*purpose).is_some())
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
    sample_files: HashMap<SampleSearch, ActionId>,
    decoded_samples: HashMap<(usize, SamplePurpose), ActionId>,
    command_inputs: HashMap<Location, ActionId>,
    /// The conversions, and all that waits for one.
    after_conversions: HashSet<ActionId>,
}

/// All that decides which files some sample data has.
#[derive(PartialEq, Eq, Hash)]
struct SampleSearch {
    locations: Vec<Location>,
    kind: FileKind,
    side_kinds: Vec<SideFile>,
    side_searches: Vec<SideFileSearch>,
    picking: Option<Picking>,
}

impl SampleSearch {
    fn of(samples: &Samples) -> Self {
        let kind = samples.form.file_kind();
        Self {
            locations: samples.files(),
            kind,
            side_kinds: samples.side_files.iter().map(|file| file.kind).collect(),
            side_searches: samples.side_searches.clone(),
            picking: kind.is_media().then_some(samples.picking),
        }
    }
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
            sample_files: HashMap::new(),
            decoded_samples: HashMap::new(),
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

    /// `None` if the step has no such samples.
    fn samples(&mut self, step: usize, purpose: SamplePurpose) -> Option<ActionId> {
        let recipe = self.recipe;
        let samples = recipe.steps[step].samples_for(purpose)?;
        let Some(parts) = &samples.parts else {
            return Some(self.sample_files(samples, recipe.steps[step].model));
        };
        if let Some(id) = self.decoded_samples.get(&(step, purpose)) {
            return Some(*id);
        }
        let mut inputs = vec![Input::required(
            Role::Samples,
            self.sample_files(samples, parts.encoder),
        )];
        for model in parts.models() {
            inputs.push(Input::required(Role::Model, self.model(model)));
        }
        let id = self.add(ActionKind::FindParts { step, purpose }, inputs);
        self.decoded_samples.insert((step, purpose), id);
        Some(id)
    }

    /// `model` is the one that the files feed.
    fn sample_files(&mut self, samples: &Samples, model: usize) -> ActionId {
        let search = SampleSearch::of(samples);
        if let Some(id) = self.sample_files.get(&search) {
            return *id;
        }
        let mut inputs: Vec<Input> = search
            .locations
            .iter()
            .flat_map(|file| self.producers(file))
            .collect();
        if !samples.side_searches.is_empty() {
            // Reading the model settles which commit of a hub repository the files beside it come from.
            inputs.push(Input::optional(Role::Order, self.model(model)));
        }
        for location in samples.searched_locations() {
            if let Some(Producer::Export(_)) = self.recipe.producer_of(location) {
                inputs.extend(self.producers(location));
            }
        }
        let id = self.add(ActionKind::ReadSamples(Box::new(samples.clone())), inputs);
        self.sample_files.insert(search, id);
        id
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
            // The gate of an earlier one may have added it.
            if self.conversions.contains_key(&step) {
                continue;
            }
            let inputs = self.conversion_inputs(step);
            let is_gated = self.runs_gates && self.has_something_to_judge(step);
            let gate_inputs = is_gated.then(|| self.gate_inputs(step));
            let id = self.add(ActionKind::Convert(step), inputs);
            self.conversions.insert(step, id);
            if let Some(gate_inputs) = gate_inputs {
                self.add_gate(step, id, gate_inputs);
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
        if let Some(samples) = self.samples(index, SamplePurpose::Calibration) {
            inputs.push(Input::required(Role::Calibration, samples));
        }
        if step.op.op.goal() == Some(Goal::Gate)
            && let Some(held_out) = self.samples(index, SamplePurpose::HeldOut)
        {
            inputs.push(Input::required(Role::HeldOut, held_out));
        }
        inputs.extend(self.command_inputs(&step.setup));
        inputs
    }

    /// They are optional, so that a dry run goes past a gate whose files are not here yet.
    fn gate_inputs(&mut self, step: usize) -> Vec<Input> {
        let held_out = self.samples(step, SamplePurpose::HeldOut);
        let mut inputs = Vec::from_iter(held_out.map(|id| Input::optional(Role::HeldOut, id)));
        let gate = self.recipe.steps[step].verify.as_ref();
        if let Some(program) = gate.and_then(|gate| gate.program.as_ref()) {
            let files = self.command_inputs(&program.setup).into_iter();
            inputs.extend(files.map(|file| Input::optional(file.role, file.action)));
        }
        inputs
    }

    fn add_gate(&mut self, step: usize, conversion: ActionId, mut inputs: Vec<Input>) {
        inputs.push(Input::required(Role::Result, conversion));
        for other in self.recipe.steps_judged_with(&self.recipe.steps[step]) {
            inputs.push(Input::optional(Role::OtherPart, self.conversion(other)));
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
