//! The keys that only `command` steps have, and the commands with `outputs`.

use super::error::{Result, Span};
use super::file_names;
use super::item::{Item, TomlEntry, TomlTable};
use super::named_source::NamedSource;
use super::variables::Expanded;
use crate::ops::{Command, ConfiguredOp, OpKind};

pub const COMMAND_OP: &str = "command";
pub const INPUTS_KEY: &str = "inputs";
/// The names in the scratch folder of a command that runs for each model.
pub const MODEL_IN: &str = "input.onnx";
pub const MODEL_OUT: &str = "output.onnx";
/// The names in the scratch folder of a gate's program.
pub const GATE_SOURCE: &str = "fp32.onnx";
pub const GATE_RESULT: &str = "result.onnx";
/// The keys that decide what runs.
pub const PROGRAM_KEYS: [&str; 4] = ["run", "env", "pass_env", INPUTS_KEY];

#[derive(Clone, Default)]
pub struct CommandSetup {
    /// Files and folders, by their names in the scratch folder.
    pub inputs: Vec<NamedSource>,
    /// A git include that has a say in the command, which then needs the user's consent.
    pub include: Option<String>,
}

/// A command with `outputs`. It runs once, rather than for each model.
pub struct Export {
    pub name: String,
    pub op: ConfiguredOp,
    pub command: Command,
    pub setup: CommandSetup,
}

/// A gate's `run`: the user's own judge of a result.
#[derive(Clone)]
pub struct GateProgram {
    pub op: ConfiguredOp,
    pub setup: CommandSetup,
}

impl GateProgram {
    /// Takes its keys out of a gate's table. `None` if that has no `run`.
    pub(super) fn take(
        gate: &mut TomlTable,
        span: &Span,
        include: Option<String>,
    ) -> Result<Option<Self>> {
        let mut table = TomlTable::default();
        for TomlEntry { key, value } in gate.entries() {
            let name = key.text()?;
            if PROGRAM_KEYS.contains(&name) {
                if !gate.contains("run") {
                    return Err(key.error(format!(
                        "a gate's `{name}` is for the program that its `run` names"
                    )));
                }
                table.insert(key.clone(), value.clone())?;
            }
        }
        if !gate.contains("run") {
            return Ok(None);
        }
        for key in PROGRAM_KEYS {
            gate.remove(key);
        }
        let setup = CommandSetup::take(&mut table, &[GATE_SOURCE, GATE_RESULT], include)?;
        let options = Item::from_table(table, span);
        let kind = OpKind::named(COMMAND_OP).expect("the op is registered");
        let op = kind
            .configure(options.to_json())
            .map_err(|error| options.locate(error))?;
        Ok(Some(Self { op, setup }))
    }
}

impl CommandSetup {
    /// Takes `inputs` out of a table. qbuild itself fills the files with `reserved_names`.
    pub(super) fn take(
        table: &mut TomlTable,
        reserved_names: &[&str],
        include: Option<String>,
    ) -> Result<Self> {
        let mut inputs: Vec<NamedSource> = Vec::new();
        for TomlEntry { key, value } in table.table(INPUTS_KEY)?.entries() {
            let name = file_names::in_command_folder(key)?;
            let earlier_names = inputs.iter().map(|input| input.name.as_str());
            for other in earlier_names.chain(reserved_names.iter().copied()) {
                if is_at_or_under(&name, other) || is_at_or_under(other, &name) {
                    return Err(key.error(format!(
                        "`{name}` would overwrite `{other}` in the command's folder"
                    )));
                }
            }
            inputs.push(NamedSource::read(name, value)?);
        }
        table.remove(INPUTS_KEY);
        Ok(Self { inputs, include })
    }
}

impl Export {
    pub(super) fn is_stated_by(step: &TomlTable) -> bool {
        let is_command = step.get("op").is_some_and(|op| op.to_json() == COMMAND_OP);
        is_command && step.contains("outputs")
    }

    pub(super) fn read(name: &str, step: Expanded) -> Result<Self> {
        let mut table = step.item.table()?.clone();
        let kind = OpKind::named(COMMAND_OP).expect("the op is registered");
        let op_keys = kind.keys();
        let mut known: Vec<&str> = op_keys.iter().map(String::as_str).collect();
        known.extend(["op", INPUTS_KEY]);
        table.reject_unknown(&known, "a `command` step with `outputs`")?;
        if let Some(outputs) = table.get("outputs") {
            check_outputs(outputs)?;
        }
        let setup = CommandSetup::take(&mut table, &[], step.include)?;

        let options = Item::from_table(table, &step.item.span);
        let op = kind
            .configure(options.to_json())
            .map_err(|error| options.locate(error))?;
        Ok(Self {
            name: name.to_owned(),
            op,
            command: options.deserialize()?,
            setup,
        })
    }
}

/// Whether two versions of a step differ in a key that decides what runs.
pub fn differ_in_what_runs(first: &Item, second: &Item) -> bool {
    let first = first.to_json();
    let second = second.to_json();
    PROGRAM_KEYS
        .iter()
        .any(|key| first[key] != second[key] || first["verify"][key] != second["verify"][key])
}

fn is_at_or_under(path: &str, folder: &str) -> bool {
    format!("{path}/").starts_with(&format!("{folder}/"))
}

fn check_outputs(outputs: &Item) -> Result<()> {
    let patterns = outputs.array()?;
    if patterns.is_empty() {
        return Err(outputs.error("`outputs` needs at least one file"));
    }
    for pattern in patterns {
        if let Err(error) = glob::Pattern::new(&file_names::in_command_folder(pattern)?) {
            return Err(pattern.error(format!("bad glob: {}", error.msg)));
        }
    }
    Ok(())
}
