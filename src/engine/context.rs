//! What an action sees of the run: its recipe, the products of its inputs, and the session.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result};
use parking_lot::{Mutex, MutexGuard};

use super::graph::{ActionGraph, ActionId, ActionKind, Role};
use super::inputs::{Artifact, PublishedSource, SampleGroup, SampleSet, recipe_hub};
use super::options::BuildRequest;
use super::session::Session;
use super::state::{ActionState, Produced, Product, Progress};
use crate::consumers::consumer_of;
use crate::publish::{Guard, OutputFolder};
use crate::recipe::{Recipe, RecipeStep, Samples};
use crate::reports::StepReport;
use crate::source::Hub;

/// One run through a graph of actions.
pub struct Run<'a> {
    pub session: &'a Session<'a>,
    pub graph: &'a ActionGraph,
    /// Also those that the targets leave out.
    pub all_requests: &'a [BuildRequest],
    /// The recipes that the graph's actions refer to.
    pub recipes: Vec<RecipeRun<'a>>,
    /// Of the sources of all recipes. It is made when it is first needed.
    pub guard: OnceLock<Guard>,
    states: Vec<Mutex<ActionState>>,
}

pub struct RecipeRun<'a> {
    pub request: &'a BuildRequest,
    pub hub: Hub<'a>,
    pub folder: OutputFolder<'a>,
}

impl<'a> Run<'a> {
    pub fn new(
        session: &'a Session<'a>,
        graph: &'a ActionGraph,
        all_requests: &'a [BuildRequest],
        selected: &[&'a BuildRequest],
    ) -> Self {
        let mut recipes = Vec::new();
        for request in selected {
            recipes.push(RecipeRun {
                request,
                hub: recipe_hub(session, &request.recipe),
                folder: OutputFolder::new(
                    &request.out,
                    &request.recipe,
                    consumer_of(&request.recipe).edited_file(),
                    &session.store,
                    session.options.dry_run,
                ),
            });
        }
        let states = graph.ids().map(|_| Mutex::default()).collect();
        let run = Self {
            session,
            graph,
            all_requests,
            recipes,
            guard: OnceLock::new(),
            states,
        };
        for id in graph.ids() {
            run.state(id).report = run.at(id).blank_report();
        }
        run
    }

    pub fn at(&self, id: ActionId) -> ActionContext<'_> {
        let action = self.graph.action(id);
        let recipe_run = &self.recipes[action.recipe];
        ActionContext {
            run: self,
            session: self.session,
            id,
            kind: &action.kind,
            recipe_run,
            recipe: &recipe_run.request.recipe,
        }
    }

    pub fn actions_of(&self, recipe: usize) -> impl Iterator<Item = ActionContext<'_>> {
        self.graph.ids_of(recipe).map(|id| self.at(id))
    }

    pub fn state(&self, id: ActionId) -> MutexGuard<'_, ActionState> {
        self.states[id.index()].lock()
    }
}

/// One action of a run.
#[derive(Clone, Copy)]
pub struct ActionContext<'a> {
    pub run: &'a Run<'a>,
    pub session: &'a Session<'a>,
    pub id: ActionId,
    pub kind: &'a ActionKind,
    pub recipe_run: &'a RecipeRun<'a>,
    pub recipe: &'a Recipe,
}

/// The way to other actions.
impl<'a> ActionContext<'a> {
    pub fn input(self, role: Role) -> Option<Self> {
        Some(self.run.at(self.run.graph.input(self.id, role)?))
    }

    pub fn inputs(self, role: Role) -> impl Iterator<Item = Self> {
        self.run
            .graph
            .inputs_as(self.id, role)
            .map(move |id| self.run.at(id))
    }

    pub fn successful_inputs(self, role: Role) -> impl Iterator<Item = Self> {
        self.inputs(role).filter(|input| input.produced().is_some())
    }

    /// A conversion, then the one that it starts from, and so on.
    pub fn chain(self) -> impl Iterator<Item = Self> {
        self.run.graph.chain(self.id).map(move |id| self.run.at(id))
    }

    /// All actions of this one's recipe.
    pub fn siblings(self) -> impl Iterator<Item = Self> {
        self.run.actions_of(self.run.graph.action(self.id).recipe)
    }

    /// The gate of a conversion.
    pub fn gate(self) -> Option<Self> {
        let mut dependents = self.run.graph.dependents(self.id).map(|id| self.run.at(id));
        dependents.find(|other| {
            matches!(other.kind, ActionKind::Gate(_)) && other.step_index() == self.step_index()
        })
    }
}

/// The action's own state.
impl<'a> ActionContext<'a> {
    pub fn step_index(self) -> Option<usize> {
        match self.kind {
            ActionKind::Convert(step)
            | ActionKind::Gate(step)
            | ActionKind::Rank { step, .. }
            | ActionKind::WriteSamples { step, .. } => Some(*step),
            _ => None,
        }
    }

