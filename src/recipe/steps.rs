//! Turns the `[steps]` table into one configured step for each model, in an order that can run.

use std::collections::HashMap;

use petgraph::algo::{kosaraju_scc, toposort};
use petgraph::graph::{DiGraph, NodeIndex};

use super::item::{Item, Table, Value};
use super::template::Variables;
use super::{
    CommandSetup, Export, Gate, NamedSource, RecipeError, RecipeStep, Result, Samples, StepOutput,
    commands, output,
};
use crate::ops::{Calibration, Goal, OP_KINDS, OpKind};
use crate::suggest;

const KEYS: &[&str] = &["op", "from", "models", "for", "verify", "calibration"];

/// One step for one model, before it is linked to the step that it starts from.
struct Draft {
    step: RecipeStep,
    from: Option<Item>,
    /// Whether `models` names this model. If not, the step runs only where its input does.
    is_named: bool,
}

pub fn resolve(
    table: &Table,
    models: &[NamedSource],
    variables: &Variables,
) -> Result<(Vec<RecipeStep>, Vec<Export>)> {
    let known_keys: Vec<Vec<String>> = OP_KINDS.iter().map(OpKind::keys).collect();
    let (mut drafts, mut exports) = (Vec::new(), Vec::new());
    for (key, item) in table.entries() {
        let name = key.text()?;
        if name.is_empty() || name.contains(':') {
            return Err(key
                .span
                .error("a step needs a name without `:`, which targets use"));
        }
        let mut shared = item.table()?.clone();
        if shared.get("outputs").is_some()
            && shared
                .get("op")
                .is_some_and(|op| op.to_json() == commands::OP)
        {
            let (item, include) = variables.trace(
                &Item {
                    span: key.span.clone(),
                    ..item.clone()
                },
                &[("step", name)],
            )?;
            exports.push(export(&item, name, include)?);
            continue;
        }
        let (named, overrides) = (shared.remove("models"), shared.remove("for"));
        let overrides = overrides
            .as_ref()
            .map(Item::table)
            .transpose()?
            .cloned()
            .unwrap_or_default();
        overrides
            .entries()
            .try_for_each(|(model, _)| model_index(model, models).map(drop))?;
        let chosen_by = named
            .as_ref()
            .and_then(|list| variables.trace(list, &[]).ok()?.1);
        let named = named.map(|list| {
            variables
                .expand(&list, &[])?
                .array()?
                .iter()
                .map(|model| model_index(model, models))
                .collect()
        });
        let named: Option<Vec<usize>> = named.transpose()?;
        for (model, input) in models
            .iter()
            .enumerate()
            .filter(|(model, _)| named.as_ref().is_none_or(|named| named.contains(model)))
        {
            let mut keys = shared.clone();
            keys.merge(overrides.table(&input.name)?);
            let item = Item {
                value: Value::Table(keys),
                span: key.span.clone(),
            };
            let for_model = |model| variables.trace(&item, &[("model", model), ("step", name)]);
            let (item, mut include) = for_model(&input.name)?;
            // An include that names the model has a say wherever the command has `{model}`.
            if include.is_none() && input.span.document.include.is_some() {
                let [own, other] = [item.to_json(), for_model("")?.0.to_json()];
                include = input
                    .span
                    .document
                    .include
                    .clone()
                    .filter(|_| commands::DECIDING.iter().any(|key| own[key] != other[key]));
            }
            let include = include.or(chosen_by.clone());
            let (step, from) = configure(&item, model, name, &known_keys, include)?;
            drafts.push(Draft {
                step,
                from,
                is_named: named.is_some(),
            });
        }
    }
    let is_export = |from: &&Item| exports.iter().any(|export| from.to_json() == export.name);
    if let Some(from) = drafts
        .iter()
        .filter_map(|draft| draft.from.as_ref())
        .find(is_export)
    {
        let help = format!(
            "name one of its files in [models], as in `model = \"step://{}/model.onnx\"`",
            from.text()?
        );
        return Err(from
            .span
            .error("a command with `outputs` makes files, and no step starts from it")
            .help(help));
    }
    Ok((link(drafts, table, models)?, exports))
}

