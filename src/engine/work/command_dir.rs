//! Gives a command a scratch folder with copies of its inputs, and takes what it writes into the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use glob::Pattern;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::step_cache::CachedResult;
use super::uv::with_uv_at_hand;
use crate::digest::Digest;
use crate::engine::events::Event;
use crate::engine::inputs::{Artifact, ArtifactKind, ArtifactStorage, SourceFiles};
use crate::engine::session::Session;
use crate::onnx::{DataFiles, Extent, data_locations, stored_pieces};
use crate::ops::{Command, ConfiguredOp, ProgramEnding};
use crate::paths::{as_text, files_matching, is_model_name};
use crate::recipe::{CommandSetup, MODEL_IN, MODEL_OUT, RecipeError};
use crate::scratch;

/// What a command reads, by name in its folder.
pub type CommandFiles = BTreeMap<String, Artifact>;

/// What a command with `outputs` wrote.
#[derive(Default, Serialize, Deserialize)]
pub struct ExportResult {
    pub files: BTreeMap<String, Artifact>,
    blobs: Vec<Digest>,
}

impl CachedResult for ExportResult {
    fn blobs(&self) -> &[Digest] {
        &self.blobs
    }
}

/// A command may be slow and need not repeat its bytes. So it is keyed by the bytes that it gets, and
/// stays a hit when the steps before it reach the same bytes in another way.
pub fn digest_for_command(session: &Session, input: &Artifact) -> Result<Digest> {
    if !input.is_step_result {
        return Ok(input.digest);
    }
    let storage = ArtifactStorage::new(session, input);
    let model = session.store.read(input.digest)?;
    input.while_unchanged(session, || storage.evaluator().evaluated_digest(&model))
}

/// The files as inputs of a step's key.
pub fn command_input_digests(
    session: &Session,
    files: &CommandFiles,
) -> Result<BTreeMap<String, Digest>> {
    let mut digests = BTreeMap::new();
    for (name, file) in files {
        digests.insert(format!("`{name}`"), digest_for_command(session, file)?);
    }
    Ok(digests)
}

/// Refuses a command that a git include has a say in, unless the user allows it.
pub fn require_consent(
    session: &Session,
    label: &str,
    op: &ConfiguredOp,
    setup: &CommandSetup,
) -> Result<(), RecipeError> {
    let (Some(command), Some(include)) = (op.op.command(), &setup.include) else {
        return Ok(());
    };
    if session.options.allows_commands {
        return Ok(());
    }
    let run = serde_json::json!(command.run);
    let message = format!("{label} would run {run}, and {include} has a say in that command");
    Err(RecipeError::plain(message).help("if you trust that repository, pass `--allow-commands`"))
}

pub fn run_export(
    session: &Session,
    command: &Command,
    files: &CommandFiles,
    label: &str,
) -> Result<ExportResult> {
    let directory = CommandDir::new(session, files)?;
    directory.run(command, label)?;
    let mut result = ExportResult::default();
    for name in directory.outputs(command)? {
        let artifact = if is_model_name(&name) {
            let model = directory.take_model(&name, &|_| Ok(false))?;
            for piece in stored_pieces(&session.store.read(model.digest)?)? {
                result.blobs.push(piece.id()?);
            }
            model
        } else {
            let (digest, bytes) = session.store.put_file(&directory.folder().join(&name))?;
            Artifact::in_cache(ArtifactKind::Plain, digest, bytes)
        };
        result.blobs.push(artifact.digest);
        result.files.insert(name, artifact);
    }
    Ok(result)
}

/// Runs a command that turns one encoded model into another. `source` has the first one's pieces.
pub fn run_on_model(
    source: ArtifactStorage,
    command: &Command,
    model: &[u8],
    files: &CommandFiles,
    label: &str,
) -> Result<Vec<u8>> {
    let directory = CommandDir::new(source.session, files)?;
    directory.add_model(source, model, MODEL_IN, files)?;
    directory.run(command, label)?;
    ensure!(
        directory.folder().join(MODEL_OUT).is_file(),
        "the command did not write `{MODEL_OUT}`; one that makes other files must list its `outputs`"
    );
    let result = directory.take_model(MODEL_OUT, &|piece| source.is_in_source(piece))?;
    source.session.store.read(result.digest)
}

/// Runs a command that writes nothing worth keeping. Its exit status is no error.
pub fn attempt_command(
    session: &Session,
    command: &Command,
    files: &CommandFiles,
    task: &str,
) -> Result<ProgramEnding> {
    CommandDir::new(session, files)?.attempt(command, task)
}

/// Holds the folder that a command runs in, so that what it writes to `..` goes too.
struct CommandDir<'a> {
    session: &'a Session<'a>,
    root: TempDir,
}

