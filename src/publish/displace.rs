//! A graph must never meet another build's data. This decides what becomes of the graphs that read a file
//! which is about to be written.

use anyhow::{Result, bail};

use super::condition::{Condition, file_condition};
use super::findings::Staleness;
use super::folder::OutputFolder;
use super::receipt::Receipt;
use super::record::OutputKind;
use crate::digest::sha256;

/// The recipe's own graphs that read one of the output's new files, and so must go first. It fails if such a
/// file is the data of somebody else's model. The caller holds the folder's lock.
pub(super) fn graphs_to_displace(folder: &OutputFolder, output: &Receipt) -> Result<Vec<String>> {
    let mut graphs = Vec::new();
    if output.data_files().iter().any(|file| file.is_new) {
        graphs.push(output.name().to_owned());
    }
    for file in output.files.iter().filter(|file| file.is_new) {
        for graph in folder.readers.of(&folder.receipts, &file.name) {
            if graphs.contains(&graph) {
                continue;
            }
            if is_own_graph(folder, &graph) {
                graphs.push(graph);
            } else if had_data_file(folder, output.name(), &file.name) {
                // People copy a graph, or rewrite it, and leave it on the original's data.
                folder.note_stale(Staleness::LostItsData, [graph.as_str()]);
            } else {
                bail!(
                    "{} is the data of {}, which is no output of this recipe; move that model away, \
                     or choose another `data_file`",
                    file.name,
                    folder.path(&graph).display()
                );
            }
        }
    }
    graphs.retain(|graph| folder.path(graph).symlink_metadata().is_ok());
    Ok(graphs)
}

/// One that the recipe builds, or that it built and nobody has changed.
fn is_own_graph(folder: &OutputFolder, graph: &str) -> bool {
    if folder.expected_kind(graph) == Some(OutputKind::Model) {
        return true;
    }
    folder.record.read().iter().any(|line| {
        line.name() == graph
            && folder.owner.is_among(&line.recipes)
            && file_condition(&folder.path(graph), &line.files[0], &|path| {
                Ok(sha256(path)?)
            }) > Condition::Changed
    })
}

fn had_data_file(folder: &OutputFolder, output: &str, data_file: &str) -> bool {
    folder.record.read().iter().any(|line| {
        line.name() == output && line.data_files().iter().any(|file| file.name == data_file)
    })
}
