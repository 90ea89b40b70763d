//! What the fuzz targets run: any bytes into each parser that qbuild has of its own. Errors are fine; panics are not.

use std::io::Write;
use std::sync::LazyLock;

use anyhow::Result;

use rayon::{ThreadPool, ThreadPoolBuilder};
use serde_json::json;

use crate::onnx::{DataFiles, Graph, ModelProto, Opset, SourceModel, lay_out};
use crate::ops::{Calibration, Context, OP_KINDS};
use crate::recipe::{LoadOptions, Recipe};
use crate::samples::Header;
use crate::source::Network;
use crate::tensors::{Evaluator, MemoryStorage, TensorStorage};

static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
    ThreadPoolBuilder::new()
        .num_threads(1)
        .use_current_thread()
        .build()
        .expect("a pool of one thread")
});

/// Reads a model, and puts it through every op that needs no samples.
pub fn model(bytes: &[u8]) {
    let storage = MemoryStorage::default();
    let Ok(model) = read_model(bytes, &storage) else {
        return;
    };
    let _ = raise_opset(&model);
    let context = Context::plain(Evaluator::new(&storage, &POOL));
    // The input's length picks the options, so that the fuzzer reaches them all.
    let is_odd = bytes.len() % 2 == 1;
    let mut options = json!({});
    if bytes.len() % 4 < 2 {
        options = json!({
            "per_channel": is_odd,
            "activation_matmuls": is_odd,
            "keep_io_types": is_odd,
            "min_elements": 1,
            "ops": ["MatMul", "Gemm", "Conv", "Gather"],
        });
    }
    let layout = DataFiles {
        wanted: Some(is_odd),
        name: "data".into(),
        chunk_bytes: Some(2000),
    };
    for kind in OP_KINDS.iter().filter(|kind| kind.name != "command") {
        let op = kind.configure(options.clone()).expect("valid options").op;
        if op.calibration() != Calibration::Required
            && let Ok(converted) = op.apply(&model, &context)
        {
            let _ = lay_out(&converted.model, &layout);
        }
    }
}

/// The file stands in for its own data files.
fn read_model(bytes: &[u8], storage: &MemoryStorage) -> Result<Vec<u8>> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(bytes)?;
    let path = file.path().to_owned();
    let source = SourceModel::read(&path, &mut |_| Ok(path.clone()), &|piece| {
        storage.put(piece)
    })?;
    let mut digests = Vec::new();
    for extent in &source.extents {
        digests.push(storage.put(&bytes[extent.offset as usize..][..extent.length as usize])?);
    }
    source.with_digests(&digests)
}

fn raise_opset(model: &[u8]) -> Result<Vec<u8>> {
    let mut graph = Graph::decode(model)?;
    graph.require_opset(Opset::NEWEST)?;
    graph.encode()
}

/// The last line is a `--set`.
pub fn recipe(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let (text, last) = text.rsplit_once('\n').unwrap_or((&text, ""));
    let overrides = Vec::from_iter(
        last.split_once('=')
            .map(|(name, value)| (name.to_owned(), value.to_owned())),
    );
    if let Err(error) = Recipe::from_text(
        "recipe.toml",
        text.to_owned(),
        &LoadOptions {
            overrides,
            network: Network::Offline,
            ..LoadOptions::default()
        },
    ) {
        error.render(false);
    }
}

/// A `.npy` array, and a `tokens.txt`.
pub fn samples(bytes: &[u8]) {
    let mut data = bytes;
    if let Ok(header) = Header::read(&mut data, bytes.len() as u64) {
        let first_rows = header.shape.first().map(|count| 0..(*count).min(3));
        for arrays in [None, first_rows]
            .into_iter()
            .flat_map(|rows| header.read_rows(&mut { data }, rows))
        {
            for array in &arrays {
                if array.dtype.is_string() {
                    _ = array.strings();
                } else {
                    array.numbers().for_each(|number| _ = number.whole::<i32>());
                }
            }
        }
    }
    let entries = [
        "vocab_size",
        "subsampling_factor",
        "pred_rnn_layers",
        "pred_hidden",
    ]
    .map(|key| (key, "2"));
    let entry = |(key, value): (&str, &str)| crate::onnx::proto::StringStringEntryProto {
        key: Some(key.into()),
        value: Some(value.into()),
    };
    let metadata_props = entries
        .into_iter()
        .chain([("model_type", "EncDecRNNTBPEModel")])
        .map(entry)
        .collect();
    let encoder = ModelProto {
        metadata_props,
        ..ModelProto::default()
    };
    let _ = crate::consumers::sherpa::nemo_transducer::check(&encoder, &encoder, bytes);
}
