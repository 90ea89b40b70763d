//! Gives a command a scratch folder with copies of its inputs, and takes what it writes into the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use glob::{MatchOptions, Pattern};
use prost::Message;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::action::Action;
use super::lab::Bench;
use crate::digest::Digest;
use crate::engine::inputs::content::Content;
use crate::engine::inputs::source::{Kind, Source, Stored};
use crate::engine::outputs::assemble;
use crate::engine::report::Activity;
use crate::engine::{Session, StepReport};
use crate::onnx::{DataFiles, ModelProto, data_locations, pieces_of};
use crate::ops::{Command, ConfiguredOp};
use crate::recipe::{CommandSetup, Export, MODEL_IN, MODEL_OUT, RecipeError};
use crate::scratch;
use crate::store::RecordKind;

/// What a command reads, by name in its folder.
pub type Files<'a> = BTreeMap<String, &'a Source>;

/// The result of an export.
#[derive(Default, Serialize, Deserialize)]
pub struct Made {
    pub files: BTreeMap<String, Stored>,
    blobs: Vec<Digest>,
}

pub fn digests(files: &Files) -> impl Iterator<Item = (String, Digest)> {
    files
        .iter()
        .map(|(name, source)| (format!("`{name}`"), source.digest()))
}

pub fn is_model(name: &str) -> bool {
    name.ends_with(".onnx")
}

pub fn require_consent(
    session: &Session,
    label: &str,
    op: &ConfiguredOp,
    setup: &CommandSetup,
) -> Result<(), RecipeError> {
    let foreign = setup
        .include
        .as_ref()
        .zip(op.options.get("run"))
        .filter(|_| !session.options.allows_commands);
    foreign.map_or(Ok(()), |(include, run)| {
        let error = RecipeError::plain(format!(
            "{label} would run {run}, and {include} has a say in that command"
        ));
        Err(error.help("if you trust that repository, pass `--allow-commands`"))
    })
}

pub fn export(
    session: &Session,
    export: &Export,
    files: &Files,
    report: &mut StepReport,
) -> Result<Option<Made>> {
    let (label, store) = (report.label.clone(), session.store);
    let is_sound = |made: &Made| {
        made.blobs
            .iter()
            .filter(|blob| store.open_blob(**blob).is_err())
            .count()
            == 0
    };
    session.obtain(
        &Action::new(&export.op, digests(files)),
        report,
        is_sound,
        |key| {
            require_consent(session, &label, &export.op, &export.setup)?;
            let _activity = Activity::start(session.observer, label.clone());
            let (workshop, mut made) = (Workshop::new(session, files)?, Made::default());
            workshop.run(&export.command)?;
            let options = MatchOptions {
                require_literal_leading_dot: true,
                ..MatchOptions::new()
            };
            let (folder, mut names) = (workshop.folder(), BTreeSet::new());
            for pattern in &export.command.outputs {
                let whole = if folder.join(pattern).is_dir() {
                    format!("{}/**/*", Pattern::escape(pattern))
                } else {
                    pattern.clone()
                };
                let found = files_in(&folder, &whole, options)?;
                ensure!(
                    !found.is_empty(),
                    "the command did not write `{pattern}`, which is in its `outputs`"
                );
                names.extend(found);
            }
            // A data file is a part of its model, which is laid out anew wherever it goes.
            let models = names
                .iter()
                .filter(|name| is_model(name))
                .map(|name| folder.join(name));
            let data: BTreeSet<PathBuf> = models
                .flat_map(|model| {
                    data_locations(&model)
                        .into_iter()
                        .map(move |name| model.with_file_name(name))
                })
                .collect();
            for name in names
                .into_iter()
                .filter(|name| !data.contains(&folder.join(name)))
            {
                made.add(session, &folder, name)?;
            }
            session.keep(RecordKind::Actions, key, &made).map(|()| made)
        },
    )
}

