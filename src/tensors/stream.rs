//! Streams stored pieces and derived tensors into files, or compares a file with what it should hold.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rayon::prelude::*;

use super::buffer::aligned;
use super::evaluator::Evaluator;
use super::reader::TensorReader;
use super::work::{Batch, Content, Destination, WorkPlan};
use crate::onnx::{FilePlan, PIECE_BYTES, Piece};

/// With more files than this, each is opened for one write at a time.
const MAX_FILES_KEPT_OPEN: usize = 16;

/// A file to create, what it is to hold, and what to say if it cannot be written.
pub struct TargetFile<'a> {
    pub path: &'a Path,
    pub plan: &'a FilePlan,
    pub failure: String,
}

/// Writes all files together, reading each stored piece about once however many of them derive from
/// it. `progress` takes the bytes written so far, and their total.
pub fn write_files(
    evaluator: Evaluator,
    files: &[TargetFile],
    progress: &(dyn Fn(u64, u64) + Sync),
) -> Result<()> {
    let keeps_open = files.len() <= MAX_FILES_KEPT_OPEN;
    let mut handles = Vec::new();
    for target in files {
        let file = File::create(target.path).with_context(|| target.failure.clone())?;
        reserve_space(&file, target.plan.length);
        handles.push(Mutex::new(keeps_open.then_some(file)));
    }
    let plans: Vec<&FilePlan> = files.iter().map(|target| target.plan).collect();
    let total = plans.iter().map(|plan| plan.length).sum();
    let done = AtomicU64::new(0);
    let write = |destination: Destination, bytes: &[u8]| {
        let target = &files[destination.file];
        let written = match &*handles[destination.file].lock() {
            Some(file) => write_at(file, destination.offset, bytes),
            None => File::options()
                .write(true)
                .open(target.path)
                .and_then(|file| write_at(&file, destination.offset, bytes)),
        };
        written.with_context(|| target.failure.clone())?;
        let length = bytes.len() as u64;
        progress(done.fetch_add(length, Ordering::Relaxed) + length, total);
        Ok(())
    };
    produce(evaluator, &plans, &write)
}

fn write_at(mut file: &File, offset: u64, bytes: &[u8]) -> std::io::Result<()> {
    file.seek(SeekFrom::Start(offset))?;
    file.write_all(bytes)
}

/// Whether the ordinary file at `path` holds exactly what `plan` says. It stops at the first
/// difference, and what cannot be read or derived counts as one.
pub fn has_content(evaluator: Evaluator, path: &Path, plan: &FilePlan) -> bool {
    let has_length = path
        .symlink_metadata()
        .is_ok_and(|metadata| metadata.is_file() && metadata.len() == plan.length);
    if !has_length {
        return false;
    }
    let Ok(file) = File::open(path) else {
        return false;
    };
    let file = Mutex::new(file);
    let compare = |destination: Destination, expected: &[u8]| {
        let mut found = vec![0; expected.len()];
        let mut file = file.lock();
        file.seek(SeekFrom::Start(destination.offset))?;
        file.read_exact(&mut found)?;
        ensure!(found == expected, "the file differs");
        Ok(())
    };
    produce(evaluator, &[plan], &compare).is_ok()
}

/// Without its blocks allocated, ext4 flushes a file when it is renamed over another. A refusal does
/// no harm.
fn reserve_space(file: &File, length: u64) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, length);
    #[cfg(not(target_os = "linux"))]
    let _ = (file, length);
}

/// Takes bytes, and the place that they belong in.
type Deliver<'a> = &'a (dyn Fn(Destination, &[u8]) -> Result<()> + Sync);

/// Delivers every byte of the files once, in any order and on any thread.
fn produce(evaluator: Evaluator, files: &[&FilePlan], deliver: Deliver) -> Result<()> {
    let mut work = WorkPlan::new(files)?;
    for (destination, bytes) in &work.literals {
        deliver(*destination, bytes)?;
    }
    let pieces: Vec<Piece> = work.pieces.values().copied().cloned().collect();
    evaluator.storage.prefetch(&pieces);

    let batches = work.take_batches();
    // Threads take the batches in order, so that each file fills from its start.
    evaluator.pool.install(|| {
        batches
            .iter()
            .par_bridge()
            .try_for_each_init(Buffers::default, |buffers, batch| {
                produce_batch(evaluator, &work, batch, buffers, deliver)
            })
    })
}

/// One thread's memory. Fresh memory would have to be cleared, which takes as long as filling it.
#[derive(Default)]
struct Buffers {
    loaded: Vec<u8>,
    output: Vec<u8>,
}

fn produce_batch(
    evaluator: Evaluator,
    work: &WorkPlan,
    batch: &Batch,
    buffers: &mut Buffers,
    deliver: Deliver,
) -> Result<()> {
    let Buffers { loaded, output } = buffers;
    let reader = TensorReader::with_loaded(evaluator.storage, &work.shared_pieces(batch), loaded)?;
    for item in &batch.items {
        // `start` counts from the start of the item's bytes.
        let deliver_all = |start: u64, results: &[&[u8]]| {
            for destination in &item.destinations {
                let offset = destination.offset + start;
                let place = Destination {
                    offset,
                    ..*destination
                };
                deliver(place, results[destination.result])?;
            }
            Ok(())
        };
        match item.content {
            Content::Piece(index) => match reader.loaded(work.pieces[index]) {
                Some(bytes) => deliver_all(0, &[bytes])?,
                None => copy_piece(evaluator, work.pieces[index], output, deliver_all)?,
            },
            Content::Part { call, part } if work.calls[call].parts[part].lengths.len() == 1 => {
                *output = reader
                    .evaluate_once(&work.calls[call], part, std::mem::take(output))?
                    .remove(0);
                deliver_all(0, &[output])?;
            }
            Content::Part { call, part } => {
                let results = reader.evaluate(&work.calls[call], part)?;
                deliver_all(0, &Vec::from_iter(results.iter().map(Vec::as_slice)))?;
            }
        }
    }
    Ok(())
}

/// A file that is published as it is makes one piece of any size, so a piece is copied in chunks.
fn copy_piece(
    evaluator: Evaluator,
    piece: &Piece,
    buffer: &mut Vec<u8>,
    deliver: impl Fn(u64, &[&[u8]]) -> Result<()>,
) -> Result<()> {
    let mut file = evaluator.storage.open(piece)?;
    for start in (0..piece.length).step_by(PIECE_BYTES) {
        let length = (piece.length - start).min(PIECE_BYTES as u64);
        let chunk = aligned(buffer, length as usize);
        file.read_at(start, chunk)?;
        deliver(start, &[chunk])?;
    }
    Ok(())
}
