//! Finds the bytes of each tensor, in the graph, in the model file or in a data file, and checks that all are there.

use std::collections::HashMap;
use std::io::{BufReader, Read, Seek};
use std::mem::take;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fs_err::File;
use serde::{Deserialize, Serialize};

use super::diagnose::{head_of, is_lfs_pointer};
use super::pieces::{INLINE_BYTES, PIECE_BYTES};
use super::proto::tensor_proto::DataLocation;
use super::proto::{Piece, StringStringEntryProto, TensorProto};
use crate::digest::Digest;

/// Where the bytes of one piece lie. `file` indexes the model's files, of which the model itself is the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Extent {
    pub file: usize,
    pub offset: u64,
    pub length: u64,
}

const MODEL_FILE: usize = 0;

pub struct Locator<'a> {
    find_data_file: &'a mut dyn FnMut(&str) -> Result<PathBuf>,
    put: &'a dyn Fn(&[u8]) -> Result<Digest>,
    /// By their checked locations.
    data_files: HashMap<String, ExternalFile>,
    /// The data file that the last small tensor was read from. The next is likely to follow it.
    open_file: Option<OpenDataFile>,
    pub extents: Vec<Extent>,
}

#[derive(Clone)]
struct ExternalFile {
    index: usize,
    path: PathBuf,
    size: u64,
}

struct OpenDataFile {
    index: usize,
    reader: BufReader<File>,
    position: u64,
}

/// A tensor's `external_data`.
struct ExternalEntries(Vec<StringStringEntryProto>);

impl ExternalEntries {
    fn text(&self, key: &str) -> Option<&str> {
        Some(self.0.iter().rfind(|entry| entry.key() == key)?.value())
    }

    /// Zero if it is not given.
    fn number(&self, key: &str) -> Result<u64> {
        let text = self.text(key).unwrap_or("0");
        text.parse()
            .with_context(|| format!("its {key} is `{text}`"))
    }
}

impl<'a> Locator<'a> {
    pub fn new(
        find_data_file: &'a mut dyn FnMut(&str) -> Result<PathBuf>,
        put: &'a dyn Fn(&[u8]) -> Result<Digest>,
    ) -> Self {
        Self {
            find_data_file,
            put,
            data_files: HashMap::new(),
            open_file: None,
            extents: Vec::new(),
        }
    }

    /// Leaves the tensor with `raw_data` or with `pieces`, and with no trace of how the file stored it.
    pub fn locate(&mut self, tensor: &mut TensorProto) -> Result<()> {
        let is_external = tensor.data_location() == DataLocation::External;
        let Some(length) = tensor.checked_byte_length()? else {
            ensure!(
                !is_external && tensor.embedded.is_none(),
                "it holds strings as raw or external data"
            );
            return Ok(());
        };
        let typed = tensor.take_typed_data()?;
        let inline = match tensor.raw_data.take() {
            Some(raw) if !raw.is_empty() => raw,
            _ => typed,
        };
        let entries = ExternalEntries(take(&mut tensor.external_data));
        let embedded = tensor.embedded.take();
        tensor.data_location = None;

        if is_external {
            return self.locate_external(tensor, &entries, length);
        }
        if let Some(range) = embedded {
            check_length(tensor, range.length)?;
            self.split(tensor, MODEL_FILE, range.offset);
            return Ok(());
        }
        check_length(tensor, inline.len() as u64)?;
        if inline.len() <= INLINE_BYTES {
            tensor.raw_data = Some(inline);
            return Ok(());
        }
        for chunk in inline.chunks(PIECE_BYTES) {
            let digest = (self.put)(chunk)?;
            tensor.pieces.push(Piece::new(digest, chunk.len() as u64));
        }
        Ok(())
    }

