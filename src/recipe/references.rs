//! Checks a recipe's `step://` locations: that each names something that can stand there, and that they form no cycle.

use super::cycles;
use super::description::{Producer, Recipe};
use super::error::{RecipeError, Result, Span};
use super::file_names;
use super::item::TomlTable;
use super::step::RecipeStep;
use crate::paths::model_stem;
use crate::source::Location;
use crate::suggest;

/// Where in a recipe a location stands.
#[derive(Clone, Copy)]
enum SourceUse {
    Model,
    PublishedFile,
    CommandInput,
    SampleData,
}

/// `step_table` is the whole of `[steps]`, which also has the steps that run for no model.
pub fn check(recipe: &Recipe, step_table: &TomlTable) -> Result<()> {
    let checker = ReferenceChecker { recipe, step_table };
    for model in &recipe.models {
        checker.check(&model.location, &model.span, SourceUse::Model)?;
    }
    for file in &recipe.files {
        checker.check(&file.location, &file.span, SourceUse::PublishedFile)?;
    }
    for input in recipe.command_inputs() {
        checker.check(&input.location, &input.span, SourceUse::CommandInput)?;
    }
    for step in &recipe.steps {
        for (location, span) in sample_files(step) {
            checker.check(&location, span, SourceUse::SampleData)?;
        }
    }
    WaitGraph::of(recipe).refuse_cycle()
}

fn sample_files(step: &RecipeStep) -> Vec<(Location, &Span)> {
    let mut files = Vec::new();
    for samples in step.samples() {
        if let Some(span) = &samples.span {
            files.extend(samples.files().into_iter().map(|file| (file, span)));
        }
    }
    files
}

struct ReferenceChecker<'a> {
    recipe: &'a Recipe,
    step_table: &'a TomlTable,
}

impl ReferenceChecker<'_> {
    fn check(&self, location: &Location, span: &Span, usage: SourceUse) -> Result<()> {
        let Location::Made { step: name, path } = location else {
            return Ok(());
        };
        if !self.step_table.contains(name) {
            let error = span.error(format!("unknown step `{name}`"));
            return Err(error.help(suggest::hint(name, self.step_table.keys())));
        }
        match (self.recipe.producer_of(location), usage) {
            // Which files an export makes is known only once it has run.
            (Some(Producer::Export(_)), _) => Ok(()),
            (_, SourceUse::PublishedFile) => {
                let error = span.error(format!("[files] cannot publish the result of `{name}`"));
                Err(error.help(format!("give the step `{name}` an `output`")))
            }
            (_, SourceUse::SampleData) => {
                let error = span.error(format!(
                    "the result of `{name}` is a model, not sample data"
                ));
                Err(error.help("only a command with `outputs` can make sample data"))
            }
            (None, _) => Err(self.no_such_result(name, path, span)),
            (Some(Producer::Step(_)), _) => Ok(()),
            (Some(Producer::Steps(_)), SourceUse::Model) => {
                let error =
                    span.error(format!("`{location}` is a folder, and a model is one file"));
                Err(error.help(self.list_results(name)))
            }
            (Some(Producer::Steps(steps)), SourceUse::CommandInput) => {
                self.check_file_names(&steps, span)
            }
        }
    }

    fn no_such_result(&self, name: &str, path: &str, span: &Span) -> RecipeError {
        if self.recipe.steps_named(name).is_empty() {
            let error = span.error(format!("`{name}` runs for no model"));
            return error.help("check its `models`, and those of the step that it starts from");
        }
        let message = match model_stem(path) {
            Some(model) if self.recipe.models.iter().any(|known| known.name == model) => {
                format!("`{name}` does not run for the model `{model}`")
            }
            Some(model) => format!("unknown model `{model}`"),
            None => format!("`{name}` makes no `{path}`: its results are named MODEL.onnx"),
        };
        span.error(message).help(self.list_results(name))
    }

    fn list_results(&self, name: &str) -> String {
        let results: Vec<String> = self
            .recipe
            .steps_named(name)
            .into_iter()
            .map(|step| format!("`step://{name}/{}.onnx`", self.recipe.model_name(step)))
            .collect();
        format!("the step makes {}", results.join(", "))
    }

    /// In a folder of results each model's name becomes a file's name, and any text can name a model.
    fn check_file_names(&self, steps: &[usize], span: &Span) -> Result<()> {
        for step in steps {
            let file_name = format!("{}.onnx", self.recipe.model_name(*step));
            if let Some(fault) = file_names::fault(&file_name, "folder of results") {
                return Err(span.error(fault).help("rename the model"));
            }
        }
        Ok(())
    }
}