fn export(item: &Item, name: &str, include: Option<String>) -> Result<Export> {
    let mut table = item.table()?.clone();
    let kind = OpKind::named(commands::OP).expect("the op is registered");
    let keys = kind.keys();
    let known: Vec<&str> = keys
        .iter()
        .map(String::as_str)
        .chain(["op", commands::KEY])
        .collect();
    table.reject_unknown(&known, "a `command` step with `outputs`")?;
    table
        .get("outputs")
        .map_or(Ok(()), commands::check_outputs)?;
    let setup = CommandSetup::take(&mut table, include)?;
    let options = Item {
        value: Value::Table(table),
        span: item.span.clone(),
    };
    let op = kind
        .configure(options.to_json())
        .map_err(|error| options.locate(error))?;
    Ok(Export {
        name: name.to_owned(),
        op,
        command: options.deserialize()?,
        setup,
        span: item.span.clone(),
    })
}

fn model_index(item: &Item, models: &[NamedSource]) -> Result<usize> {
    let name = item.text()?;
    models
        .iter()
        .position(|model| model.name == name)
        .ok_or_else(|| {
            item.span
                .error(format!("unknown model `{name}`"))
                .help(suggest::hint(
                    name,
                    models.iter().map(|model| model.name.as_str()),
                ))
        })
}

fn configure(
    item: &Item,
    model: usize,
    name: &str,
    known_keys: &[Vec<String>],
    include: Option<String>,
) -> Result<(RecipeStep, Option<Item>)> {
    let mut table = item.table()?.clone();
    let op_names = || OP_KINDS.iter().map(|kind| kind.name);
    let Some(op) = table.remove("op") else {
        let all: Vec<&str> = [KEYS, output::KEYS]
            .concat()
            .into_iter()
            .chain(known_keys.iter().flatten().map(String::as_str))
            .collect();
        table.reject_unknown(&all, "a step")?;
        return Err(item
            .span
            .error(format!("the step `{name}` has no `op`"))
            .help(suggest::hint("", op_names())));
    };
    let op_name = op.text()?;
    let unknown = || {
        op.span
            .error(format!("unknown op `{op_name}`"))
            .help(suggest::hint(op_name, op_names()))
    };
    let index = op_names()
        .position(|known| known == op_name)
        .ok_or_else(unknown)?;
    if let Some(nested) = table.get("models").or(table.get("for")) {
        return Err(nested
            .span
            .error("`models` and `for` belong to the step, not to one of its models"));
    }
    let mut known: Vec<&str> = known_keys[index]
        .iter()
        .map(String::as_str)
        .chain([KEYS, output::KEYS].concat())
        .collect();
    known.extend((op_name == commands::OP).then_some(commands::KEY));
    if let Some(outputs) = table.get("outputs").filter(|_| op_name == commands::OP) {
        return Err(outputs
            .span
            .error("`outputs` belongs to a step that says `op = \"command\"` for all models"));
    }
    table.reject_unknown(&known, &format!("a `{op_name}` step"))?;

    let (from, output) = (table.remove("from"), StepOutput::take(&mut table)?);
    let setup = CommandSetup::take(&mut table, include)?;
    let (calibration, verify) = (table.remove("calibration"), table.remove("verify"));
    let options = Item {
        value: Value::Table(table),
        span: item.span.clone(),
    };
    let op = OP_KINDS[index]
        .configure(options.to_json())
        .map_err(|error| options.locate(error))?;
    match (op.op.calibration(), &calibration) {
        (Calibration::Unused, Some(data)) => {
            return Err(data.span.error(format!(
                "this `{op_name}` step has no use for `calibration`"
            )));
        }
        (Calibration::Required, None) => {
            return Err(item
                .span
                .error(format!("the step `{name}` needs `calibration`"))
                .help("name a .npz file of sample inputs, a folder of them, or `{ text = ..., tokenizer = ... }`"));
        }
        _ => {}
    }
    let calibration = calibration.as_ref().map(Samples::resolve).transpose()?;
    let verify = verify.as_ref().map(Gate::resolve).transpose()?.flatten();
    if op.op.goal() == Some(Goal::Gate) && !verify.as_ref().is_some_and(Gate::has_limit) {
        let error = item.span.error(format!(
            "the step `{name}` has no gate for its budget to meet"
        ));
        return Err(error.help("give it a `verify` with `data` and a limit, such as `max_kl`"));
    }
    Ok((
        RecipeStep {
            model,
            name: name.to_owned(),
            from: None,
            op,
            calibration,
            verify,
            output,
            setup,
        },
        from,
    ))
}

