//! What the fuzz targets run: any bytes into each parser that qbuild has of its own. Errors are fine; panics are not.

use std::io::Write;
use std::sync::LazyLock;

use anyhow::{Result, bail};
use prost::Message;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde_json::json;

use crate::digest::Digest;
use crate::onnx::{DataFiles, Graph, ModelProto, Opset, Piece, PieceStore, SourceModel, lay_out};
use crate::ops::{Calibration, Context, OP_KINDS};
use crate::recipe::{LoadOptions, Recipe};
use crate::runtime::Header;
use crate::source::Network;

static POOL: LazyLock<ThreadPool> = LazyLock::new(|| {
    ThreadPoolBuilder::new()
        .num_threads(1)
        .use_current_thread()
        .build()
        .expect("a pool of one thread")
});

struct NoPieces;

impl PieceStore for NoPieces {
    fn open(&self, _: &Piece) -> Result<(fs_err::File, u64)> {
        bail!("only small tensors are fuzzed")
    }

    fn put(&self, bytes: &[u8]) -> Result<Digest> {
        Ok(Digest::of(bytes))
    }
}

/// Reads a model, and puts it through every op that needs no samples.
pub fn model(bytes: &[u8]) {
    let mut file = tempfile::NamedTempFile::new().expect("a temporary file");
    file.write_all(bytes).expect("room for it");
    let path = file.path().to_owned();
    // The file stands in for its own data files.
    let Ok(source) = SourceModel::read(&path, &mut |_| Ok(path.clone()), &|bytes| {
        NoPieces.put(bytes)
    }) else {
        return;
    };
    let digests = vec![Digest::of(b""); source.extents.len()];
    let model = source.with_digests(&digests);
    let _ = Graph::new(model.clone()).and_then(|mut graph| {
        graph
            .require_opset(Opset::V13)
            .and_then(|()| graph.into_model())
    });
    let context = Context {
        pool: &POOL,
        lab: None,
        store: &NoPieces,
        through_program: &|_, _| bail!("no program runs"),
        progress: &|_, _| (),
    };
    let is_odd = bytes.len() % 2 == 1;
    for kind in OP_KINDS.iter().filter(|kind| kind.name != "command") {
        let options = json!({
            "per_channel": is_odd, "activation_matmuls": is_odd, "keep_io_types": is_odd, "min_elements": 1, "ops": ["MatMul", "Gemm", "Conv", "Gather"],
        });
        let op = kind
            .configure(if bytes.len() % 4 < 2 {
                options
            } else {
                json!({})
            })
            .expect("valid options")
            .op;
        if op.calibration() != Calibration::Required
            && let Ok((result, _)) = op.apply(model.clone(), &context)
        {
            let _ = lay_out(
                &result.encode_to_vec(),
                &DataFiles {
                    wanted: Some(is_odd),
                    name: "data".into(),
                    chunk_bytes: Some(2000),
                },
            );
        }
    }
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
            arrays
                .iter()
                .flat_map(|array| array.numbers())
                .for_each(|number| _ = number.whole::<i32>());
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
    let _ = crate::conventions::sherpa::check(&encoder, &encoder, bytes);
}
