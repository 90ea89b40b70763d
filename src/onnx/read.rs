//! Reads a model file into its canonical form: small tensors raw and inline, large ones as pieces.
//! That form is the same however the file stored its weights.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fs_err::File;
use prost::Message;

use super::pieces::INLINE_BYTES;
use super::proto::tensor_proto::DataLocation;
use super::{Graph, ModelProto, PIECE_BYTES, Piece, TensorProto, diagnose, visit, wire};
use crate::digest::Digest;

/// Where the bytes of one piece lie. `file` indexes the model's files, of which the model itself is the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Extent {
    pub file: usize,
    pub offset: u64,
    pub length: u64,
}

/// A model whose pieces are located but not yet hashed.
pub struct SourceModel {
    model: ModelProto,
    /// The place of each piece that has no digest yet, in the order of the tensors.
    pub extents: Vec<Extent>,
}

impl SourceModel {
    /// `data_file` finds a data file by its checked relative path, and is asked once for each.
    /// `put` stores pieces that no file holds in raw form.
    pub fn read(
        path: &Path,
        data_file: &mut dyn FnMut(&str) -> Result<PathBuf>,
        put: &dyn Fn(&[u8]) -> Result<Digest>,
    ) -> Result<Self> {
        let file = File::open(path)?;
        let length = file.metadata()?.len();
        let mut model = parse(file, length)?;
        let mut locator = Locator {
            data_file,
            put,
            files: HashMap::new(),
            extents: Vec::new(),
        };
        visit::try_each(&mut model, |tensor| locator.locate(tensor))?;
        Graph::new(model.clone())?;
        Ok(Self {
            model,
            extents: locator.extents,
        })
    }

    /// The encoded canonical model, given the digest of each extent.
    #[allow(dead_code, reason = "for callers that store the model")]
    pub fn encode_with_digests(self, digests: &[Digest]) -> Result<Vec<u8>> {
        Ok(self.with_digests(digests).encode_to_vec())
    }

    /// The canonical model, given the digest of each extent.
    pub fn with_digests(mut self, digests: &[Digest]) -> ModelProto {
        let pieces = visit::tensors(&mut self.model)
            .into_iter()
            .flat_map(|found| &mut found.tensor.pieces);
        for (piece, digest) in pieces.filter(|piece| piece.digest.is_empty()).zip(digests) {
            *piece = Piece::new(*digest, piece.length);
        }
        self.model
    }
}

/// A model without the bytes of its large tensors. Its data files need not be there.
pub fn read_outline(path: &Path) -> Result<ModelProto> {
    parse(File::open(path)?, fs_err::metadata(path)?.len())
}

/// The data files that the model at `path` names, in order. Empty if it cannot be read.
pub fn data_locations(path: &Path) -> Vec<String> {
    let mut model = path
        .is_file()
        .then(|| read_outline(path))
        .and_then(Result::ok)
        .unwrap_or_default();
    let entries = visit::tensors(&mut model)
        .into_iter()
        .flat_map(|found| std::mem::take(&mut found.tensor.external_data));
    let locations = entries
        .filter(|entry| entry.key() == "location")
        .filter_map(|entry| inside_folder(entry.value()).ok());
    locations
        .collect::<indexmap::IndexSet<String>>()
        .into_iter()
        .collect()
}

pub(super) fn parse(mut file: impl Read + Seek, length: u64) -> Result<ModelProto> {
    let head = head_of(&mut file)?;
    let decode = || {
        let model = ModelProto::decode(&wire::strip_weights(file, length)?[..])?;
        ensure!(
            model.graph.is_some(),
            "it has no graph: it is cut short, or not an ONNX model"
        );
        // Operator sets follow the graph, so a cut at its end leaves valid protobuf.
        ensure!(
            !model.opset_import.is_empty(),
            "it imports no operator set: it is cut short, or older than IR 3"
        );
        Ok(model)
    };
    decode().map_err(|error| diagnose::mistaken_file(&head).map_or(error, |cause| anyhow!(cause)))
}

fn head_of(file: &mut (impl Read + Seek)) -> Result<Vec<u8>> {
    let mut head = Vec::new();
    file.take(64).read_to_end(&mut head)?;
    file.rewind()?;
    Ok(head)
}

struct Locator<'a> {
    data_file: &'a mut dyn FnMut(&str) -> Result<PathBuf>,
    put: &'a dyn Fn(&[u8]) -> Result<Digest>,
    /// The index, path and size of each data file.
    files: HashMap<String, (usize, PathBuf, u64)>,
    extents: Vec<Extent>,
}

