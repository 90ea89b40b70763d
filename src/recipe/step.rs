//! The keys of one step, for one model.

use std::sync::LazyLock;

use serde_json::{Map, Value};

use super::commands::{COMMAND_OP, CommandSetup, INPUTS_KEY, MODEL_IN, MODEL_OUT};
use super::error::{Result, Span};
use super::gate::Gate;
use super::item::{Item, TomlEntry, TomlTable};
use super::model_parts::StepModel;
use super::output::{OUTPUT_KEYS, StepOutput};
use super::samples::{SampleNeeds, Samples};
use super::variables::Expanded;
use crate::ops::{Calibration, ConfiguredOp, Goal, OP_KINDS, OpKind};
use crate::suggest;
use crate::targets::Target;

/// The keys that a step may have whatever its op, besides `OUTPUT_KEYS`.
const COMMON_KEYS: &[&str] = &[
    "op",
    "from",
    "models",
    "for",
    "verify",
    "calibration",
    "target",
];

/// The keys of each of `OP_KINDS`. They come from JSON schemas, which are too slow to make for each step.
static OP_KEYS: LazyLock<Vec<Vec<String>>> =
    LazyLock::new(|| OP_KINDS.iter().map(OpKind::keys).collect());

pub struct RecipeStep {
    /// An index into the models.
    pub model: usize,
    pub name: String,
    /// An index into the steps, or `None` for the model itself.
    pub from: Option<usize>,
    pub op: ConfiguredOp,
    /// One entry for each form.
    pub calibration: Vec<Samples>,
    pub verify: Option<Gate>,
    /// Where the result must run.
    pub target: Option<Target>,
    pub output: Option<StepOutput>,
    pub setup: CommandSetup,
    /// Those of its keys that any step may have, with their variables filled in.
    pub common_keys: Map<String, Value>,
    /// The place of its `from` in the recipe.
    pub(super) from_span: Option<Span>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum SamplePurpose {
    Calibration,
    /// A gate's.
    HeldOut,
}

impl RecipeStep {
    /// Its calibration data, then its gate's.
    pub fn samples(&self) -> impl Iterator<Item = &Samples> {
        let gate_data = self.samples_for(SamplePurpose::HeldOut);
        self.calibration.iter().chain(gate_data)
    }

    pub fn samples_for(&self, purpose: SamplePurpose) -> &[Samples] {
        match (purpose, &self.verify) {
            (SamplePurpose::Calibration, _) => &self.calibration,
            (SamplePurpose::HeldOut, Some(gate)) => &gate.data,
            (SamplePurpose::HeldOut, None) => &[],
        }
    }

    /// Of its command, then of its gate's program.
    pub fn setups(&self) -> impl Iterator<Item = &CommandSetup> {
        let program = self.verify.as_ref().and_then(|gate| gate.program.as_ref());
        [&self.setup]
            .into_iter()
            .chain(program.map(|program| &program.setup))
    }

    /// The step's `target`, if that bears on the bytes of its result.
    pub fn target_of_op(&self) -> Option<Target> {
        self.target.filter(|target| self.op.op.adapts_to(*target))
    }

