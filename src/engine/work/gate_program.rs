//! Lets the user's own program judge a result.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::command_dir::{CommandFiles, attempt_command, command_input_digests, require_consent};
use super::key::StepKey;
use crate::digest::Digest;
use crate::engine::events::Event;
use crate::engine::session::Session;
use crate::recipe::GateProgram;
use crate::reports::ProgramVerdict;
use crate::store::RecordKind;

/// Only a pass is kept: a program may fail for a reason that is none of its inputs.
#[derive(Serialize, Deserialize)]
struct Pass {
    report: Option<Map<String, Value>>,
}

/// `files` are its `inputs` and the two models.
pub fn ask_program(
    session: &Session,
    program: &GateProgram,
    files: &CommandFiles,
    label: &str,
) -> Result<ProgramVerdict> {
    let command = program.op.op.command().context("the gate has no program")?;
    let step_key = StepKey::new(&program.op, command_input_digests(session, files)?);
    let key = Digest::of_json(&("gate program", step_key))?;
    let task = format!("the gate of {label}");
    let cached = |pass: Pass| ProgramVerdict {
        passed: true,
        report: pass.report,
        ending: String::new(),
        is_cached: true,
    };
    if let Some(found) = session.find_shared(RecordKind::Measurements, key, &task) {
        return Ok(cached(found.record));
    }
    require_consent(session, &task, &program.op, &program.setup)?;
    let _lock = session.lock(key, &task)?;
    if let Some(pass) = session.find_local(RecordKind::Measurements, key) {
        return Ok(cached(pass));
    }

    session.observer.notify(Event::Measuring { task: label });
    let _activity = session.activity(task.clone());
    let ending = attempt_command(session, command, files, &task)?;
    let report = last_json_object(&ending.stdout);
    if ending.status.success() {
        let pass = Pass {
            report: report.clone(),
        };
        session.keep(RecordKind::Measurements, key, &pass)?;
        session.upload_later(RecordKind::Measurements, key, &task);
    }
    Ok(ProgramVerdict {
        passed: ending.status.success(),
        report,
        ending: ending.description,
        is_cached: false,
    })
}

/// It must start a line, and may take several. Programs log around it.
fn last_json_object(stdout: &str) -> Option<Map<String, Value>> {
    let mut last = None;
    let mut rest = stdout;
    while !rest.is_empty() {
        let mut objects =
            serde_json::Deserializer::from_str(rest).into_iter::<Map<String, Value>>();
        if rest.starts_with('{')
            && let Some(Ok(object)) = objects.next()
        {
            last = Some(object);
            rest = &rest[objects.byte_offset()..];
        }
        rest = rest.split_once('\n').map_or("", |(_, later)| later);
    }
    last
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_report_is_the_last_object_that_starts_a_line() {
        let report = |stdout| last_json_object(stdout).map(Value::Object);
        let nested = "{\"step\": 1}\nloading {\n{\n\"all\": [\n{\"f1\": 0.5}\n]\n}\r\ndone\n";
        assert_eq!(report(nested), Some(json!({ "all": [{ "f1": 0.5 }] })));
        assert_eq!(report("{'f1': 0.5}\n[1]\nscore {\"f1\": 1}"), None);
    }
}
