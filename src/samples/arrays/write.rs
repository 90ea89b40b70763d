//! Writes one feed as a `.npz` file.

use std::io::{BufReader, BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use fs_err::File;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::samples::array::Array;

/// The archive's comment, which tells these files from the user's own.
const MARK: &str = "qbuild samples";

pub fn write_npz(path: &Path, arrays: &[(&str, Array)]) -> Result<()> {
    let mut archive = ZipWriter::new(BufWriter::new(File::create_new(path)?));
    archive.set_comment(MARK)?;
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Stored)
        .large_file(true);
    for (name, array) in arrays {
        archive.start_file(format!("{name}.npy"), options)?;
        let sizes: String = array.shape.iter().map(|size| format!("{size},")).collect();
        let code = array.dtype.code();
        let header =
            format!("{{'descr': '{code}', 'fortran_order': False, 'shape': ({sizes}), }}\n");
        archive.write_all(b"\x93NUMPY\x01\x00")?;
        archive.write_all(&(header.len() as u16).to_le_bytes())?;
        archive.write_all(header.as_bytes())?;
        archive.write_all(&array.bytes)?;
    }
    Ok(archive.finish()?.flush()?)
}

pub fn is_written_by_qbuild(path: &Path) -> bool {
    let Ok(file) = File::open(path) else {
        return false;
    };
    ZipArchive::new(BufReader::new(file)).is_ok_and(|archive| archive.comment() == MARK.as_bytes())
}