    pub fn step(self) -> Option<&'a RecipeStep> {
        Some(&self.recipe.steps[self.step_index()?])
    }

    pub fn progress(self) -> Progress {
        self.run.state(self.id).progress.clone()
    }

    pub fn produced(self) -> Option<Arc<Produced>> {
        match self.progress() {
            Progress::Done(produced) => Some(produced),
            _ => None,
        }
    }

    pub fn last_produced(self) -> Option<Arc<Produced>> {
        self.run.state(self.id).last_produced.clone()
    }

    pub fn is_suspect(self) -> bool {
        self.run.state(self.id).is_suspect
    }

    pub fn report(self) -> Option<StepReport> {
        self.run.state(self.id).report.clone()
    }

    pub fn update_report(self, update: impl FnOnce(&mut StepReport)) {
        if let Some(report) = &mut self.run.state(self.id).report {
            update(report);
        }
    }

    pub fn add_error(self, error: anyhow::Error) {
        self.run.state(self.id).errors.push(error);
    }

    pub fn has_errors(self) -> bool {
        !self.run.state(self.id).errors.is_empty()
    }

    /// The report of a step that has not run. `None` for an action that is no step.
    pub fn blank_report(self) -> Option<StepReport> {
        let recipe = self.recipe;
        match self.kind {
            ActionKind::Export(index) => {
                let export = &recipe.exports[*index];
                Some(StepReport::new(
                    recipe,
                    "",
                    &export.name,
                    export.op.kind.name,
                ))
            }
            ActionKind::Convert(index) => {
                let step = &recipe.steps[*index];
                let model = &recipe.models[step.model].name;
                Some(StepReport::new(
                    recipe,
                    model,
                    &step.name,
                    step.op.kind.name,
                ))
            }
            _ => None,
        }
    }
}

/// Products. Each is `None` or empty until the action has succeeded once.
impl ActionContext<'_> {
    pub fn model(self) -> Option<Artifact> {
        match &self.last_produced()?.product {
            Product::Model(model) => Some(model.clone()),
            _ => None,
        }
    }

    pub fn files(self) -> Option<Arc<BTreeMap<String, Artifact>>> {
        match &self.last_produced()?.product {
            Product::Files(files) => Some(files.clone()),
            _ => None,
        }
    }

    pub fn published_sources(self) -> Vec<PublishedSource> {
        match self
            .last_produced()
            .as_ref()
            .map(|produced| &produced.product)
        {
            Some(Product::PublishedSources(files)) => files.clone(),
            _ => Vec::new(),
        }
    }

    pub fn samples(self) -> Option<SampleGroup> {
        match &self.last_produced()?.product {
            Product::Samples(samples) => Some(SampleGroup::clone(samples)),
            _ => None,
        }
    }
}

/// The products of inputs.
impl ActionContext<'_> {
    /// The model that a required input produced.
    pub fn input_model(self, role: Role) -> Result<Artifact> {
        self.input(role)
            .and_then(Self::model)
            .context("its input is missing")
    }

    /// The step's calibration data.
    pub fn calibration(self) -> Option<SampleSet> {
        self.sample_set(Role::Calibration, &self.step()?.calibration, None)
    }

    /// The data of the step's gate.
    pub fn held_out(self) -> Option<SampleSet> {
        let gate = self.step()?.verify.as_ref()?;
        self.sample_set(Role::HeldOut, &gate.data, gate.labels.as_ref())
    }

    /// `None` unless all forms have been read.
    fn sample_set(
        self,
        role: Role,
        forms: &[Samples],
        labels: Option<&String>,
    ) -> Option<SampleSet> {
        let mut groups = Vec::new();
        for (input, form) in self.inputs(role).zip(forms) {
            groups.push(input.samples()?.read_as(form, labels.cloned()));
        }
        SampleSet::of(groups)
    }

    /// What the action's command gets, by name in its folder.
    pub fn command_files(self) -> BTreeMap<String, Artifact> {
        let mut files = BTreeMap::new();
        for input in self.run.graph.inputs(self.id) {
            let Role::CommandInput(name) = &input.role else {
                continue;
            };
            for (inner, file) in self.run.at(input.action).files().unwrap_or_default().iter() {
                let path = if inner.is_empty() {
                    name.clone()
                } else {
                    format!("{name}/{inner}")
                };
                files.insert(path, file.clone());
            }
        }
        files
    }

    /// All that the action's recipe publishes as it is.
    pub fn all_published_sources(self) -> Vec<PublishedSource> {
        self.siblings().flat_map(Self::published_sources).collect()
    }
}
