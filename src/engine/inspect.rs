//! Facts about a model, from its graph. Nothing is hashed or cached, so its size hardly matters.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use fs_err::File;
use indexmap::IndexMap;

use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::Serialize;
use tempfile::TempDir;

use super::inputs::{data_file_of, require_beside};
use super::work::Conversion;
use crate::digest::Digest;
use crate::onnx::{
    Extent, Graph, Interface, Piece, SourceModel, TensorProto, lay_out, read_encoded_outline,
};
use crate::ops::{self, Context};
use crate::source::{Hub, Location};
use crate::tensors::{Evaluator, PieceReader, TensorStorage};

pub struct Inspected {
    pub facts: Facts,
    tensors: HashMap<String, TensorProto>,
    files: UnhashedFiles,
    pool: ThreadPool,
}

#[derive(Serialize)]
pub struct Facts {
    pub path: String,
    /// With the data files.
    pub bytes: u64,
    pub data_files: usize,
    pub ir_version: i64,
    pub producer: String,
    pub opsets: IndexMap<String, i64>,
    pub metadata: IndexMap<String, String>,
    #[serde(flatten)]
    pub interface: Interface,
    /// Tensors by element type, largest first.
    pub types: IndexMap<String, Tally>,
    /// Nodes by operator, with the tensors that they read, largest first.
    pub ops: IndexMap<String, Tally>,
    pub tensors: Vec<TensorFacts>,
    /// The size of each usual variant with default options, roughly.
    pub variants: IndexMap<&'static str, u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
pub struct Tally {
    pub count: usize,
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct TensorFacts {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: String,
    pub bytes: u64,
}

impl Inspected {
    pub fn read(location: &Location, hub: &Hub) -> Result<Self> {
        let path = location
            .fetch(hub)?
            .with_context(|| format!("{location} does not exist"))?;
        let (encoded, files) = UnhashedFiles::read(location, path, hub)
            .with_context(|| format!("cannot read {location}"))?;
        let model = read_encoded_outline(&encoded)?;
        let graph = Graph::decode(&encoded)?;
        let pool = ThreadPoolBuilder::new().build()?;
        let tensors = tensors_by_name(&graph);
        let mut listed: Vec<TensorFacts> = tensors
            .iter()
            .map(|(name, tensor)| TensorFacts::of(name, tensor))
            .collect();
        listed.sort_by_key(|tensor| Reverse(tensor.bytes));

        let mut facts = Facts {
            path: location.to_string(),
            bytes: 0,
            data_files: files.paths.len() - 1,
            ir_version: model.ir_version(),
            producer: format!("{} {}", model.producer_name(), model.producer_version())
                .trim()
                .to_owned(),
            opsets: IndexMap::new(),
            metadata: IndexMap::new(),
            interface: Interface::of(&encoded)?,
            types: tally_types(tensors.values()),
            ops: tally_operators(&graph),
            tensors: listed,
            variants: forecast_variants(&encoded, Evaluator::new(&files, &pool)),
        };
        for path in &files.paths {
            facts.bytes += fs_err::metadata(path)?.len();
        }
        for import in &model.opset_import {
            let domain = if import.domain().is_empty() {
                "ai.onnx"
            } else {
                import.domain()
            };
            facts.opsets.insert(domain.to_owned(), import.version());
        }
        for entry in &model.metadata_props {
            facts
                .metadata
                .insert(entry.key().to_owned(), entry.value().to_owned());
        }
        Ok(Self {
            facts,
            tensors: tensors.into_iter().collect(),
            files,
            pool,
        })
    }

    /// Whether two models have the same bytes in a tensor that has one name, type and shape in both.
    pub fn has_same_values(&self, other: &Self, name: &str) -> Result<bool> {
        const STEP: u64 = 256 << 10;
        let length = self.tensors[name].byte_length();
        for start in (0..length).step_by(STEP as usize) {
            let count = STEP.min(length - start) as usize;
            if self.read_bytes(name, start, count)? != other.read_bytes(name, start, count)? {
                return Ok(false);
            }
        }
        Ok(self.tensors[name].string_data == other.tensors[name].string_data)
    }

