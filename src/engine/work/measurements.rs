//! Remembers what running a model has shown.

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::digest::Digest;
use crate::engine::events::Event;
use crate::engine::inputs::Answer;
use crate::engine::session::Session;
use crate::ops::Measure;
use crate::store::RecordKind;

#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    /// For statistics of activations, which are large and only feed a step, and for times.
    Local,
    WithRemote,
}

/// The answers under `keys`. `measure` gives those that the cache lacks, in only one build at a time.
pub fn measure_all(
    session: &Session,
    keys: &[Digest],
    task: &str,
    sharing: Sharing,
    measure: Measure,
) -> Result<Vec<Vec<u8>>> {
    recall_or_measure(session, keys, task, sharing, &mut |missing| {
        session.observer.notify(Event::Measuring { task });
        measure(missing)
    })
}

fn recall_or_measure(
    session: &Session,
    keys: &[Digest],
    task: &str,
    sharing: Sharing,
    measure: Measure,
) -> Result<Vec<Vec<u8>>> {
    let mut answers = vec![None; keys.len()];
    let recall_missing = |answers: &mut [Option<Vec<u8>>]| {
        let mut missing = Vec::new();
        for (index, answer) in answers.iter_mut().enumerate() {
            if answer.is_none() {
                *answer = recall(session, keys[index], task, sharing);
            }
            if answer.is_none() {
                missing.push(index);
            }
        }
        missing
    };
    if !recall_missing(&mut answers).is_empty() {
        let _lock = session.lock(keys[0], task)?;
        // Another build may have measured while this one waited.
        let missing = recall_missing(&mut answers);
        if !missing.is_empty() {
            for (index, answer) in missing.iter().zip(measure(&missing)?) {
                keep(session, keys[*index], &answer, task, sharing)?;
                answers[*index] = Some(answer);
            }
        }
    }
    answers
        .into_iter()
        .collect::<Option<_>>()
        .context("a measurement gave no answer")
}

/// One small answer.
pub fn measure_json<T: Serialize + DeserializeOwned>(
    session: &Session,
    key: Digest,
    task: &str,
    sharing: Sharing,
    mut measure: impl FnMut() -> Result<T>,
) -> Result<T> {
    measure_json_quietly(session, key, task, sharing, || {
        session.observer.notify(Event::Measuring { task });
        measure()
    })
}

/// For what nobody asked for, and so gets no line of its own.
pub fn measure_json_quietly<T: Serialize + DeserializeOwned>(
    session: &Session,
    key: Digest,
    task: &str,
    sharing: Sharing,
    mut measure: impl FnMut() -> Result<T>,
) -> Result<T> {
    let mut measure_as_json = |_: &[usize]| Ok(vec![serde_json::to_vec(&measure()?)?]);
    let answers = recall_or_measure(session, &[key], task, sharing, &mut measure_as_json)?;
    Ok(serde_json::from_slice(&answers[0])?)
}

fn recall(session: &Session, key: Digest, task: &str, sharing: Sharing) -> Option<Vec<u8>> {
    let record: Answer = match sharing {
        Sharing::Local => session.find_local(RecordKind::Measurements, key)?,
        Sharing::WithRemote => {
            session
                .find_shared(RecordKind::Measurements, key, task)?
                .record
        }
    };
    match session.store.read(*record.blobs.first()?) {
        Ok(answer) => Some(answer),
        Err(error) => {
            session.warn(&format!("{error}; measuring again"));
            None
        }
    }
}

fn keep(session: &Session, key: Digest, answer: &[u8], task: &str, sharing: Sharing) -> Result<()> {
    let record = Answer {
        blobs: vec![session.store.put(answer)?],
    };
    session.keep(RecordKind::Measurements, key, &record)?;
    if sharing == Sharing::WithRemote {
        session.upload_later(RecordKind::Measurements, key, task);
    }
    Ok(())
}