/// Runs a command that turns one model into another.
pub fn convert(bench: &Bench, command: &Command, model: &ModelProto) -> Result<ModelProto> {
    let (content, session) = (bench.content, bench.content.session);
    let workshop = Workshop::new(session, &bench.files)?;
    workshop.add_model(content, &model.encode_to_vec(), MODEL_IN, &bench.files)?;
    workshop.run(command)?;
    let path = workshop.folder().join(MODEL_OUT);
    ensure!(
        path.is_file(),
        "the command did not write `{MODEL_OUT}`; one that makes other files must list its `outputs`"
    );
    let is_in_source = |piece| matches!(content.source.locate(session, piece), Ok(Some(_)));
    Ok(Source::absorb(session, &path, is_in_source)
        .with_context(|| format!("cannot read its `{MODEL_OUT}`"))?
        .0)
}

/// The names, from `folder`, of the files that match a glob.
pub fn files_in(folder: &Path, pattern: &str, options: MatchOptions) -> Result<Vec<String>> {
    let folder = fs_err::canonicalize(folder)?;
    let mut names = Vec::new();
    for path in glob::glob_with(
        &format!("{}/{pattern}", Pattern::escape(&folder.to_string_lossy())),
        options,
    )? {
        let path = path?;
        let name = path
            .strip_prefix(&folder)?
            .to_string_lossy()
            .replace(std::path::MAIN_SEPARATOR, "/");
        // Python writes these beside any module that it imports.
        names.extend((path.is_file() && !name.contains("__pycache__/")).then_some(name));
    }
    Ok(names)
}

impl Made {
    fn add(&mut self, session: &Session, folder: &Path, name: String) -> Result<()> {
        let (path, store) = (folder.join(&name), session.store);
        let stored = if is_model(&name) {
            let (mut model, bytes) = Source::absorb(session, &path, |_| false)
                .with_context(|| format!("cannot read its `{name}`"))?;
            let digest = store.put(&model.encode_to_vec())?;
            self.blobs
                .extend(pieces_of(&mut model).iter().flat_map(|piece| piece.id()));
            Stored {
                kind: Kind::Model,
                digest,
                bytes,
            }
        } else {
            let (digest, bytes) = store.put_file(&path)?;
            Stored {
                kind: Kind::Plain,
                digest,
                bytes,
            }
        };
        self.blobs.push(stored.digest);
        self.files.insert(name, stored);
        Ok(())
    }
}

/// Holds the command's folder, and beside it the logs.
struct Workshop(TempDir);

impl Workshop {
    /// Inputs are copied, because the program could change what a link leads to.
    fn new(session: &Session, files: &Files) -> Result<Self> {
        let workshop = Self(scratch::folder_in(&session.store.scratch()?)?);
        fs_err::create_dir(workshop.folder())?;
        for (name, source) in files {
            let target = workshop.folder().join(name);
            fs_err::create_dir_all(target.with_file_name(""))?;
            match source.kind {
                Kind::Model => workshop.add_model(
                    Content { session, source },
                    &session.store.read(source.digest())?,
                    name,
                    files,
                )?,
                Kind::Plain => {
                    _ = source.while_unchanged(session, || {
                        Ok(fs_err::copy(source.path(session)?, &target)?)
                    })?
                }
            }
        }
        Ok(workshop)
    }

    /// Its data file takes a name that none of `others` has.
    fn add_model(&self, content: Content, graph: &[u8], name: &str, others: &Files) -> Result<()> {
        let mut data = format!("{name}_data");
        while others.contains_key(&data) {
            data.push('_');
        }
        let layout = DataFiles {
            wanted: None,
            name: data.rsplit('/').next().unwrap_or(&data).to_owned(),
            chunk_bytes: None,
        };
        assemble::write_model(content, graph, &layout, &self.folder().join(name)).map(drop)
    }

    fn run(&self, command: &Command) -> Result<()> {
        command.run_in(&self.folder(), self.0.path())
    }

    fn folder(&self) -> PathBuf {
        self.0.path().join("work")
    }
}
