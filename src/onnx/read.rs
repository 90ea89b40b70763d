//! Reads a model file into its canonical form: small tensors raw and inline, large ones as pieces.
//! That form is the same however the file stored its weights.

use std::io::Seek;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use fs_err::File;
use indexmap::IndexSet;
use prost::Message;

use super::diagnose::{head_of, mistaken_file};
use super::encoded::EncodedModel;
use super::graph::Graph;
use super::locate::{Extent, Locator, inside_folder};
use super::proto::{ModelProto, Piece};
use super::visit::{Encoding, each_tensor, map_tensors, rewrite_tensors};
use super::wire::strip_weights;
use crate::digest::Digest;

/// A model whose pieces are located but not yet hashed.
pub struct SourceModel {
    encoded: Vec<u8>,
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
        let mut locator = Locator::new(data_file, put);
        let encoded = rewrite_tensors(&read_without_weights(path)?, Encoding::Foreign, |found| {
            locator.locate(found.tensor)
        })?;
        // A broken graph is refused here, whatever a step would have done with it.
        Graph::decode(&encoded)?;
        Ok(Self {
            encoded,
            extents: locator.extents,
        })
    }

    /// The encoded canonical model, given the digest of each extent.
    pub fn with_digests(self, digests: &[Digest]) -> Result<Vec<u8>> {
        if self.extents.is_empty() {
            return Ok(self.encoded);
        }
        let mut digests = digests.iter();
        map_tensors(&self.encoded, |tensor| {
            for piece in &mut tensor.pieces {
                if piece.digest.is_empty()
                    && let Some(digest) = digests.next()
                {
                    *piece = Piece::new(*digest, piece.length);
                }
            }
            Ok(())
        })
    }
}

/// A model without the bytes of its large tensors. Its data files need not be there.
pub fn read_outline(path: &Path) -> Result<ModelProto> {
    Ok(ModelProto::decode(&read_without_weights(path)?[..])?)
}

impl Graph {
    /// For looking at the structure of a file. Its large tensors cannot be read.
    pub fn outline_of(path: &Path) -> Result<Self> {
        Self::decode(&read_without_weights(path)?)
    }
}

/// The data files that the model at `path` names, in order. Empty if it cannot be read.
pub fn data_locations(path: &Path) -> Vec<String> {
    read_data_locations(path).unwrap_or_default()
}

fn read_data_locations(path: &Path) -> Result<Vec<String>> {
    let mut locations = IndexSet::new();
    each_tensor(&read_without_weights(path)?, |tensor| {
        for entry in &tensor.external_data {
            if entry.key() == "location"
                && let Ok(location) = inside_folder(entry.value())
            {
                locations.insert(location);
            }
        }
    })?;
    Ok(locations.into_iter().collect())
}

/// The encoded model, with the place in the file for the data of each large tensor.
pub(super) fn read_without_weights(path: &Path) -> Result<Vec<u8>> {
    // Opening a pipe would wait for its writer.
    ensure!(
        fs_err::metadata(path)?.is_file(),
        "it is not a regular file"
    );
    let mut file = File::open(path)?;
    let head = head_of(&mut file)?;
    file.rewind()?;
    strip_whole_model(file).map_err(|error| match mistaken_file(&head) {
        Some(cause) => anyhow!(cause),
        None => error,
    })
}

fn strip_whole_model(file: File) -> Result<Vec<u8>> {
    let length = file.metadata()?.len();
    let encoded = strip_weights(file, length)?;
    let model = EncodedModel::split(&encoded)?;
    ensure!(
        model.graph.is_some(),
        "it has no graph: it is cut short, or not an ONNX model"
    );
    // Operator sets follow the graph, so a cut at its end leaves valid protobuf.
    ensure!(
        !model.rest.opset_import.is_empty(),
        "it imports no operator set: it is cut short, or older than IR 3"
    );
    Ok(encoded)
}