fn link(drafts: Vec<Draft>, table: &Table, models: &[NamedSource]) -> Result<Vec<RecipeStep>> {
    let by_name: HashMap<(usize, &str), usize> = drafts
        .iter()
        .enumerate()
        .map(|(i, d)| ((d.step.model, d.step.name.as_str()), i))
        .collect();
    let mut graph = DiGraph::<(), ()>::new();
    let mut parents = Vec::new();
    drafts.iter().for_each(|_| _ = graph.add_node(()));
    for (index, draft) in drafts.iter().enumerate() {
        let parent = draft.from.as_ref().map(|from| {
            let name = from.text()?;
            let unknown = || {
                from.span
                    .error(format!("unknown step `{name}`"))
                    .help(suggest::hint(name, table.keys()))
            };
            table
                .get(name)
                .ok_or_else(unknown)
                .map(|_| by_name.get(&(draft.step.model, name)).copied())
        });
        let parent = parent.transpose()?;
        parent.flatten().iter().for_each(|parent| {
            _ = graph.add_edge(NodeIndex::new(*parent), NodeIndex::new(index), ())
        });
        parents.push(parent);
    }
    if toposort(&graph, None).is_err() {
        return Err(cycle(&graph, &drafts, &parents));
    }

    // Keeps the written order, but for pulling a step's input ahead of it.
    let mut drafts: Vec<Option<Draft>> = drafts.into_iter().map(Some).collect();
    let (mut steps, mut placed) = (Vec::new(), vec![None; drafts.len()]);
    for last in 0..drafts.len() {
        let chain = std::iter::successors(Some(last), |index| parents[*index].flatten())
            .take_while(|index| drafts[*index].is_some());
        for index in chain.collect::<Vec<usize>>().into_iter().rev() {
            let Some(Draft {
                mut step,
                from,
                is_named,
            }) = drafts[index].take()
            else {
                continue;
            };
            step.from = parents[index].flatten().and_then(|parent| placed[parent]);
            match from.filter(|_| step.from.is_none()) {
                Some(from) if is_named => {
                    return Err(from.span.error(format!(
                        "`{}` does not run for the model `{}`",
                        from.text()?,
                        models[step.model].name
                    )));
                }
                Some(_) => {}
                None => {
                    placed[index] = Some(steps.len());
                    steps.push(step);
                }
            }
        }
    }
    Ok(steps)
}

fn cycle(
    graph: &DiGraph<(), ()>,
    drafts: &[Draft],
    parents: &[Option<Option<usize>>],
) -> RecipeError {
    let is_cycle =
        |members: &Vec<NodeIndex>| members.len() > 1 || graph.contains_edge(members[0], members[0]);
    let members = kosaraju_scc(graph)
        .into_iter()
        .find(is_cycle)
        .unwrap_or_default();
    let first = members.iter().min().map_or(0, |node| node.index());
    let around = std::iter::successors(Some(first), |index| parents[*index].flatten())
        .take(members.len() + 1);
    let message = format!(
        "steps form a cycle: {}",
        around
            .map(|index| drafts[index].step.name.as_str())
            .collect::<Vec<_>>()
            .join(" -> ")
    );
    drafts[first].from.as_ref().map_or_else(
        || RecipeError::plain(&message),
        |from| from.span.error(&message),
    )
}
