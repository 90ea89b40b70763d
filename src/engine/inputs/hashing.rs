//! Hashes the pieces of a source. The same read notes each piece's range of values, which spares most
//! conversions from reading the weights at all.

use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Error, Result, anyhow};
use fs_err::File;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::kernels::range::{Channels, Ranges};
use crate::kernels::{Region, Simd, Tile};
use crate::onnx::Extent;
use crate::tensors::aligned;

/// Small enough to stay in the CPU's cache between the read and the hash.
const CHUNK_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct HashedPiece {
    pub digest: Digest,
    pub extent: Extent,
    /// The lowest and the highest of its bytes read as float32. They are kept as bits, since either may be NaN.
    range_bits: [u32; 2],
}

impl HashedPiece {
    pub fn read(path: &Path, extent: Extent, buffer: &mut Vec<f32>) -> Result<Self> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(extent.offset))?;
        let buffer = aligned(buffer, CHUNK_BYTES / 4);
        let mut hasher = blake3::Hasher::new();
        let mut ranges = Ranges::new(Channels::Whole, &Region::whole(1, 1));
        for start in (0..extent.length).step_by(CHUNK_BYTES) {
            let length = (extent.length - start).min(CHUNK_BYTES as u64) as usize;
            let chunk = &mut bytemuck::cast_slice_mut(buffer)[..length];
            match file.read_exact(chunk) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    return Err(changed(path));
                }
                read => read?,
            }
            hasher.update(chunk);
            let values = &buffer[..length / 4];
            ranges.add(
                Simd::best(),
                &Tile {
                    region: Region::whole(1, values.len()),
                    values,
                },
            );
        }
        let (low, high) = ranges.iter().next().unwrap_or_default();
        Ok(Self {
            digest: hasher.finalize().into(),
            extent,
            range_bits: [low.to_bits(), high.to_bits()],
        })
    }

    pub fn float_range(&self) -> (f32, f32) {
        let [low, high] = self.range_bits.map(f32::from_bits);
        (low, high)
    }
}

pub fn changed(path: &Path) -> Error {
    anyhow!(
        "{} changed during the build; run qbuild again once it is written",
        path.display()
    )
}