/// What must be done before each export and step. The nodes are the exports, then the steps.
///
/// A step and its gate are one node, because whatever reads a result also waits for that result's gate.
struct WaitGraph<'a> {
    recipe: &'a Recipe,
    waits: Vec<Vec<Wait<'a>>>,
}

struct Wait<'a> {
    node: usize,
    /// The place in the recipe that causes it.
    span: &'a Span,
    help: Option<&'static str>,
}

impl<'a> WaitGraph<'a> {
    fn of(recipe: &'a Recipe) -> Self {
        let mut graph = Self {
            recipe,
            waits: Vec::new(),
        };
        for export in &recipe.exports {
            let mut waits = Vec::new();
            for input in &export.setup.inputs {
                waits.extend(graph.waits_to_read(&input.location, &input.span, None));
            }
            graph.waits.push(waits);
        }
        for step in &recipe.steps {
            let mut waits = graph.waits_of_step(step);
            // Its gate needs their results, though not their gates.
            for other in recipe.steps_judged_with(step) {
                waits.extend(graph.waits_of_step(&recipe.steps[other]));
            }
            graph.waits.push(waits);
        }
        graph
    }

    fn waits_of_step(&self, step: &'a RecipeStep) -> Vec<Wait<'a>> {
        let mut waits = Vec::new();
        if let (Some(from), Some(span)) = (step.from, &step.from_span) {
            waits.push(Wait {
                node: self.node_of_step(from),
                span,
                help: None,
            });
        } else {
            let model = &self.recipe.models[step.model];
            let help = "a step runs for every model unless its `models` names some";
            waits.extend(self.waits_to_read(&model.location, &model.span, Some(help)));
        }
        for input in step.setups().flat_map(|setup| &setup.inputs) {
            waits.extend(self.waits_to_read(&input.location, &input.span, None));
        }
        for (location, span) in sample_files(step) {
            let help = "a step's result can be read only after its calibration and its gate";
            waits.extend(self.waits_to_read(&location, span, Some(help)));
        }
        for parts in step.samples().filter_map(|samples| samples.parts.as_ref()) {
            for model in parts.models() {
                let help = "`parts` lists the models that go with the encoder";
                let location = &self.recipe.models[model].location;
                waits.extend(self.waits_to_read(location, &parts.span, Some(help)));
            }
        }
        waits
    }

    fn waits_to_read(
        &self,
        location: &Location,
        span: &'a Span,
        help: Option<&'static str>,
    ) -> Vec<Wait<'a>> {
        let nodes = match self.recipe.producer_of(location) {
            None => Vec::new(),
            Some(Producer::Export(export)) => vec![export],
            Some(Producer::Step(step)) => vec![self.node_of_step(step)],
            Some(Producer::Steps(steps)) => {
                steps.iter().map(|step| self.node_of_step(*step)).collect()
            }
        };
        nodes
            .into_iter()
            .map(|node| Wait { node, span, help })
            .collect()
    }

    fn node_of_step(&self, step: usize) -> usize {
        self.recipe.exports.len() + step
    }

    /// `None` for an export.
    fn step_at(&self, node: usize) -> Option<&'a RecipeStep> {
        let index = node.checked_sub(self.recipe.exports.len())?;
        Some(&self.recipe.steps[index])
    }

    fn refuse_cycle(&self) -> Result<()> {
        let waits_for: Vec<Vec<usize>> = self
            .waits
            .iter()
            .map(|waits| waits.iter().map(|wait| wait.node).collect())
            .collect();
        let Some(cycle) = cycles::find(&waits_for) else {
            return Ok(());
        };
        let mut causes = Vec::new();
        for (position, node) in cycle.iter().enumerate() {
            let next = cycle[(position + 1) % cycle.len()];
            let cause = self.waits[*node].iter().find(|wait| wait.node == next);
            causes.push(cause.expect("a cycle follows the graph's edges"));
        }
        let error = causes[0].span.error(cycles::describe(&self.names(&cycle)));
        let help = causes.iter().find_map(|cause| cause.help);
        Err(error.help(help.unwrap_or("each of these reads what the next one makes")))
    }

    /// A step's name alone says enough, unless the cycle passes through several models.
    fn names(&self, cycle: &[usize]) -> Vec<String> {
        let steps: Vec<&RecipeStep> = cycle
            .iter()
            .filter_map(|node| self.step_at(*node))
            .collect();
        let has_several_models = steps.iter().any(|step| step.model != steps[0].model);
        let mut names = Vec::new();
        for node in cycle {
            names.push(match self.step_at(*node) {
                Some(step) if has_several_models => self.recipe.target(step),
                Some(step) => step.name.clone(),
                None => self.recipe.exports[*node].name.clone(),
            });
        }
        names
    }
}
