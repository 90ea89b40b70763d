//! A conversion on another machine. The job's description, its inputs and its result all pass through
//! the remote.

use std::collections::HashSet;
use std::io::{Read, Seek, SeekFrom};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::engine::events::Observer;
use crate::engine::inputs::{Artifact, ArtifactStorage, SampleSet};
use crate::engine::options::Options;
use crate::engine::session::Session;
use crate::engine::work::Conversion;
use crate::onnx::{Piece, stored_pieces};
use crate::store::{Damaged, RecordKind, transfer_all};
use crate::tensors::TensorStorage;

/// The job did nothing wrong, and may succeed if it is tried again.
#[derive(Debug, thiserror::Error)]
#[error("the job could not exchange its files with the remote")]
pub struct Unreachable;

impl Unreachable {
    /// `EX_TEMPFAIL`
    pub const EXIT_STATUS: u8 = 75;
}

#[derive(Serialize, Deserialize)]
struct JobSpec {
    key: Digest,
    conversion: Conversion,
}

/// A piece to upload, and the artifact that knows where it lies.
struct JobFile<'a> {
    owner: &'a Artifact,
    piece: Piece,
}

/// Uploads a job's description and all that it reads. With `replace`, that includes what the remote
/// claims to have. Returns the description's digest, or `None` if the remote did not take it all.
pub fn upload_job(
    session: &Session,
    conversion: &Conversion,
    key: Digest,
    replace: bool,
) -> Result<Option<Digest>> {
    let spec = serde_json::to_vec(&JobSpec {
        key,
        conversion: conversion.clone(),
    })?;
    let spec_digest = session.store.put(&spec)?;
    let mut files = files_read(session, conversion)?;
    files.push(JobFile {
        owner: &conversion.source,
        piece: Piece::new(spec_digest, spec.len() as u64),
    });
    if replace {
        for file in &files {
            session.store.distrust(file.piece.id()?);
        }
    }
    let is_uploaded = transfer_all(&files, |file| upload(session, file));
    conversion.source.require_unchanged(session)?;
    Ok(is_uploaded.then_some(spec_digest))
}

fn files_read<'a>(session: &Session, conversion: &'a Conversion) -> Result<Vec<JobFile<'a>>> {
    let mut models = vec![&conversion.input];
    let mut sample_sets = Vec::from_iter(&conversion.calibration);
    if let Some((_, held_out)) = &conversion.gate {
        models.push(&conversion.source);
        sample_sets.push(held_out);
    }
    models.extend(sample_sets.iter().flat_map(|samples| samples.models()));
    let mut seen = HashSet::new();
    models.retain(|model| seen.insert(model.digest));
    let mut files = Vec::new();
    for owner in models {
        let graph = session.store.read(owner.digest)?;
        files.push(JobFile {
            owner,
            piece: Piece::new(owner.digest, graph.len() as u64),
        });
        files.extend(
            stored_pieces(&graph)?
                .into_iter()
                .map(|piece| JobFile { owner, piece }),
        );
    }
    for owner in sample_sets.into_iter().flat_map(SampleSet::all_files) {
        files.push(JobFile {
            owner,
            piece: owner.as_piece(),
        });
    }
    Ok(files)
}

/// Returns whether the remote now has the piece.
fn upload(session: &Session, file: &JobFile) -> bool {
    let open = || {
        let mut reader = ArtifactStorage::new(session, file.owner)
            .open(&file.piece)
            .ok()?;
        reader.file.seek(SeekFrom::Start(reader.start)).ok()?;
        Some(reader.file.take(file.piece.length))
    };
    file.piece
        .id()
        .is_ok_and(|digest| session.store.share_blob(digest, open))
}

/// Does the job with this description, and uploads its result.
pub fn run_job(spec: Digest, options: &Options, observer: &dyn Observer) -> Result<()> {
    let session = Session::new(options, observer)?;
    let outcome = convert_and_upload(&session, spec);
    session.finish();
    match outcome {
        Err(error) if error.is::<Damaged>() => Err(error.context(Unreachable)),
        outcome => outcome,
    }
}

fn convert_and_upload(session: &Session, spec: Digest) -> Result<()> {
    let JobSpec { key, conversion } = serde_json::from_slice(&session.store.read(spec)?)
        .context("another version of qbuild described the job")?;
    // Whoever can write to the remote can describe a job, so none may run a command.
    ensure!(
        conversion.op.converts_weights(),
        "a job only converts weights"
    );
    ensure!(
        conversion.key(session)?.digest()? == key,
        "this machine has another version of qbuild or ONNX Runtime than the one that sent the job"
    );
    session.keep(
        RecordKind::Actions,
        key,
        &conversion.execute(session, &|_, _| ())?,
    )?;
    ensure!(
        session
            .store
            .share(RecordKind::Actions, key, true, &|_, _| ()),
        Unreachable
    );
    Ok(())
}