    fn read_bytes(&self, tensor: &str, start: u64, count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; count];
        Evaluator::new(&self.files, &self.pool).read_bytes(
            &self.tensors[tensor],
            start,
            &mut bytes,
        )?;
        Ok(bytes)
    }
}

impl TensorFacts {
    fn of(name: &str, tensor: &TensorProto) -> Self {
        Self {
            name: name.to_owned(),
            ty: format!("{}{:?}", tensor.element().label(), tensor.dims),
            bytes: tensor.byte_length(),
        }
    }
}

fn tensors_by_name(graph: &Graph) -> IndexMap<String, TensorProto> {
    let mut tensors = IndexMap::new();
    for value in graph.value_ids() {
        let Some(tensor) = graph.constant(value) else {
            continue;
        };
        // Branches may use one name for tensors of their own.
        let mut name = graph[value].name.to_string();
        while tensors.contains_key(&name) {
            name.push('\'');
        }
        tensors.insert(name, tensor.clone());
    }
    tensors
}

fn tally_types<'a>(tensors: impl Iterator<Item = &'a TensorProto>) -> IndexMap<String, Tally> {
    let mut tallies: BTreeMap<String, Tally> = BTreeMap::new();
    for tensor in tensors {
        let tally = tallies.entry(tensor.element().label()).or_default();
        tally.count += 1;
        tally.bytes += tensor.byte_length();
    }
    largest_first(tallies)
}

fn tally_operators(graph: &Graph) -> IndexMap<String, Tally> {
    let mut tallies: BTreeMap<String, Tally> = BTreeMap::new();
    let mut last_readers = HashMap::new();
    for node in graph.node_ids() {
        let operator = graph[node].op_type();
        tallies.entry(operator.to_owned()).or_default().count += 1;
        // The last reader is the one beyond any Identity or Transpose.
        for weight in graph[node]
            .inputs
            .iter()
            .flatten()
            .filter_map(|input| graph.weight(*input))
        {
            last_readers.insert(
                weight.source,
                (operator, weight.tensor(graph).byte_length()),
            );
        }
    }
    for (operator, bytes) in last_readers.into_values() {
        tallies.entry(operator.to_owned()).or_default().bytes += bytes;
    }
    largest_first(tallies)
}

fn largest_first(tallies: BTreeMap<String, Tally>) -> IndexMap<String, Tally> {
    let mut tallies = IndexMap::from_iter(tallies);
    tallies.sort_by_key(|_, tally| Reverse((tally.bytes, tally.count)));
    tallies
}

/// Applies each usual variant's ops, which only describe their tensors, and takes the size of the result.
/// Leaves out the variants that the model cannot have.
fn forecast_variants(model: &[u8], evaluator: Evaluator) -> IndexMap<&'static str, u64> {
    let mut sizes = IndexMap::new();
    for variant in ops::USUAL_VARIANTS {
        let converted = variant.apply(model, &Context::plain(evaluator));
        if let Ok((graph, data_files)) =
            converted.and_then(|model| lay_out(&model, &Conversion::default_layout()))
        {
            let data_bytes: u64 = data_files.iter().map(|(_, plan)| plan.length).sum();
            sizes.insert(variant.name, graph.length + data_bytes);
        }
    }
    sizes
}

/// A model's files, whose pieces have made-up digests.
struct UnhashedFiles {
    paths: Vec<PathBuf>,
    extents: HashMap<Digest, Extent>,
    /// Holds the pieces that no file has in raw form.
    scratch: TempDir,
}

impl UnhashedFiles {
    fn read(location: &Location, path: PathBuf, hub: &Hub) -> Result<(Vec<u8>, Self)> {
        let mut files = Self {
            paths: Vec::new(),
            extents: HashMap::new(),
            scratch: tempfile::tempdir()?,
        };
        let mut paths = vec![path.clone()];
        let mut add_data_file = |name: &str| {
            let found = data_file_of(hub, location, name)?;
            require_beside(&path, &found)?;
            paths.push(found.clone());
            Ok(found)
        };
        let source = SourceModel::read(&path, &mut add_data_file, &|bytes| files.put(bytes))?;
        let digests: Vec<Digest> = source
            .extents
            .iter()
            .map(Digest::of_json)
            .collect::<Result<_, _>>()?;
        files.paths = paths;
        files.extents = digests
            .iter()
            .copied()
            .zip(source.extents.iter().copied())
            .collect();
        Ok((source.with_digests(&digests)?, files))
    }
}

impl TensorStorage for UnhashedFiles {
    fn open(&self, piece: &Piece) -> Result<PieceReader> {
        let (path, start) = match self.extents.get(&piece.id()?) {
            Some(extent) => (self.paths[extent.file].clone(), extent.offset),
            None => (self.scratch.path().join(piece.id()?.to_string()), 0),
        };
        Ok(PieceReader {
            file: Box::new(File::open(path)?),
            start,
        })
    }

    fn put(&self, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        fs_err::write(self.scratch.path().join(digest.to_string()), bytes)?;
        Ok(digest)
    }

    /// A forecast takes large tensors to hold ordinary weights, rather than read them.
    fn float_range(&self, _: &Piece) -> Option<(f32, f32)> {
        Some((-1.0, 1.0))
    }
}
