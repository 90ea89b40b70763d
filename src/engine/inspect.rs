//! Facts about a model, from its graph alone. Nothing is hashed or cached, so size does not matter.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::{Context as _, Result, bail};
use fs_err::File;
use indexmap::IndexMap;
use serde::Serialize;
use serde_json::json;

use super::inputs::source::find_data_file;
use crate::digest::Digest;
use crate::onnx::{Extent, Graph, Interface, ModelProto, Piece, SourceModel, TensorProto};
use crate::ops::{self, Context, OpKind};
use crate::source::{Hub, Location};

pub struct Inspected {
    pub facts: Facts,
    tensors: HashMap<String, TensorProto>,
    files: Files,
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
    /// Tensors by element type, and nodes by operator with the tensors that they read. Largest first.
    pub types: IndexMap<String, Tally>,
    pub ops: IndexMap<String, Tally>,
    pub tensors: Vec<Tensor>,
    /// The size of each usual variant with default options, roughly.
    pub variants: IndexMap<&'static str, u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
pub struct Tally {
    pub count: usize,
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct Tensor {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: String,
    pub bytes: u64,
}

/// Finds pieces by made-up digests.
struct Files {
    paths: Vec<PathBuf>,
    extents: HashMap<Digest, Extent>,
    /// Pieces that the file holds in a typed field, decoded.
    decoded: tempfile::TempDir,
}

impl Inspected {
    pub fn read(location: &Location, hub: &Hub) -> Result<Self> {
        let path = location
            .fetch(hub)?
            .with_context(|| format!("{location} does not exist"))?;
        let (model, files) =
            Files::read(location, path, hub).with_context(|| format!("cannot read {location}"))?;
        let bytes = files
            .paths
            .iter()
            .map(|path| Ok(fs_err::metadata(path)?.len()))
            .sum::<Result<u64>>()?;
        let graph = Graph::new(model.clone())?;
        let (mut types, mut ops, mut readers) = (BTreeMap::new(), BTreeMap::new(), HashMap::new());
        for node in graph.node_ids() {
            tally(&mut ops, graph[node].op_type(), 1, 0);
            // The last reader is the one beyond any Identity or Transpose.
            let weights = graph[node]
                .inputs
                .iter()
                .flatten()
                .filter_map(|input| graph.weight(*input));
            readers.extend(weights.map(|weight| (weight.source, graph[node].op_type())));
        }
        let (mut listed, mut tensors) = (Vec::new(), HashMap::new());
        for (value, tensor) in graph
            .value_ids()
            .filter_map(|value| Some((value, graph.constant(value)?)))
        {
            let (element, bytes) = (tensor.element().label(), tensor.byte_length());
            tally(&mut types, &element, 1, bytes);
            readers
                .get(&value)
                .into_iter()
                .for_each(|op| tally(&mut ops, op, 0, bytes));
            // Branches may use one name for tensors of their own.
            let mut name = graph[value].name.clone();
            while tensors.contains_key(&name) {
                name.push('\'');
            }
            listed.push(Tensor {
                name: name.clone(),
                ty: format!("{element}{:?}", tensor.dims),
                bytes,
            });
            tensors.insert(name, tensor.clone());
        }
        listed.sort_by_key(|tensor| Reverse(tensor.bytes));
        let (mut types, mut ops) = (IndexMap::from_iter(types), IndexMap::from_iter(ops));
        [&mut types, &mut ops]
            .iter_mut()
            .for_each(|all| all.sort_by_key(|_, tally| Reverse((tally.bytes, tally.count))));
        let domain = |name: &str| if name.is_empty() { "ai.onnx" } else { name }.to_owned();
        let facts = Facts {
            path: location.to_string(),
            bytes,
            data_files: files.paths.len() - 1,
            ir_version: model.ir_version(),
            producer: format!("{} {}", model.producer_name(), model.producer_version())
                .trim()
                .to_owned(),
            opsets: model
                .opset_import
                .iter()
                .map(|import| (domain(import.domain()), import.version()))
                .collect(),
            metadata: model
                .metadata_props
                .iter()
                .map(|entry| (entry.key().to_owned(), entry.value().to_owned()))
                .collect(),
            interface: Interface::of(&model),
            types,
            ops,
            tensors: listed,
            variants: variants(&model, bytes, &files)?,
        };
        Ok(Self {
            facts,
            tensors,
            files,
        })
    }

    pub fn has_same_values(&self, _: &Self, _: &str) -> Result<bool> {
        Ok(false)
    }
}

fn tally(tallies: &mut BTreeMap<String, Tally>, key: &str, count: usize, bytes: u64) {
    let tally = tallies.entry(key.to_owned()).or_default();
    (tally.count, tally.bytes) = (tally.count + count, tally.bytes + bytes);
}

fn variants(_: &ModelProto, _: u64, _: &Files) -> Result<IndexMap<&'static str, u64>> {
    Ok(IndexMap::new())
}

impl Files {
    fn read(location: &Location, path: PathBuf, hub: &Hub) -> Result<(ModelProto, Self)> {
        let mut paths = vec![path.clone()];
        let mut files = Self {
            paths: Vec::new(),
            extents: HashMap::new(),
            decoded: tempfile::tempdir()?,
        };
        let mut data_file = |name: &str| {
            find_data_file(hub, location, &path, name).inspect(|found| paths.push(found.clone()))
        };
        let source = SourceModel::read(&path, &mut data_file, &|bytes| Ok(Digest::of(bytes)))?;
        let digests: Vec<Digest> = source
            .extents
            .iter()
            .map(Digest::of_json)
            .collect::<Result<_, _>>()?;
        (files.paths, files.extents) = (
            paths,
            digests
                .iter()
                .copied()
                .zip(source.extents.clone())
                .collect(),
        );
        Ok((source.with_digests(&digests), files))
    }
}
