//! Adds the actions that a step needs: its sources, the steps before it, and its gate.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::consumers::consumer_of;
use crate::engine::graph::{Action, ActionGraph, ActionId, ActionKind, Input, Role};
use crate::ops::Goal;
use crate::recipe::{CommandSetup, Producer, Recipe, SamplePurpose, Samples, SideFileSearch};
use crate::samples::{FileKind, Picking, SideFile};
use crate::source::Location;

/// Adds one recipe's actions, each once and after its inputs. Reading the recipe has refused cycles.
pub struct RecipePlanner<'a> {
    pub graph: &'a mut ActionGraph,
    pub recipe_index: usize,
    pub recipe: &'a Recipe,
    pub runs_gates: bool,
    pub models: HashMap<usize, ActionId>,
    exports: HashMap<usize, ActionId>,
    pub conversions: BTreeMap<usize, ActionId>,
    pub gates: BTreeMap<usize, ActionId>,
    sample_files: HashMap<SampleSearch, ActionId>,
    step_samples: HashMap<(usize, SamplePurpose), Vec<ActionId>>,
    command_inputs: HashMap<Location, ActionId>,
    /// The conversions, and all that waits for one.
    pub after_conversions: HashSet<ActionId>,
}

/// All that decides which files some sample data has.
#[derive(PartialEq, Eq, Hash)]
struct SampleSearch {
    locations: Vec<Location>,
    kind: FileKind,
    side_kinds: Vec<SideFile>,
    side_searches: Vec<SideFileSearch>,
    picking: Option<Picking>,
    /// The model that writes it.
    author: Option<usize>,
}

impl SampleSearch {
    fn of(samples: &Samples, model: usize) -> Self {
        let kind = samples.form.file_kind();
        Self {
            locations: samples.files(),
            kind,
            side_kinds: samples.side_files.iter().map(|file| file.kind).collect(),
            side_searches: samples.side_searches.clone(),
            picking: kind.is_media().then_some(samples.picking),
            author: samples.is_generated().then_some(model),
        }
    }
}

impl<'a> RecipePlanner<'a> {
    pub fn new(graph: &'a mut ActionGraph, recipe_index: usize, recipe: &'a Recipe) -> Self {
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
            step_samples: HashMap::new(),
            command_inputs: HashMap::new(),
            after_conversions: HashSet::new(),
        }
    }

    pub fn add(&mut self, kind: ActionKind, inputs: Vec<Input>) -> ActionId {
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

    pub fn model(&mut self, index: usize) -> ActionId {
        if let Some(id) = self.models.get(&index) {
            return *id;
        }
        let inputs = self.producers(&self.recipe.models[index].location);
        let id = self.add(ActionKind::ReadModel(index), inputs);
        self.models.insert(index, id);
        id
    }

    /// One required input for each form of the step's samples.
    pub fn samples(&mut self, step: usize, purpose: SamplePurpose) -> Vec<Input> {
        if !self.step_samples.contains_key(&(step, purpose)) {
            let forms = 0..self.recipe.steps[step].samples_for(purpose).len();
            let actions = forms.map(|form| self.sample_form(step, purpose, form));
            let actions = actions.collect();
            self.step_samples.insert((step, purpose), actions);
        }
        let role = match purpose {
            SamplePurpose::Calibration => Role::Calibration,
            SamplePurpose::HeldOut => Role::HeldOut,
        };
        let actions = self.step_samples[&(step, purpose)].iter();
        actions
            .map(|id| Input::required(role.clone(), *id))
            .collect()
    }

    fn sample_form(&mut self, step: usize, purpose: SamplePurpose, form: usize) -> ActionId {
        let recipe = self.recipe;
        let samples = &recipe.steps[step].samples_for(purpose)[form];
        let Some(parts) = &samples.parts else {
            return self.sample_files(samples, recipe.steps[step].model);
        };
        let mut inputs = vec![Input::required(
            Role::Samples,
            self.sample_files(samples, parts.encoder),
        )];
        for model in parts.models() {
            inputs.push(Input::required(Role::Model, self.model(model)));
        }
        self.add(
            ActionKind::FindParts {
                step,
                purpose,
                form,
            },
            inputs,
        )
    }

    /// `model` is the one that the files feed.
    fn sample_files(&mut self, samples: &Samples, model: usize) -> ActionId {
        let search = SampleSearch::of(samples, model);
        if let Some(id) = self.sample_files.get(&search) {
            return *id;
        }
        let mut inputs: Vec<Input> = search
            .locations
            .iter()
            .flat_map(|file| self.producers(file))
            .collect();
        if samples.is_generated() {
            inputs.push(Input::required(Role::Model, self.model(model)));
        } else if !samples.side_searches.is_empty() {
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
    pub fn producers(&mut self, location: &Location) -> Vec<Input> {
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

    pub fn export(&mut self, index: usize) -> ActionId {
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

    pub fn conversion(&mut self, step: usize) -> ActionId {
        // A chain of steps may be too long for recursion, so it is added from its start.
        let chain = self.recipe.chain_of(step);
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
        step.verify.is_some()
            || !step.calibration.is_empty()
            || step.target.is_some()
            || has_runtimes
    }

    pub fn conversion_inputs(&mut self, index: usize) -> Vec<Input> {
        let step = &self.recipe.steps[index];
        let mut inputs = Vec::new();
        if let Some(from) = step.from {
            inputs.extend(self.gated_result(Role::From, from));
        }
        inputs.push(Input::required(Role::Model, self.model(step.model)));
        inputs.extend(self.samples(index, SamplePurpose::Calibration));
        // A search takes from its gate's samples only how they are decoded to words.
        let limits_words = step
            .verify
            .as_ref()
            .is_some_and(|gate| gate.max_wer.is_some());
        let needs_held_out = match step.op.op.goal() {
            Some(Goal::Gate) => true,
            Some(Goal::Quality) => limits_words,
            Some(Goal::Size) | None => false,
        };
        if needs_held_out {
            inputs.extend(self.samples(index, SamplePurpose::HeldOut));
        }
        inputs.extend(self.command_inputs(&step.setup));
        inputs
    }

    /// They are optional, so that a dry run goes past a gate whose files are not here yet.
    fn gate_inputs(&mut self, step: usize) -> Vec<Input> {
        let mut inputs = self.samples(step, SamplePurpose::HeldOut);
        let gate = self.recipe.steps[step].verify.as_ref();
        if let Some(program) = gate.and_then(|gate| gate.program.as_ref()) {
            inputs.extend(self.command_inputs(&program.setup));
        }
        let optional = |input: Input| Input::optional(input.role, input.action);
        inputs.into_iter().map(optional).collect()
    }

    fn add_gate(&mut self, step: usize, conversion: ActionId, mut inputs: Vec<Input>) {
        inputs.push(Input::required(Role::Result, conversion));
        for other in self.recipe.steps_judged_with(&self.recipe.steps[step]) {
            inputs.push(Input::optional(Role::OtherPart, self.conversion(other)));
        }
        let id = self.add(ActionKind::Gate(step), inputs);
        self.gates.insert(step, id);
    }
}
