//! Runs the commands that make a build's inputs, and finds what any command reads.

use std::collections::HashMap;
use std::sync::OnceLock;

use anyhow::{Error, Result};
use petgraph::graph::DiGraph;

use super::pins;
use super::source::Kind;
use super::{NotMade, unless_awaited};
use crate::engine::steps::commands::{self, Files, Made};
use crate::engine::{Inputs, Plan, Session, StepReport, schedule};
use crate::recipe::{CommandSetup, NamedSource};
use crate::source::Location;

impl Inputs {
    pub fn command_files(&self, setup: &CommandSetup) -> Option<Files<'_>> {
        let mut files = Files::new();
        for input in &setup.inputs {
            let name = |inner: &str| {
                format!("{}/{inner}", input.name)
                    .trim_end_matches('/')
                    .to_owned()
            };
            files.extend(
                self.command_inputs
                    .get(&input.location)?
                    .get()?
                    .iter()
                    .map(|(inner, source)| (name(inner), source)),
            );
        }
        Some(files)
    }

    pub fn export_reports(&self) -> Vec<StepReport> {
        self.export_reports
            .iter()
            .map(|report| report.lock().clone())
            .collect()
    }

    pub(super) fn run_exports(&self, session: &Session, plan: &Plan) -> Vec<Error> {
        let (recipe, mut tasks, mut nodes) = (session.recipe, DiGraph::new(), HashMap::new());
        for (index, report) in plan.exports.iter().zip(&self.export_reports) {
            let (export, node) = (
                &recipe.exports[*index],
                tasks.add_node((&recipe.exports[*index], report)),
            );
            let earlier = export
                .setup
                .inputs
                .iter()
                .filter_map(|input| recipe.export_of(&input.location));
            earlier.for_each(|earlier| _ = tasks.add_edge(nodes[&earlier], node, ()));
            nodes.insert(*index, node);
        }
        let failures = schedule::run(
            &tasks,
            session.options.jobs,
            session.options.keep_going,
            |_| 0,
            |(export, report), _| {
                session.attend(&mut report.lock(), |report| {
                    self.read_command_inputs(session, &export.setup)?;
                    pins::keep(session, false)?;
                    report.reason = "its inputs are not here yet".to_owned();
                    let made = self
                        .command_files(&export.setup)
                        .map(|files| commands::export(session, export, &files, report));
                    made.transpose()?
                        .flatten()
                        .into_iter()
                        .for_each(|made| _ = self.exports[&export.name].set(made));
                    Ok(())
                })
            },
        );
        failures.into_iter().map(|(_, error)| error).collect()
    }

    pub(super) fn read_command_inputs(
        &self,
        session: &Session,
        setup: &CommandSetup,
    ) -> Result<()> {
        for input in setup
            .inputs
            .iter()
            .filter(|input| self.command_inputs[&input.location].get().is_none())
        {
            let open = |(name, location): (String, Location)| {
                // A folder on disk has its models' data files in it. Any other model is laid out anew.
                let is_model = (name.is_empty() || location.step().is_some())
                    && commands::is_model(&location.to_string());
                let input = NamedSource {
                    location,
                    ..input.clone()
                };
                Ok((
                    name,
                    self.required(
                        session,
                        &input,
                        if is_model { Kind::Model } else { Kind::Plain },
                    )?,
                ))
            };
            let read = || {
                let files = self
                    .list(session, &input.location, "**/*")?
                    .unwrap_or_else(|| vec![(String::new(), input.location.clone())]);
                files.into_iter().map(open).collect()
            };
            unless_awaited(session, read())?
                .into_iter()
                .for_each(|files| _ = self.command_inputs[&input.location].set(files));
        }
        Ok(())
    }

    pub(super) fn made(&self, step: &str, location: &Location) -> Result<&Made> {
        Ok(self
            .exports
            .get(step)
            .and_then(OnceLock::get)
            .ok_or_else(|| NotMade(location.to_string()))?)
    }
}
