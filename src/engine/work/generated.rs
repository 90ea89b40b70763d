//! Has the fp32 model write its own samples, and keeps them in the cache.

use anyhow::{Context, Result};

use super::measurements::{Sharing, measure_all};
use super::staged::OpenModel;
use crate::decoding::TextWriter;
use crate::digest::Digest;
use crate::engine::inputs::{ArtifactStorage, GroupShare, SampleGroup};
use crate::engine::session::Session;
use crate::samples::{GeneratedRows, RowPrompts, SampleFiles, SampleForm};

/// The last bit of one logit can change all later tokens, so nothing may depend on the machine's cores.
const THREADS: usize = 4;
/// These rows are written together, and cached together.
const BATCH: usize = 32;

/// Enough rows for the limit of `files`, or none unless the model writes the samples.
pub fn generated_rows(
    session: &Session,
    samples: &SampleGroup,
    files: &SampleFiles,
) -> Result<Vec<Vec<i64>>> {
    let (SampleForm::Generated(rows), Some(author)) = (&samples.form, &samples.author) else {
        return Ok(Vec::new());
    };
    let runtime = session.runtime()?.digest();
    let mut batches = Vec::new();
    let mut keys = Vec::new();
    for first in (0..rows.count.min(files.limit)).step_by(BATCH) {
        let end = rows.count.min(first + BATCH);
        // A recipe that asks for more rows keeps those that it has.
        let up_to_here = SampleGroup {
            form: SampleForm::Generated(GeneratedRows {
                count: end,
                ..*rows
            }),
            ..samples.clone()
        };
        let digest = up_to_here.digest(GroupShare::ALL)?;
        keys.push(Digest::of_json(&("generated rows", runtime, digest))?);
        batches.push(first..end);
    }

    let mut write_missing = |missing: &[usize]| {
        let storage = ArtifactStorage::new(session, author);
        let mut open = OpenModel::deployed(storage, author.digest, THREADS)?;
        let mut writer = TextWriter::new(&mut open.model, &open.interface, files, rows.length)?;
        let warn = |warning: &str| session.warn(warning);
        let prompts = RowPrompts::new(files, rows.seed, writer.row_length(), &warn)?;
        if !writer.has_past() {
            session
                .warn("the model keeps no past, so it generates text slowly; export it with one");
        }
        let mut answers = Vec::new();
        for index in missing {
            let written = writer.write(&prompts, batches[*index].clone())?;
            answers.push(serde_json::to_vec(&written)?);
        }
        Ok(answers)
    };
    let task = "the text that the model writes";
    let answers = measure_all(
        session,
        &keys,
        task,
        Sharing::WithRemote,
        &mut write_missing,
    )
    .context("the model cannot `generate` text")?;

    let mut all_rows = Vec::new();
    for answer in answers {
        all_rows.extend(serde_json::from_slice::<Vec<Vec<i64>>>(&answer)?);
    }
    Ok(all_rows)
}
