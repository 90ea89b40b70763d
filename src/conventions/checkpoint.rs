//! A transformers checkpoint, and the lines of a recipe that export it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::exporters::{CHECKPOINT_FOLDER, CheckpointConfig, EXPORT_FOLDER, Exporter};
use super::model_folder::{files_table, source_entry};
use crate::consumers::transformers_js::CONFIG;
use crate::paths::has_extension;
use crate::spelling;

/// How transformers names its weights, by their start and end. It loads the first kind that it finds.
const WEIGHT_NAMES: [(&str, &str); 2] = [("model", ".safetensors"), ("pytorch_model", ".bin")];
const GENERATION_CONFIG: &str = "generation_config.json";
/// How the names of tokenizers' and processors' files start, or end.
const SIDE_FILE_STARTS: [&str; 9] = [
    "added_tokens",
    "chat_template",
    "merges",
    "normalizer",
    "preprocessor_config",
    "processor_config",
    "special_tokens_map",
    "tokenizer",
    "vocab",
];
const SIDE_FILE_EXTENSIONS: [&str; 3] = [".model", ".spm", ".tiktoken"];
const SENTENCE_MODULES: &str = "modules.json";

/// How uv finds its settings, its index, its cache, a Python and the way out of a network.
const UV_VARIABLES: &str = r#"[
    "UV_CACHE_DIR", "UV_CONFIG_FILE", "UV_DEFAULT_INDEX", "UV_EXTRA_INDEX_URL", "UV_HTTP_TIMEOUT", "UV_INDEX",
    "UV_INDEX_URL", "UV_NATIVE_TLS", "UV_OFFLINE", "UV_PYTHON_INSTALL_DIR", "UV_PYTHON_INSTALL_MIRROR",
    "UV_TORCH_BACKEND", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "APPDATA", "LOCALAPPDATA",
    "SSL_CERT_DIR", "SSL_CERT_FILE",
    "ALL_PROXY", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "all_proxy", "http_proxy", "https_proxy", "no_proxy",
]"#;

pub struct Checkpoint<'a> {
    pub exporter: Exporter,
    /// Those that the exporter reads.
    files: Vec<&'a str>,
}

impl<'a> Checkpoint<'a> {
    /// `names` are those of a folder's files, and `named_file` is the one that the user named.
    pub fn of(
        names: &'a [String],
        named_file: Option<&str>,
        fetch: &dyn Fn(&str) -> Result<PathBuf>,
    ) -> Result<Self> {
        let has = |file: &str| names.iter().any(|name| name == file);
        let weights = weight_files(names, named_file);
        if let Some(file) = named_file {
            ensure!(
                !weights.is_empty(),
                "it is a checkpoint and no ONNX model, and `init` exports only weights named model.safetensors or \
                 pytorch_model.bin; rename {file}, or export it first"
            );
        }
        ensure!(
            has(CONFIG) && !weights.is_empty(),
            "it has a checkpoint but no ONNX model, and `init` exports only those of transformers, with a {CONFIG} \
             and a model.safetensors or pytorch_model.bin; export one first, and name that"
        );
        // Python writes infinities, which JSON lacks.
        let text = fs_err::read_to_string(fetch(CONFIG)?)?.replace("Infinity", "0");
        let config: CheckpointConfig = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .with_context(|| format!("cannot read {CONFIG}"))?;
        let mut files = weights;
        let names = names.iter().map(String::as_str);
        files.extend(names.filter(|name| is_side_file(name)));
        Ok(Self {
            exporter: Exporter::for_config(&config, has(SENTENCE_MODULES))?,
            files,
        })
    }

    /// Whether the export will have what `generate` needs. Exporters make a tokenizer.json of the older files too.
    pub fn can_generate(&self) -> bool {
        let has_tokenizer =
            |name: &&str| name.starts_with("tokenizer") || name.starts_with("vocab");
        self.exporter.makes_decoder() && self.files.iter().any(has_tokenizer)
    }

    /// The step, and the models that it makes.
    pub fn export_tables(&self) -> String {
        let mut run = String::new();
        for line in self.exporter.command() {
            let arguments = Vec::from_iter(line.into_iter().map(spelling::literal));
            run += &format!("    {},\n", arguments.join(", "));
        }
        let mut text = format!(
            "\n# uv fetches {}, in these versions, into a cache of its own.\n\
             [steps.export]\nop = \"command\"\nrun = [\n{run}]\n\
             env = {{ HF_HUB_OFFLINE = \"1\" }}\npass_env = {UV_VARIABLES}\n\
             outputs = [\"{EXPORT_FOLDER}\"]\n\
             \n# qbuild fetches these, so that the lock file can pin them.\n[steps.export.inputs]\n",
            self.exporter.name()
        );
        for file in &self.files {
            text += &source_entry(&format!("{CHECKPOINT_FOLDER}/{file}"), file);
        }
        text += "\n[models]\n";
        for model in self.exporter.models() {
            text += &format!("{model} = \"step://export/{EXPORT_FOLDER}/{model}.onnx\"\n");
        }
        text
    }

    /// The table of what transformers.js reads and the builder does not write.
    pub fn missing_configs(&self) -> String {
        if self.exporter != Exporter::Builder {
            return String::new();
        }
        let mut configs = vec![CONFIG, GENERATION_CONFIG];
        configs.retain(|file| self.files.contains(file));
        files_table(&configs)
    }
}

/// With the index of their shards, if they have any. A file that the user `named` must be among them.
fn weight_files<'a>(files: &'a [String], named: Option<&str>) -> Vec<&'a str> {
    for (start, end) in WEIGHT_NAMES {
        let is_weights = |name: &&str| {
            let name = name.strip_suffix(".index.json").unwrap_or(name);
            let middle = name
                .strip_prefix(start)
                .and_then(|rest| rest.strip_suffix(end));
            // Between these, a shard has its number, and another precision its name.
            middle.is_some_and(|middle| {
                middle.is_empty()
                    || middle.trim_start_matches(end).starts_with('-') && middle.contains("-of-")
            })
        };
        let found = Vec::from_iter(files.iter().map(String::as_str).filter(is_weights));
        let has_weights = found.iter().any(|name| name.ends_with(end));
        if has_weights && named.is_none_or(|named| found.contains(&named)) {
            return found;
        }
    }
    Vec::new()
}

fn is_side_file(name: &str) -> bool {
    let has_start = SIDE_FILE_STARTS.iter().any(|start| name.starts_with(start));
    let has_end = SIDE_FILE_EXTENSIONS
        .iter()
        .any(|end| has_extension(name, end));
    !name.contains('/') && (matches!(name, CONFIG | GENERATION_CONFIG) || has_start || has_end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_kind_of_weights_is_fetched() {
        let shards = [
            "model-00001-of-00002.safetensors",
            "model.safetensors.index.json",
        ];
        let others = [
            "pytorch_model.bin",
            "model.fp16.safetensors",
            "training_args.bin",
        ];
        let files = Vec::from_iter(shards.iter().chain(&others).map(|name| name.to_string()));
        assert_eq!(weight_files(&files, None), shards);
        assert_eq!(weight_files(&files[2..], None), ["pytorch_model.bin"]);
    }
}
