//! The `[steps]` table: which models each step runs for, and with which keys.

use super::commands::{self, Export};
use super::error::{Result, Span};
use super::item::{Item, TomlEntry, TomlTable};
use super::model_parts::StepModel;
use super::named_source::{NamedSource, model_index};
use super::step::RecipeStep;
use super::step_order::{self, UnlinkedStep};
use super::variables::{Expanded, StepVariable, StepVariables, Variables};

pub struct StepList {
    /// One entry for each step and model. A step comes after the one that it starts from.
    pub steps: Vec<RecipeStep>,
    pub exports: Vec<Export>,
}

pub fn read_steps(
    table: &TomlTable,
    models: &[NamedSource],
    variables: &Variables,
) -> Result<StepList> {
    let mut unlinked = Vec::new();
    let mut exports = Vec::new();
    for TomlEntry { key, value } in table.entries() {
        let name = key.text()?;
        if name.is_empty() || name.contains(':') {
            return Err(key.error("a step needs a name without `:`, which targets use"));
        }
        let keys = value.table()?.clone();
        let reader = StepReader {
            name,
            span: &key.span,
            models,
            variables,
        };
        if Export::is_stated_by(&keys) {
            exports.push(reader.read_export(keys)?);
        } else {
            unlinked.extend(reader.read_for_each_model(keys)?);
        }
    }
    refuse_exports_in_from(&unlinked, &exports)?;
    let steps = step_order::link(unlinked, table, models)?;
    Ok(StepList { steps, exports })
}

/// Reads one entry of `[steps]`.
struct StepReader<'a> {
    name: &'a str,
    /// The place of the name, at which errors about the whole step point.
    span: &'a Span,
    models: &'a [NamedSource],
    variables: &'a Variables,
}

/// The models that a step runs for.
struct ModelChoice {
    indices: Vec<usize>,
    /// The git include that had a say in the step's `models`.
    include: Option<String>,
}

impl StepReader<'_> {
    fn read_export(&self, keys: TomlTable) -> Result<Export> {
        let step = Item::from_table(keys, self.span);
        Export::read(self.name, self.expand(&step, None)?)
    }

    fn read_for_each_model(&self, mut shared_keys: TomlTable) -> Result<Vec<UnlinkedStep>> {
        let keys_by_model = shared_keys.table("for")?;
        shared_keys.remove("for");
        for TomlEntry { key, .. } in keys_by_model.entries() {
            model_index(self.models, key)?;
        }
        let model_list = shared_keys.remove("models");
        let choice = self.choose_models(model_list.as_ref())?;

        let mut steps = Vec::new();
        for index in choice.indices {
            let model = &self.models[index];
            let mut keys = shared_keys.clone();
            keys.merge(keys_by_model.table(&model.name)?);
            let gate_include = self.include_of_gate(&keys, model)?;
            let mut expanded = self.expand_for_model(keys, model)?;
            if expanded.include.is_none() {
                expanded.include = choice.include.clone();
            }
            let model = StepModel {
                all: self.models,
                index,
            };
            steps.push(UnlinkedStep {
                step: RecipeStep::read(self.name, model, &expanded, gate_include)?,
                from: expanded.item.table()?.get("from").cloned(),
                names_its_models: model_list.is_some(),
            });
        }
        Ok(steps)
    }

    /// `list` is the step's `models`. Without one, the step is for all models.
    fn choose_models(&self, list: Option<&Item>) -> Result<ModelChoice> {
        let Some(list) = list else {
            return Ok(ModelChoice {
                indices: (0..self.models.len()).collect(),
                include: None,
            });
        };
        let list = self
            .variables
            .expand_in_step(list, StepVariables::default())?;
        let mut indices = Vec::new();
        for name in list.item.array()? {
            indices.push(model_index(self.models, name)?);
        }
        indices.sort_unstable();
        indices.dedup();
        Ok(ModelChoice {
            indices,
            include: list.include,
        })
    }

    /// The git include that has a say in the step's gate. It may have written the step and not the gate.
    fn include_of_gate(&self, keys: &TomlTable, model: &NamedSource) -> Result<Option<String>> {
        let mut only_gate = TomlTable::default();
        for TomlEntry { key, value } in keys.entries() {
            if key.text()? == "verify" {
                only_gate.insert(key.clone(), value.clone())?;
            }
        }
        // The step's own place counts in expanding, so the gate's stands in for it.
        let Some(gate) = keys.get("verify") else {
            return Ok(None);
        };
        let reader = StepReader {
            span: &gate.span,
            ..*self
        };
        Ok(reader.expand_for_model(only_gate, model)?.include)
    }

    fn expand_for_model(&self, keys: TomlTable, model: &NamedSource) -> Result<Expanded> {
        let step = Item::from_table(keys, self.span);
        let name = StepVariable {
            text: &model.name,
            span: &model.span,
        };
        let mut expanded = self.expand(&step, Some(name))?;

        // An include that names the model has a say wherever the command has `{model}`. Expanding the step with
        // another name shows whether it has, also through other variables.
        let model_include = &model.span.document.include;
        if expanded.include.is_none() && model_include.is_some() {
            let with_other_name = self.expand(&step, Some(StepVariable { text: "", ..name }))?;
            if commands::differ_in_what_runs(&expanded.item, &with_other_name.item) {
                expanded.include = model_include.clone();
            }
        }
        Ok(expanded)
    }

    fn expand(&self, step: &Item, model: Option<StepVariable>) -> Result<Expanded> {
        let step_variables = StepVariables {
            model,
            step: Some(StepVariable {
                text: self.name,
                span: self.span,
            }),
        };
        self.variables.expand_in_step(step, step_variables)
    }
}

fn refuse_exports_in_from(steps: &[UnlinkedStep], exports: &[Export]) -> Result<()> {
    for from in steps.iter().filter_map(|step| step.from.as_ref()) {
        let name = from.text()?;
        if exports.iter().any(|export| export.name == name) {
            let error =
                from.error("a command with `outputs` makes files, and no step starts from it");
            return Err(error.help(format!(
                "name one of its files in [models], as in `model = \"step://{name}/model.onnx\"`"
            )));
        }
    }
    Ok(())
}
