//! The graph of all that a run does. An edge leads from an action to one that waits for it.

use std::path::PathBuf;

use petgraph::Direction::Incoming;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, Reversed, Walker};

use crate::recipe::{NamedSource, SamplePurpose, Samples};

pub type ActionId = NodeIndex;

pub struct Action {
    /// An index into the run's recipes.
    pub recipe: usize,
    pub kind: ActionKind,
}

/// The numbers index the recipe's models, files, exports or steps.
pub enum ActionKind {
    /// Fetches and hashes a model with its data files.
    ReadModel(usize),
    /// Fetches and hashes an entry of `[files]`.
    ReadFile(usize),
    ReadCompanions,
    ReadSamples(Box<Samples>),
    /// Adds to a step's samples the models that decode them.
    FindParts {
        step: usize,
        purpose: SamplePurpose,
        /// The place in a list of forms.
        form: usize,
    },
    /// Fetches and hashes a file or folder that a command gets.
    ReadCommandInput(NamedSource),
    /// Runs a command with `outputs`.
    Export(usize),
    /// Refuses a build that would overwrite what it read or stray from its lock file. Otherwise it
    /// sweeps the output folder and pins what was read.
    CheckInputs,
    /// The same once more, for all recipes together and with what they read from steps.
    CheckAllInputs,
    /// Applies a step's op to one model.
    Convert(usize),
    /// Judges a step's result: by its `verify` and its `target`, and unasked on a few of its samples.
    Gate(usize),
    /// Shows finished results to the program that is to load them.
    CheckConsumer,
    /// Writes the outputs of one model together.
    PublishModels,
    PublishFiles,
    /// Tidies the output folder, and writes what describes it: an edited config, the sums and the manifest.
    Describe,
    /// Measures the latency of the targets.
    Time,
    /// Converts one node of a step at a time, and measures each on this many samples.
    Rank {
        step: usize,
        samples: usize,
    },
    /// Writes at most `limit` feeds of a step's model into a folder.
    WriteSamples {
        step: usize,
        folder: PathBuf,
        limit: usize,
    },
}

/// What an action's input is to it.
#[derive(Clone, Debug, PartialEq)]
pub enum Role {
    /// The fp32 model.
    Model,
    /// The result of the step that this one starts from.
    From,
    Calibration,
    /// A gate's samples.
    HeldOut,
    /// Samples that are still to be decoded.
    Samples,
    /// The same step's result for another part of the model.
    OtherPart,
    /// What goes under this name in a command's folder.
    CommandInput(String),
    /// A step whose files a `step://` location names.
    Producer,
    /// A step's result.
    Result,
    /// Files that are published as they are.
    Files,
    /// An action that must end first, and whose product is not used. Checks and gates are such inputs.
    Order,
}

#[derive(Clone)]
pub struct Input {
    pub action: ActionId,
    pub role: Role,
    /// Whether the action is skipped unless this input succeeds. Otherwise it only waits for it.
    pub is_required: bool,
}

impl Input {
    pub fn required(role: Role, action: ActionId) -> Self {
        Self {
            action,
            role,
            is_required: true,
        }
    }

    pub fn optional(role: Role, action: ActionId) -> Self {
        Self {
            action,
            role,
            is_required: false,
        }
    }
}

#[derive(Default)]
pub struct ActionGraph(DiGraph<Action, Input>);

impl ActionKind {
    pub fn is_read(&self) -> bool {
        matches!(
            self,
            Self::ReadModel(_)
                | Self::ReadFile(_)
                | Self::ReadCompanions
                | Self::ReadSamples(_)
                | Self::FindParts { .. }
                | Self::ReadCommandInput(_)
        )
    }
}

impl ActionGraph {
    pub fn add(&mut self, action: Action, inputs: Vec<Input>) -> ActionId {
        let id = self.0.add_node(action);
        for input in inputs {
            self.add_input(id, input);
        }
        id
    }

    pub fn add_input(&mut self, id: ActionId, input: Input) {
        self.0.add_edge(input.action, id, input);
    }

    pub fn action(&self, id: ActionId) -> &Action {
        &self.0[id]
    }

    /// In the order in which they were added.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = ActionId> + use<> {
        self.0.node_indices()
    }

    pub fn ids_of(&self, recipe: usize) -> impl Iterator<Item = ActionId> {
        self.ids().filter(move |id| self.0[*id].recipe == recipe)
    }

    /// In the order in which they were added.
    pub fn inputs(&self, id: ActionId) -> Vec<&Input> {
        let mut inputs: Vec<&Input> = self
            .0
            .edges_directed(id, Incoming)
            .map(|edge| edge.weight())
            .collect();
        inputs.reverse();
        inputs
    }

    pub fn inputs_as(&self, id: ActionId, role: Role) -> impl Iterator<Item = ActionId> {
        let inputs = self.inputs(id).into_iter();
        inputs
            .filter(move |input| input.role == role)
            .map(|input| input.action)
    }

    pub fn input(&self, id: ActionId, role: Role) -> Option<ActionId> {
        self.inputs_as(id, role).next()
    }

    /// One for each edge, so an action may come twice.
    pub fn dependents(&self, id: ActionId) -> impl Iterator<Item = ActionId> {
        self.0.neighbors(id)
    }

    /// An action, and all that it waits for.
    pub fn with_ancestors(&self, id: ActionId) -> impl Iterator<Item = ActionId> {
        Dfs::new(Reversed(&self.0), id).iter(Reversed(&self.0))
    }

    /// An action, and all that waits for it.
    pub fn with_descendants(&self, id: ActionId) -> impl Iterator<Item = ActionId> {
        Dfs::new(&self.0, id).iter(&self.0)
    }

    /// A conversion, then the one that it starts from, and so on.
    pub fn chain(&self, id: ActionId) -> impl Iterator<Item = ActionId> {
        std::iter::successors(Some(id), |step| self.input(*step, Role::From))
    }
}
