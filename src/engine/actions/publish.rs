//! The actions that put results and files into the output folder.

use anyhow::{Context, Result};

use super::genai_config;
use crate::consumers::consumer_of;
use crate::digest::Digest;
use crate::engine::context::ActionContext;
use crate::engine::events::Event;
use crate::engine::graph::{ActionKind, Role};
use crate::engine::inputs::{Artifact, ArtifactKind, ArtifactStorage, PublishedSource};
use crate::engine::state::Progress;
use crate::onnx::{FilePlan, Graph, lay_out};
use crate::paths::PathResolver;
use crate::publish::{PlannedFile, PlannedOutput, Publication};
use crate::recipe::StepOutput;
use crate::store::Damaged;

/// Raise this when the same result and options would be laid out as other bytes.
const WRITER_VERSION: u32 = 2;
/// Over all jobs. Each output that is being written takes up to three of the 256 descriptors that macOS gives.
const MAX_OPEN_OUTPUTS: usize = 48;
const MIN_FILES_TOGETHER: usize = 4;

/// Writes the results of one model together, so that its weights are read once for all of them.
/// Most converted weights are computed here, as they are written.
pub fn models(action: ActionContext) -> Result<Progress> {
    let max_files = max_files_together(action);
    let mut batch: Vec<PlannedOutput> = Vec::new();
    let mut source = None;
    for conversion in action.successful_inputs(Role::Result) {
        let has_failed_gate = conversion
            .gate()
            .is_some_and(|gate| gate.produced().is_none());
        let output = conversion.step().and_then(|step| step.output.as_ref());
        let (Some(output), Some(result), false) = (output, conversion.model(), has_failed_gate)
        else {
            continue;
        };
        let planned = match plan_model(action, output, conversion, &result) {
            Ok(Some(planned)) => planned,
            Ok(None) => continue,
            Err(error) if action.session.options.keep_going && !error.is::<Damaged>() => {
                action.add_error(error);
                continue;
            }
            Err(error) => return Err(error),
        };
        let files: usize = batch
            .iter()
            .chain([&planned])
            .map(|output| output.files.len())
            .sum();
        if files > max_files {
            write_batch(action, &std::mem::take(&mut batch), &result)?;
        }
        batch.push(planned);
        source = Some(result);
    }
    if let Some(source) = source {
        write_batch(action, &batch, &source)?;
    }
    Ok(Progress::passed())
}

fn max_files_together(action: ActionContext) -> usize {
    let graph = action.run.graph;
    let writers = graph
        .ids()
        .filter(|id| matches!(graph.action(*id).kind, ActionKind::PublishModels));
    let at_once = writers.count().min(action.session.options.jobs).max(1);
    (MAX_OPEN_OUTPUTS / at_once).max(MIN_FILES_TOGETHER)
}

/// In a build that keeps going, an output that cannot be written holds back no other.
fn write_batch(action: ActionContext, batch: &[PlannedOutput], source: &Artifact) -> Result<()> {
    match write(action, batch, source) {
        Err(error) if action.session.options.keep_going && !error.is::<Damaged>() => {}
        outcome => return outcome,
    }
    for output in batch {
        match write(action, std::slice::from_ref(output), source) {
            Err(error) if !error.is::<Damaged>() => action.add_error(error),
            outcome => outcome?,
        }
    }
    Ok(())
}

/// `None` if the folder has this output already.
fn plan_model(
    action: ActionContext,
    output: &StepOutput,
    conversion: ActionContext,
    result: &Artifact,
) -> Result<Option<PlannedOutput>> {
    let folder = &action.recipe_run.folder;
    let redeclared = redeclared_model(conversion)?;
    let digest = redeclared.as_deref().map_or(result.digest, Digest::of);
    let subject = Digest::of_json(&(WRITER_VERSION, digest, &output.data))?;
    if folder.keep_if_current(&output.name, subject) {
        return Ok(None);
    }
    let model = match redeclared {
        Some(model) => model,
        None => action.session.store.read(result.digest)?,
    };
    let files =
        lay_out_files(action, output, &model).with_context(|| folder.failure(&output.name))?;
    Ok(Some(PlannedOutput { subject, files }))
}

