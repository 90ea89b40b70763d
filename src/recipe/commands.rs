//! What a command step reads, and the steps whose outputs other parts of a recipe name as `step://`.

use std::collections::BTreeSet;

use super::item::{Item, Table};
use super::{NamedSource, Recipe, Result, Span, output};
use crate::ops::{Command, ConfiguredOp};
use crate::source::Location;
use crate::suggest;

pub const OP: &str = "command";
pub const KEY: &str = "inputs";
/// The keys that decide what runs.
pub const DECIDING: [&str; 4] = ["run", "env", "pass_env", KEY];
/// The names in the scratch folder of a command that runs for each model.
pub const MODEL_IN: &str = "input.onnx";
pub const MODEL_OUT: &str = "output.onnx";

const HELP: &str = "give a name such as `export/model.onnx`";

#[derive(Default)]
pub struct CommandSetup {
    /// Files and folders, by their names in the scratch folder.
    pub inputs: Vec<NamedSource>,
    /// A git include that has a say in the command, which then needs the user's consent.
    pub include: Option<String>,
}

/// A command that runs once, before any model is read.
pub struct Export {
    pub name: String,
    pub op: ConfiguredOp,
    pub command: Command,
    pub setup: CommandSetup,
    pub span: Span,
}

impl CommandSetup {
    /// Takes its key out of a step's table.
    pub(super) fn take(table: &mut Table, include: Option<String>) -> Result<Self> {
        let mut inputs: Vec<NamedSource> = Vec::new();
        for (key, value) in table.table(KEY)?.entries() {
            let name = output::inner_name(key, "command's folder", HELP)?;
            let within =
                |outer: &str, inner: &str| format!("{inner}/").starts_with(&format!("{outer}/"));
            let own = [MODEL_IN, MODEL_OUT]
                .into_iter()
                .filter(|_| table.get("outputs").is_none());
            let mut others = inputs.iter().map(|input| input.name.as_str()).chain(own);
            if let Some(other) = others.find(|other| within(other, &name) || within(&name, other)) {
                return Err(key.span.error(format!(
                    "`{name}` would overwrite `{other}` in the command's folder"
                )));
            }
            drop(others);
            inputs.push(NamedSource {
                name,
                location: value.location()?,
                span: value.span.clone(),
            });
        }
        table.remove(KEY);
        Ok(Self { inputs, include })
    }
}

pub fn check_outputs(outputs: &Item) -> Result<()> {
    if outputs.array()?.is_empty() {
        return Err(outputs.span.error("`outputs` needs at least one file"));
    }
    outputs.array()?.iter().try_for_each(|item| {
        let pattern = output::inner_name(item, "command's folder", HELP)?;
        glob::Pattern::new(&pattern)
            .map(drop)
            .map_err(|error| item.span.error(format!("bad glob: {}", error.msg)))
    })
}

impl Recipe {
    /// The exports that make these files, and all that those read, each after its own inputs.
    pub fn exports_for<'a>(
        &self,
        locations: impl IntoIterator<Item = &'a Location>,
        named: &[usize],
    ) -> Vec<usize> {
        let mut order = Vec::new();
        let wanted = locations
            .into_iter()
            .filter_map(|location| self.export_of(location))
            .chain(named.iter().copied());
        // Cycles were refused when the recipe was read.
        BTreeSet::from_iter(wanted)
            .into_iter()
            .for_each(|export| _ = self.visit(export, &mut Vec::new(), &mut order));
        order
    }

    pub fn export_of(&self, location: &Location) -> Option<usize> {
        self.exports
            .iter()
            .position(|export| Some(export.name.as_str()) == location.step())
    }

    pub(super) fn check_exports(&self) -> Result<()> {
        for (location, span) in self.locations() {
            if let Some((step, span)) = location
                .step()
                .zip(span)
                .filter(|_| self.export_of(&location).is_none())
            {
                let hint =
                    suggest::hint(step, self.exports.iter().map(|export| export.name.as_str()));
                return Err(span
                    .error(format!("`{step}` is not a command step with `outputs`"))
                    .help(hint));
            }
        }
        let mut order = Vec::new();
        (0..self.exports.len())
            .try_for_each(|export| self.visit(export, &mut Vec::new(), &mut order))
    }

    fn visit(&self, export: usize, open: &mut Vec<usize>, order: &mut Vec<usize>) -> Result<()> {
        if let Some(first) = open.iter().position(|other| *other == export) {
            let names = open[first..]
                .iter()
                .chain([&export])
                .map(|index| self.exports[*index].name.as_str());
            return Err(self.exports[export].span.error(format!(
                "steps form a cycle: {}",
                Vec::from_iter(names).join(" -> ")
            )));
        }
        if !order.contains(&export) {
            open.push(export);
            let mut inputs = self.exports[export]
                .setup
                .inputs
                .iter()
                .filter_map(|input| self.export_of(&input.location));
            inputs.try_for_each(|input| self.visit(input, open, order))?;
            order.extend(open.pop());
        }
        Ok(())
    }
}
