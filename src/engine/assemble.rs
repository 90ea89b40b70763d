//! Writes one planned file, or checks an existing file against its plan.

use std::io::{BufReader, Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use sha2::{Digest as _, Sha256};

use super::content::Content;
use crate::digest::Digest;
use crate::onnx::{FilePlan, Segment};

const BLOCK_BYTES: u64 = 2 << 20;

/// Identifies a plan's bytes without reading any piece.
pub fn fingerprint(plan: &FilePlan) -> Digest {
    let mut hasher = blake3::Hasher::new();
    for segment in &plan.segments {
        match segment {
            Segment::Bytes(bytes) => hasher.update(Digest::of(bytes).as_bytes()),
            Segment::Piece(piece) => hasher.update(&piece.digest),
        };
    }
    hasher.finalize().into()
}

/// `progress` takes the length of each segment written.
pub fn write(
    plan: &FilePlan,
    content: Option<Content>,
    file: &mut std::fs::File,
    mut progress: impl FnMut(u64),
) -> Result<()> {
    // Without its blocks allocated, ext4 flushes a file when it is renamed over another. A refusal does no harm.
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fallocate(&*file, rustix::fs::FallocateFlags::KEEP_SIZE, 0, plan.length);
    let mut writer = BlockWriter { file, block: vec![0; plan.length.clamp(1, BLOCK_BYTES) as usize], filled: 0 };
    for segment in &plan.segments {
        match segment {
            Segment::Bytes(bytes) => _ = writer.append(&mut &bytes[..])?,
            Segment::Piece(piece) => {
                content.context("a file without a source has pieces")?.stream(piece, |input| writer.append(input))?
            }
        }
        progress(segment.length());
    }
    writer.file.write_all(&writer.block[..writer.filled])?;
    // An edit in this same clock tick would leave the stamp as it is. With the time set back a little, it cannot.
    let modified = file.metadata()?.modified()?;
    let _ = file.set_modified(modified - Duration::from_micros(1));
    Ok(())
}

/// Writes whole, aligned blocks, which Linux caches in large pages. Its own file copy uses small ones, at more cost.
struct BlockWriter<'a> {
    file: &'a mut std::fs::File,
    block: Vec<u8>,
    filled: usize,
}

impl BlockWriter<'_> {
    /// Returns how much `input` had.
    fn append(&mut self, input: &mut dyn Read) -> Result<u64> {
        let mut total = 0;
        while let count @ 1.. = input.read(&mut self.block[self.filled..])? {
            (total, self.filled) = (total + count as u64, self.filled + count);
            if self.filled == self.block.len() {
                self.file.write_all(&self.block)?;
                self.filled = 0;
            }
        }
        Ok(total)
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
            let found =
                Digest::from(blake3::Hasher::new().update_reader((&mut file).take(segment.length()))?.finalize());
            let is_same = match segment {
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

pub fn sha256(path: &Path) -> Result<String> {
    let (mut file, mut hasher) = (BufReader::with_capacity(1 << 18, fs_err::File::open(path)?), Sha256::new());
    while let bytes @ [_, ..] = std::io::BufRead::fill_buf(&mut file)? {
        hasher.update(bytes);
        let count = bytes.len();
        std::io::BufRead::consume(&mut file, count);
    }
    Ok(hex::encode(hasher.finalize()))
}