    /// Leaves `from` empty, since the indices of steps are known only once all are read.
    pub(super) fn read(
        name: &str,
        model: StepModel,
        keys: &Expanded,
        gate_include: Option<String>,
    ) -> Result<Self> {
        let step = &keys.item;
        let op_index = find_op(name, step)?;
        let kind = &OP_KINDS[op_index];
        let mut table = step.table()?.clone();
        check_keys(&table, kind.name, &OP_KEYS[op_index])?;

        let mut common_keys = Map::new();
        for TomlEntry { key, value } in table.entries() {
            if COMMON_KEYS.contains(&key.text()?) || OUTPUT_KEYS.contains(&key.text()?) {
                common_keys.insert(key.text()?.to_owned(), value.to_json());
            }
        }

        // What is left of the table after these is the op's own options.
        table.remove("op");
        let from = table.remove("from");
        let output = StepOutput::take(&mut table)?;
        let setup = CommandSetup::take(&mut table, &[MODEL_IN, MODEL_OUT], keys.include.clone())?;
        let calibration = table.remove("calibration");
        let verify = table.remove("verify");
        let target = table
            .remove("target")
            .as_ref()
            .map(read_target)
            .transpose()?;

        let options = Item::from_table(table, &step.span);
        let op = kind
            .configure(options.to_json())
            .map_err(|error| options.locate(error))?;
        let calibration = read_calibration(calibration, &op, model, name, step)?;
        let verify = match verify {
            Some(verify) => Gate::read(&verify, model, gate_include)?,
            None => None,
        };
        if op.op.goal() == Some(Goal::Gate) && !verify.as_ref().is_some_and(Gate::limits_errors) {
            let error = step.error(format!(
                "the step `{name}` has no gate for its budget to meet"
            ));
            return Err(error.help("give it a `verify` with `data` and a limit, such as `max_kl`"));
        }
        Ok(Self {
            model: model.index,
            name: name.to_owned(),
            from: None,
            target: target.or(op.op.default_target()),
            op,
            calibration,
            verify,
            common_keys,
            output,
            setup,
            from_span: from.map(|from| from.span),
        })
    }
}

/// The index of the step's op in `OP_KINDS`.
fn find_op(name: &str, step: &Item) -> Result<usize> {
    let table = step.table()?;
    let op_names: Vec<&str> = OP_KINDS.iter().map(|kind| kind.name).collect();
    let Some(op) = table.get("op") else {
        // The key may only be misspelt, and then that is the better error.
        let mut known = [COMMON_KEYS, OUTPUT_KEYS].concat();
        known.extend(OP_KEYS.iter().flatten().map(String::as_str));
        table.reject_unknown(&known, "a step")?;
        let error = step.error(format!("the step `{name}` has no `op`"));
        return Err(error.help(suggest::hint("", op_names)));
    };
    let op_name = op.text()?;
    let Some(index) = op_names.iter().position(|known| *known == op_name) else {
        let error = op.error(format!("unknown op `{op_name}`"));
        return Err(error.help(suggest::hint(op_name, op_names)));
    };
    Ok(index)
}

fn check_keys(table: &TomlTable, op_name: &str, op_keys: &[String]) -> Result<()> {
    // The step's own `models` and `for` are gone by now, so these came from inside its `for`.
    if let Some(nested) = table.get("models").or(table.get("for")) {
        return Err(nested.error("`models` and `for` belong to the step, not to one of its models"));
    }
    let mut known: Vec<&str> = op_keys.iter().map(String::as_str).collect();
    known.extend(COMMON_KEYS);
    known.extend(OUTPUT_KEYS);
    if op_name == COMMAND_OP {
        if let Some(outputs) = table.get("outputs") {
            let message = "`outputs` belongs to a step that says `op = \"command\"` for all models";
            return Err(outputs.error(message));
        }
        known.push(INPUTS_KEY);
    }
    table.reject_unknown(&known, &format!("a `{op_name}` step"))
}

fn read_target(item: &Item) -> Result<Target> {
    let text = item.text()?;
    let unknown = |help: String| item.error(format!("unknown `target` `{text}`")).help(help);
    text.parse().map_err(unknown)
}

fn read_calibration(
    data: Option<Item>,
    op: &ConfiguredOp,
    model: StepModel,
    name: &str,
    step: &Item,
) -> Result<Vec<Samples>> {
    match (data, op.op.calibration()) {
        (Some(data), Calibration::Unused) => {
            let op_name = op.kind.name;
            Err(data.error(format!(
                "this `{op_name}` step has no use for `calibration`"
            )))
        }
        (Some(data), _) => Samples::read_all(&data, model, SampleNeeds::default()),
        (None, Calibration::Required) => {
            let error = step.error(format!("the step `{name}` needs `calibration`"));
            Err(error.help(
                "name a .npz file of sample inputs, a folder of them, or a table with `images`, `audio`, `lines`, `text` or `generate`",
            ))
        }
        (None, _) => Ok(Vec::new()),
    }
}