impl Locator<'_> {
    fn locate(&mut self, tensor: &mut TensorProto) -> Result<()> {
        let is_external = tensor.data_location() == DataLocation::External;
        let Some(length) = tensor.checked_byte_length()? else {
            ensure!(
                !is_external && tensor.embedded.is_none(),
                "it holds strings as raw or external data"
            );
            return Ok(());
        };
        let typed = tensor.take_typed_data()?;
        let bytes = tensor
            .raw_data
            .take()
            .filter(|raw| !raw.is_empty())
            .unwrap_or(typed);
        let (external_data, embedded) = (
            std::mem::take(&mut tensor.external_data),
            tensor.embedded.take(),
        );
        tensor.data_location = None;
        let entry = |key| {
            external_data
                .iter()
                .rfind(|entry| entry.key() == key)
                .map(|entry| entry.value())
        };
        let number = |key| {
            entry(key).map(|text| {
                text.parse::<u64>()
                    .with_context(|| format!("its {key} is `{text}`"))
            })
        };
        let stated = match embedded {
            _ if is_external => number("length")
                .transpose()?
                .filter(|stated| *stated > 0)
                .unwrap_or(length),
            Some(range) => range.length,
            None => bytes.len() as u64,
        };
        let (element, dims) = (tensor.element().as_str_name(), &tensor.dims);
        ensure!(
            stated == length,
            "{element} {dims:?} takes {length} bytes, but it has {stated}; export the model again"
        );

        if is_external {
            let location =
                entry("location").context("it is marked as external data but has no location")?;
            self.locate_external(
                tensor,
                location,
                number("offset").transpose()?.unwrap_or(0),
                length,
            )?;
        } else if let Some(range) = embedded {
            self.split(
                tensor,
                Extent {
                    file: 0,
                    offset: range.offset,
                    length,
                },
            );
        } else if bytes.len() <= INLINE_BYTES {
            tensor.raw_data = Some(bytes);
        } else {
            for chunk in bytes.chunks(PIECE_BYTES) {
                tensor
                    .pieces
                    .push(Piece::new((self.put)(chunk)?, chunk.len() as u64));
            }
        }
        Ok(())
    }

    fn locate_external(
        &mut self,
        tensor: &mut TensorProto,
        location: &str,
        offset: u64,
        length: u64,
    ) -> Result<()> {
        let location = inside_folder(location)?;
        if !self.files.contains_key(&location) {
            let path = (self.data_file)(&location)?;
            let size = fs_err::metadata(&path)?.len();
            self.files
                .insert(location.clone(), (self.files.len() + 1, path, size));
        }
        let (file, path, size) = &self.files[&location];
        let end = offset.saturating_add(length);
        if end > *size {
            let head = head_of(&mut File::open(path)?)?;
            if diagnose::is_lfs_pointer(&head) {
                bail!(
                    "its data file {} is a Git LFS pointer; run `git lfs pull` to fetch the real file",
                    path.display()
                );
            }
            bail!(
                "its data file {} is cut short: {size} bytes of at least {end}; download or copy it again",
                path.display()
            );
        }
        if length > INLINE_BYTES as u64 {
            self.split(
                tensor,
                Extent {
                    file: *file,
                    offset,
                    length,
                },
            );
            return Ok(());
        }
        let (mut file, mut bytes) = (File::open(path)?, vec![0; length as usize]);
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut bytes)?;
        tensor.raw_data = Some(bytes);
        Ok(())
    }

    fn split(&mut self, tensor: &mut TensorProto, whole: Extent) {
        for start in (0..whole.length).step_by(PIECE_BYTES) {
            let length = (whole.length - start).min(PIECE_BYTES as u64);
            self.extents.push(Extent {
                offset: whole.offset + start,
                length,
                ..whole
            });
            tensor.pieces.push(Piece {
                digest: Vec::new(),
                length,
            });
        }
    }
}

/// `location` without `.` and `..`, provided that it stays in the model's folder.
fn inside_folder(location: &str) -> Result<String> {
    let outside = || {
        anyhow!(
            "its data file `{location}` is outside the model's folder; save the model with its data beside it"
        )
    };
    if location.starts_with(['/', '\\'])
        || location
            .get(1..)
            .is_some_and(|rest| rest.starts_with([':']) && cfg!(windows))
    {
        return Err(outside());
    }
    let mut parts = Vec::new();
    for part in location.split(std::path::is_separator) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop().ok_or_else(outside)?),
            _ => parts.push(part),
        }
    }
    ensure!(
        !parts.is_empty(),
        "its data location `{location}` names no file"
    );
    Ok(parts.join("/"))
}
