//! Which graphs in the output folder read a data file, whoever wrote them.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use parking_lot::Mutex;

use super::receipt::Receipts;
use crate::onnx::data_locations;
use crate::paths::{is_model_name, with_slashes};

/// The graphs of one folder, by the data files that they read.
type GraphsByDataFile = HashMap<String, Vec<String>>;

#[derive(Default)]
pub(super) struct DataReaders {
    /// Names of models that may lack the usual extension.
    known_models: Mutex<BTreeSet<String>>,
    /// Each folder is read once in a run. The graphs that the run adds read only their own data.
    folders: Mutex<HashMap<String, GraphsByDataFile>>,
}

impl DataReaders {
    pub fn add_models(&self, names: impl Iterator<Item = String>) {
        self.known_models.lock().extend(names);
    }

    pub fn of(&self, receipts: &Receipts, data_file: &str) -> Vec<String> {
        let mut graphs = Vec::new();
        let mut folders = self.folders.lock();
        // A data file lies in its graph's folder or below it.
        for folder in Path::new(data_file).ancestors().skip(1).map(with_slashes) {
            let index = folders
                .entry(folder)
                .or_insert_with_key(|folder| self.index(receipts, folder));
            graphs.extend(index.get(data_file).into_iter().flatten().cloned());
        }
        graphs.retain(|graph| {
            let data_files = data_files_of(receipts, graph);
            data_files.iter().any(|name| name == data_file)
        });
        graphs
    }

    /// The names of the models that lie directly in `folder`.
    pub fn models_in(&self, receipts: &Receipts, folder: &str) -> Vec<String> {
        let Ok(entries) = std::fs::read_dir(receipts.path(folder)) else {
            return Vec::new();
        };
        let known_models = self.known_models.lock();
        let mut models = Vec::new();
        for entry in entries.flatten() {
            let name = with_slashes(&Path::new(folder).join(entry.file_name()));
            if (is_model_name(&name) || known_models.contains(&name)) && entry.path().is_file() {
                models.push(name);
            }
        }
        models.sort();
        models
    }

    fn index(&self, receipts: &Receipts, folder: &str) -> GraphsByDataFile {
        let mut index = GraphsByDataFile::new();
        for graph in self.models_in(receipts, folder) {
            for data_file in data_files_of(receipts, &graph) {
                index.entry(data_file).or_default().push(graph.clone());
            }
        }
        index
    }
}

/// By their names in the output folder. A receipt spares reading the graph.
pub(super) fn data_files_of(receipts: &Receipts, graph: &str) -> Vec<String> {
    if let Some(receipt) = receipts.intact(graph) {
        let data_files = receipt.data_files().iter();
        return data_files.map(|file| file.name.clone()).collect();
    }
    let locations = data_locations(&receipts.path(graph)).into_iter();
    locations
        .map(|location| with_slashes(&Path::new(graph).with_file_name(location)))
        .collect()
}