impl Drop for CommandDir<'_> {
    fn drop(&mut self) {
        // `TempDir` gives up at a read-only folder.
        scratch::remove(self.root.path());
    }
}

impl<'a> CommandDir<'a> {
    /// Inputs are copied, because the program could change what a link leads to.
    fn new(session: &'a Session<'a>, files: &CommandFiles) -> Result<Self> {
        let directory = Self {
            session,
            root: session.scratch_folder()?,
        };
        fs_err::create_dir(directory.folder())?;
        for (name, file) in files {
            let target = directory.folder().join(name);
            fs_err::create_dir_all(target.with_file_name(""))?;
            if file.kind == ArtifactKind::Model {
                let model = session.store.read(file.digest)?;
                directory.add_model(ArtifactStorage::new(session, file), &model, name, files)?;
            } else {
                file.while_unchanged(session, || Ok(fs_err::copy(file.path(session)?, &target)?))?;
            }
        }
        Ok(directory)
    }

    fn folder(&self) -> PathBuf {
        self.root.path().join("work")
    }

    /// Its data file, if it needs one, takes a name that none of `others` has.
    fn add_model(
        &self,
        storage: ArtifactStorage,
        model: &[u8],
        name: &str,
        others: &CommandFiles,
    ) -> Result<()> {
        let mut data_file = format!("{name}_data");
        while others.contains_key(&data_file) {
            data_file.push('_');
        }
        let beside_model = data_file.rsplit('/').next().unwrap_or(&data_file);
        let layout = DataFiles {
            wanted: None,
            name: beside_model.to_owned(),
            chunk_bytes: None,
        };
        storage.write_model(model, &layout, &self.folder().join(name))?;
        Ok(())
    }

    fn run(&self, command: &Command, task: &str) -> Result<()> {
        let ending = self.attempt(command, task)?;
        ensure!(ending.status.success(), ending.description);
        Ok(())
    }

    fn attempt(&self, command: &Command, task: &str) -> Result<ProgramEnding> {
        let observer = self.session.observer;
        let show = |lines: &[String]| observer.notify(Event::Printed { task, lines });
        let cancel = &self.session.options.cancel;
        with_uv_at_hand(self.session, command)?.run_in(&self.folder(), &show, cancel)
    }

    /// The names that the command's `outputs` match. A data file is not among them: it is a part of its
    /// model, which is laid out anew wherever it goes.
    fn outputs(&self, command: &Command) -> Result<BTreeSet<String>> {
        let folder = self.folder();
        let mut names = BTreeSet::new();
        for output in &command.outputs {
            let mut pattern = output.clone();
            if folder.join(output).is_dir() {
                pattern = format!("{}/**/*", Pattern::escape(output));
            }
            let found = files_matching(&folder, &pattern)?;
            ensure!(
                !found.is_empty(),
                "the command did not write `{output}`, which is in its `outputs`"
            );
            for name in found {
                names.insert(as_text(&name)?);
            }
        }
        let mut data_files = BTreeSet::new();
        for model in names.iter().filter(|name| is_model_name(name)) {
            let path = folder.join(model);
            data_files.extend(
                data_locations(&path)
                    .iter()
                    .map(|name| path.with_file_name(name)),
            );
        }
        names.retain(|name| !data_files.contains(&folder.join(name)));
        Ok(names)
    }

    /// Copies a model that the command wrote into the cache, but for the pieces that are kept elsewhere.
    fn take_model(
        &self,
        name: &str,
        is_kept: &(dyn Fn(Digest) -> Result<bool> + Sync),
    ) -> Result<Artifact> {
        let session = self.session;
        let path = self.folder().join(name);
        let find_data_file = |data_file: &str| {
            let found = path.with_file_name(data_file);
            ensure!(
                found.is_file(),
                "its data file {data_file} is missing; it must come along with the model"
            );
            Ok(found)
        };
        let source = SourceFiles::open_temporary_model(session, &path, &find_data_file)
            .with_context(|| format!("cannot read its `{name}`"))?;
        let pieces = source.pieces(session)?;
        session.pool.install(|| {
            pieces.par_iter().try_for_each(|(digest, piece)| {
                if !is_kept(*digest)? {
                    let stored = session.store.put(&read_extent(&source, piece.extent)?)?;
                    ensure!(
                        stored == *digest,
                        "its `{name}` changed after the command had ended"
                    );
                }
                Ok(())
            })
        })?;
        Ok(Artifact::in_cache(
            ArtifactKind::Model,
            source.digest(),
            source.bytes(),
        ))
    }
}

fn read_extent(source: &SourceFiles, extent: Extent) -> Result<Vec<u8>> {
    let mut file = fs_err::File::open(&source.paths[extent.file])?;
    let mut bytes = vec![0; extent.length as usize];
    file.seek(SeekFrom::Start(extent.offset))?;
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}