/// A conversion's encoded result as it is published, if the consumer needs more declared than it has.
pub fn redeclared_model(conversion: ActionContext) -> Result<Option<Vec<u8>>> {
    let consumer = consumer_of(conversion.recipe);
    let interface = conversion.report().and_then(|report| report.interface);
    let (Some(result), Some(interface)) = (conversion.model(), interface) else {
        return Ok(None);
    };
    if !consumer.needs_declarations(&interface) {
        return Ok(None);
    }
    let store = &conversion.session.store;
    let mut graph = Graph::decode(&store.read(result.digest)?)?;
    let source = Graph::decode(&store.read(conversion.input_model(Role::Model)?.digest)?)?;
    if !consumer.declare(&mut graph, &source) {
        return Ok(None);
    }
    Ok(Some(graph.encode()?))
}

fn lay_out_files(
    action: ActionContext,
    output: &StepOutput,
    model: &[u8],
) -> Result<Vec<PlannedFile>> {
    let (graph, data_files) = lay_out(model, &output.data)?;
    let mut files = vec![PlannedFile {
        name: output.name.clone(),
        plan: graph,
    }];
    for (name, plan) in data_files {
        files.push(PlannedFile {
            name: output.beside(&name),
            plan,
        });
    }
    let data_names: Vec<&str> = files[1..].iter().map(|file| file.name.as_str()).collect();
    consumer_of(action.recipe).check_data_files(&output.name, &data_names)?;
    Ok(files)
}

/// Copies the `[files]` and the companions, and writes the files that the caller supplied.
pub fn files(action: ActionContext) -> Result<Progress> {
    let consumer = consumer_of(action.recipe);
    let edited = consumer.edited_file();
    let inputs = action.successful_inputs(Role::Files);
    let files: Vec<_> = inputs.flat_map(ActionContext::published_sources).collect();
    let read = |name: &str| read_published(action, &files, name);
    let mut resolver = PathResolver::default();
    for file in &files {
        let name = &file.source.name;
        let target = resolver.file(&action.recipe_run.folder.path(name));
        let is_in_place = file
            .artifact
            .paths()
            .iter()
            .any(|path| resolver.file(path) == target);
        match consumer.complete(name, &read)? {
            Some(_) if is_in_place => action.session.warn(&format!(
                "{name} lacks what its consumer needs, such as the chat template, and is a source, which qbuild \
                 never changes; build into another folder"
            )),
            Some(completed) => write_bytes(action, name, &completed)?,
            None if is_in_place || edited == Some(name) || genai_config::is_edited(action.recipe, name) => {}
            None => {
                let mut plan = FilePlan::default();
                plan.push_piece(file.artifact.as_piece());
                write_single(action, name, plan, &file.artifact)?;
            }
        }
    }
    for (name, bytes) in &action.recipe.generated {
        write_bytes(action, name, bytes)?;
    }
    Ok(Progress::passed())
}

/// `None` if no file of that name is among them.
pub fn read_published(
    action: ActionContext,
    files: &[PublishedSource],
    name: &str,
) -> Result<Option<Vec<u8>>> {
    let found = files.iter().find(|file| file.source.name == name);
    found
        .map(|file| file.artifact.read(action.session))
        .transpose()
}

fn write_bytes(action: ActionContext, name: &str, bytes: &[u8]) -> Result<()> {
    let mut plan = FilePlan::default();
    plan.push_bytes(bytes);
    let content = Artifact::in_cache(ArtifactKind::Plain, Digest::of(bytes), plan.length);
    write_single(action, name, plan, &content)
}

fn write_single(
    action: ActionContext,
    name: &str,
    plan: FilePlan,
    content: &Artifact,
) -> Result<()> {
    if action
        .recipe_run
        .folder
        .keep_if_current(name, content.digest)
    {
        return Ok(());
    }
    let files = vec![PlannedFile {
        name: name.to_owned(),
        plan,
    }];
    write(
        action,
        &[PlannedOutput {
            subject: content.digest,
            files,
        }],
        content,
    )
}

/// `content` knows where the outputs' pieces lie.
fn write(action: ActionContext, outputs: &[PlannedOutput], content: &Artifact) -> Result<()> {
    let session = action.session;
    let task = match outputs {
        [] => return Ok(()),
        [only] => format!("writing {}", only.name()),
        [first, others @ ..] => format!("writing {} and {} more", first.name(), others.len()),
    };
    let activity = session.activity(task);
    let storage = ArtifactStorage::new(session, content);
    let publication = Publication {
        folder: &action.recipe_run.folder,
        evaluator: storage.evaluator(),
        require_unchanged: &|| content.require_unchanged(session),
        on_wait: &|task| session.observer.notify(Event::Waiting { task }),
        progress: &|done, total| activity.progress(done, total),
    };
    publication.publish(outputs)
}
