//! Links each step to the one that its `from` names, and puts it after that one.

use std::collections::HashMap;

use super::cycles;
use super::error::{RecipeError, Result};
use super::item::{Item, TomlTable};
use super::named_source::NamedSource;
use super::step::RecipeStep;
use crate::suggest;

/// One step for one model, whose `from` is still a name.
pub struct UnlinkedStep {
    pub step: RecipeStep,
    pub from: Option<Item>,
    /// Whether the step has `models`. If not, it runs only for the models that its `from` runs for.
    pub names_its_models: bool,
}

/// What a step starts from.
#[derive(Clone, Copy)]
enum StepStart {
    Model,
    /// An index into the unlinked steps.
    Step(usize),
    /// A step whose `models` leave this model out.
    StepForOtherModels,
}

/// `table` is the whole of `[steps]`.
pub fn link(
    mut unlinked: Vec<UnlinkedStep>,
    table: &TomlTable,
    models: &[NamedSource],
) -> Result<Vec<RecipeStep>> {
    let starts = find_starts(&unlinked, table)?;
    refuse_cycle(&unlinked, &starts)?;

    // Each step's index in the result. A step with nothing to start from gets none, nor do those that start from it.
    let mut final_indices: Vec<Option<usize>> = vec![None; unlinked.len()];
    let mut kept = 0;
    for index in parents_first(&starts) {
        let current = &mut unlinked[index];
        if let StepStart::Step(parent) = starts[index] {
            current.step.from = final_indices[parent];
        }
        if let Some(from) = &current.from
            && current.step.from.is_none()
        {
            if current.names_its_models {
                return Err(from.error(format!(
                    "`{}` does not run for the model `{}`",
                    from.text()?,
                    models[current.step.model].name
                )));
            }
            continue;
        }
        final_indices[index] = Some(kept);
        kept += 1;
    }

    let mut numbered = Vec::new();
    for (current, final_index) in unlinked.into_iter().zip(final_indices) {
        if let Some(final_index) = final_index {
            numbered.push((final_index, current.step));
        }
    }
    numbered.sort_by_key(|(final_index, _)| *final_index);
    Ok(numbered.into_iter().map(|(_, step)| step).collect())
}

fn find_starts(unlinked: &[UnlinkedStep], table: &TomlTable) -> Result<Vec<StepStart>> {
    let mut by_model_and_name = HashMap::new();
    for (index, UnlinkedStep { step, .. }) in unlinked.iter().enumerate() {
        by_model_and_name.insert((step.model, step.name.as_str()), index);
    }
    let mut starts = Vec::new();
    for UnlinkedStep { step, from, .. } in unlinked {
        let Some(from) = from else {
            starts.push(StepStart::Model);
            continue;
        };
        let name = from.text()?;
        if !table.contains(name) {
            let error = from.error(format!("unknown step `{name}`"));
            return Err(error.help(suggest::hint(name, table.keys())));
        }
        starts.push(match by_model_and_name.get(&(step.model, name)) {
            Some(parent) => StepStart::Step(*parent),
            None => StepStart::StepForOtherModels,
        });
    }
    Ok(starts)
}

fn refuse_cycle(unlinked: &[UnlinkedStep], starts: &[StepStart]) -> Result<()> {
    let mut waits_for = Vec::new();
    for start in starts {
        waits_for.push(match start {
            StepStart::Step(parent) => vec![*parent],
            StepStart::Model | StepStart::StepForOtherModels => Vec::new(),
        });
    }
    let Some(cycle) = cycles::find(&waits_for) else {
        return Ok(());
    };
    let names: Vec<String> = cycle
        .iter()
        .map(|index| unlinked[*index].step.name.clone())
        .collect();
    let message = cycles::describe(&names);
    Err(match &unlinked[cycle[0]].from {
        Some(from) => from.error(message),
        None => RecipeError::plain(message),
    })
}

/// The written order, except that the steps that a step starts from are pulled ahead of it.
fn parents_first(starts: &[StepStart]) -> Vec<usize> {
    let mut order = Vec::new();
    let mut is_placed = vec![false; starts.len()];
    for last in 0..starts.len() {
        let mut chain = Vec::new();
        let mut next = StepStart::Step(last);
        while let StepStart::Step(index) = next
            && !is_placed[index]
        {
            is_placed[index] = true;
            chain.push(index);
            next = starts[index];
        }
        order.extend(chain.into_iter().rev());
    }
    order
}
