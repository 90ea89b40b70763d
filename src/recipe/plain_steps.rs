//! Spells what a search chose as steps of a recipe.

use serde_json::{Map, Value};

use super::description::Recipe;
use super::step::RecipeStep;
use crate::ops::PlainStep;
use crate::spelling;

impl Recipe {
    /// The tables that can stand in the place of `step`. The last takes over its name, its output and its gate.
    pub fn spell_plain_steps(&self, step: &RecipeStep, plain_steps: &[PlainStep]) -> String {
        let model = &self.models[step.model].name;
        let same_name = self.steps.iter().filter(|other| other.name == step.name);
        let last_name = match same_name.count() {
            1 => step.name.clone(),
            _ => self.free_step_name(format!("{}-{}", step.name, model.replace(':', "_"))),
        };
        let mut common_keys = step.common_keys.clone();
        common_keys.shift_remove("op");
        let calibration = common_keys.shift_remove("calibration");
        let mut from = common_keys.shift_remove("from");

        let mut tables = Vec::new();
        for (index, plain) in plain_steps.iter().enumerate() {
            let is_last = index + 1 == plain_steps.len();
            let name = if is_last {
                last_name.clone()
            } else {
                self.free_step_name(format!("{last_name}-{}", plain.op))
            };
            let mut keys = Map::new();
            let mut set = |key: &str, value: Option<Value>| {
                keys.extend(value.map(|value| (key.to_owned(), value)))
            };
            set("op", Some(plain.op.clone().into()));
            set("from", from.replace(name.clone().into()));
            set(
                "models",
                (self.models.len() > 1).then(|| [model.clone()].into()),
            );
            set(
                "calibration",
                calibration.clone().filter(|_| plain.needs_calibration),
            );
            set(
                "target",
                step.target
                    .filter(|_| is_last || plain.needs_target)
                    .map(|target| target.to_string().into()),
            );
            keys.extend(plain.options.clone());
            if is_last {
                keys.extend(common_keys.clone());
            }
            tables.push(format!(
                "[steps.{}]\n{}",
                spelling::key(&name),
                spelling::lines(&keys)
            ));
        }
        if last_name != step.name {
            tables.push(self.advice_for_readers(step, &last_name));
        }
        tables.retain(|table| !table.is_empty());
        tables.join("\n")
    }

    /// Comments that tell the steps which start from `step` its new name.
    fn advice_for_readers(&self, step: &RecipeStep, new_name: &str) -> String {
        let model = spelling::key(&self.models[step.model].name);
        let mut comments = String::new();
        for reader in &self.steps {
            let from = reader.common_keys.get("from").and_then(Value::as_str);
            if reader.model == step.model && from == Some(&step.name) {
                comments += &format!(
                    "# In [steps.{}], put: for.{model}.from = {}\n",
                    spelling::key(&reader.name),
                    spelling::literal(new_name)
                );
            }
        }
        comments
    }

    fn free_step_name(&self, mut name: String) -> String {
        while self.steps.iter().any(|step| step.name == name) {
            name.push('_');
        }
        name
    }
}
