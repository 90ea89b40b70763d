//! Writes one planned file, or checks an existing file against its plan.

use std::io::{Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::digest::Digest;
use crate::engine::inputs::content::Content;
use crate::onnx::{DataFiles, FilePlan, Segment, lay_out};

const BLOCK_BYTES: u64 = 2 << 20;

/// Identifies a plan's bytes without reading any piece.
pub fn fingerprint(plan: &FilePlan) -> Digest {
    let mut hasher = blake3::Hasher::new();
    for segment in &plan.segments {
        match segment {
            Segment::Derived(expression) => {
                hasher.update(&prost::Message::encode_to_vec(expression))
            }
            Segment::Bytes(bytes) => hasher.update(Digest::of(bytes).as_bytes()),
            Segment::Piece(piece) => hasher.update(&piece.digest),
        };
    }
    hasher.finalize().into()
}

/// Writes a model where only this build looks. Returns the size of its files.
pub fn write_model(content: Content, graph: &[u8], layout: &DataFiles, path: &Path) -> Result<u64> {
    let (model, data) = lay_out(graph, layout)?;
    let files = data
        .into_iter()
        .map(|(name, plan)| (path.with_file_name(name), plan))
        .chain([(path.to_owned(), model)]);
    let write = |(path, plan): (_, FilePlan)| {
        write(
            &plan,
            Some(content),
            fs_err::File::create(path)?.file_mut(),
            |_| (),
        )
        .map(|()| plan.length)
    };
    content
        .source
        .while_unchanged(content.session, || files.map(write).sum())
}

/// Frees the memory that holds a file which is about to be replaced, so that the new one can take it.
pub fn release_memory(path: &Path) {
    #[cfg(target_os = "linux")]
    if let Some(file) = path
        .is_file()
        .then(|| std::fs::File::open(path).ok())
        .flatten()
    {
        let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed);
    }
    #[cfg(not(target_os = "linux"))]
    let _ = path;
}

pub fn write(
    plan: &FilePlan,
    content: Option<Content>,
    file: &mut std::fs::File,
    _: impl FnMut(u64),
) -> Result<()> {
    match (content, &plan.segments[..]) {
        (Some(content), _) => crate::tensors::write_files(
            content.evaluator(),
            &[crate::tensors::OpenFile {
                file,
                plan,
                failure: "cannot write".into(),
            }],
            &|_, _| (),
        ),
        (None, [Segment::Bytes(bytes)]) => Ok(file.write_all(bytes)?),
        _ => Ok(()),
    }
}

pub fn is_same(plan: &FilePlan, path: &Path) -> bool {
    let compare = || -> std::io::Result<bool> {
        let metadata = path.symlink_metadata()?;
        if !metadata.is_file() || metadata.len() != plan.length {
            return Ok(false);
        }
        let mut file = std::fs::File::open(path)?;
        for segment in &plan.segments {
            let found = Digest::from(
                blake3::Hasher::new()
                    .update_reader((&mut file).take(segment.length()))?
                    .finalize(),
            );
            let is_same = match segment {
                Segment::Derived(_) => false,
                Segment::Bytes(bytes) => found == Digest::of(bytes),
                Segment::Piece(piece) => found.as_bytes() == piece.digest,
            };
            if !is_same {
                return Ok(false);
            }
        }
        Ok(file.stream_position()? == plan.length)
    };
    compare().unwrap_or(false)
}