    fn locate_external(
        &mut self,
        tensor: &mut TensorProto,
        entries: &ExternalEntries,
        length: u64,
    ) -> Result<()> {
        let stated = entries.number("length")?;
        if stated > 0 {
            check_length(tensor, stated)?;
        }
        let location = entries
            .text("location")
            .context("it is marked as external data but has no location")?;
        let offset = entries.number("offset")?;
        let file = self.data_file(location)?;
        file.check_reaches(offset.saturating_add(length))?;
        if length > INLINE_BYTES as u64 {
            self.split(tensor, file.index, offset);
        } else {
            tensor.raw_data = Some(self.read_small(&file, offset, length)?);
        }
        Ok(())
    }

    fn data_file(&mut self, location: &str) -> Result<ExternalFile> {
        let location = inside_folder(location)?;
        if let Some(file) = self.data_files.get(&location) {
            return Ok(file.clone());
        }
        let path = (self.find_data_file)(&location)?;
        let file = ExternalFile {
            index: self.data_files.len() + 1,
            size: fs_err::metadata(&path)?.len(),
            path,
        };
        self.data_files.insert(location, file.clone());
        Ok(file)
    }

    fn read_small(&mut self, file: &ExternalFile, offset: u64, length: u64) -> Result<Vec<u8>> {
        let mut open = match self.open_file.take() {
            Some(open) if open.index == file.index => open,
            _ => OpenDataFile {
                index: file.index,
                reader: BufReader::new(File::open(&file.path)?),
                position: 0,
            },
        };
        let mut bytes = vec![0; length as usize];
        // Unlike `seek`, this keeps what is buffered.
        Seek::seek_relative(&mut open.reader, offset as i64 - open.position as i64)?;
        open.reader.read_exact(&mut bytes)?;
        open.position = offset + length;
        self.open_file = Some(open);
        Ok(bytes)
    }

    /// Cuts a tensor that lies at `offset` into pieces, whose digests are yet to be found.
    fn split(&mut self, tensor: &mut TensorProto, file: usize, offset: u64) {
        let total = tensor.byte_length();
        for start in (0..total).step_by(PIECE_BYTES) {
            let length = (total - start).min(PIECE_BYTES as u64);
            self.extents.push(Extent {
                file,
                offset: offset + start,
                length,
            });
            tensor.pieces.push(Piece {
                digest: Vec::new(),
                length,
            });
        }
    }
}

impl ExternalFile {
    fn check_reaches(&self, end: u64) -> Result<()> {
        if end <= self.size {
            return Ok(());
        }
        let path = self.path.display();
        if is_lfs_pointer(&head_of(File::open(&self.path)?)?) {
            bail!(
                "its data file {path} is a Git LFS pointer; run `git lfs pull` to fetch the real file"
            );
        }
        bail!(
            "its data file {path} is cut short: {} bytes of at least {end}; download or copy it again",
            self.size
        )
    }
}

fn check_length(tensor: &TensorProto, stated: u64) -> Result<()> {
    let length = tensor.byte_length();
    ensure!(
        stated == length,
        "{} {:?} takes {length} bytes, but it has {stated}; export the model again",
        tensor.element().as_str_name(),
        tensor.dims
    );
    Ok(())
}

/// `location` without `.` and `..`, provided that it stays in the model's folder.
pub fn inside_folder(location: &str) -> Result<String> {
    let has_drive = cfg!(windows) && location.as_bytes().get(1) == Some(&b':');
    if location.starts_with(['/', '\\']) || has_drive {
        return Err(outside_folder(location));
    }
    let mut parts = Vec::new();
    for part in location.split(std::path::is_separator) {
        match part {
            "" | "." => {}
            ".." => {
                if parts.pop().is_none() {
                    return Err(outside_folder(location));
                }
            }
            _ => parts.push(part),
        }
    }
    ensure!(
        !parts.is_empty(),
        "its data location `{location}` names no file"
    );
    Ok(parts.join("/"))
}

fn outside_folder(location: &str) -> anyhow::Error {
    anyhow!(
        "its data file `{location}` is outside the model's folder; save the model with its data beside it"
    )
}
