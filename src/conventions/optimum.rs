//! Optimum's `ort_config.json`, and the recipe that does what `optimum-cli onnxruntime quantize` does with it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::ops::pattern_for;
use crate::spelling::escaped;

pub const CONFIG_FILE: &str = "ort_config.json";
/// What Optimum quantizes unless a config says otherwise.
const OPERATORS: [&str; 7] = [
    "Conv",
    "MatMul",
    "Attention",
    "LSTM",
    "Gather",
    "Transpose",
    "EmbedLayerNormalization",
];

#[derive(Default, Deserialize)]
pub struct OrtConfig {
    #[serde(default)]
    use_external_data_format: bool,
    quantization: QuantizationSection,
}

/// In the order in which Optimum writes the keys.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct QuantizationSection {
    activations_dtype: String,
    activations_symmetric: bool,
    format: String,
    is_static: bool,
    mode: String,
    nodes_to_exclude: Vec<String>,
    nodes_to_quantize: Vec<String>,
    operators_to_quantize: Vec<String>,
    per_channel: bool,
    qdq_add_pair_to_weight: bool,
    qdq_dedicated_pair: bool,
    qdq_op_type_per_channel_support_to_axis: Value,
    reduce_range: bool,
    weights_dtype: String,
    weights_symmetric: bool,
}

impl Default for QuantizationSection {
    fn default() -> Self {
        Self {
            activations_dtype: "QUInt8".to_owned(),
            activations_symmetric: false,
            format: "QOperator".to_owned(),
            is_static: false,
            mode: "IntegerOps".to_owned(),
            nodes_to_exclude: Vec::new(),
            nodes_to_quantize: Vec::new(),
            operators_to_quantize: OPERATORS.map(str::to_owned).into(),
            per_channel: false,
            qdq_add_pair_to_weight: false,
            qdq_dedicated_pair: false,
            qdq_op_type_per_channel_support_to_axis: json!({ "MatMul": 1 }),
            reduce_range: false,
            weights_dtype: "QInt8".to_owned(),
            weights_symmetric: true,
        }
    }
}

impl OrtConfig {
    /// The presets differ only in the type of weights: `--avx2` has unsigned ones.
    pub fn preset(is_unsigned: bool, per_channel: bool) -> Self {
        let weights_dtype = if is_unsigned { "QUInt8" } else { "QInt8" };
        Self {
            use_external_data_format: false,
            quantization: QuantizationSection {
                weights_dtype: weights_dtype.to_owned(),
                per_channel,
                ..QuantizationSection::default()
            },
        }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let root: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        // A config that is only about optimization has the section too, but empty.
        ensure!(
            root["quantization"].get("is_static").is_some(),
            "it has no `quantization` section"
        );
        let mut config: Self = serde_path_to_error::deserialize(root)?;
        config.quantization.check()?;
        if config.quantization.operators_to_quantize.is_empty() {
            config.quantization.operators_to_quantize = OPERATORS.map(str::to_owned).into();
        }
        Ok(config)
    }

    pub fn to_json(&self) -> Result<Vec<u8>> {
        let root = json!({
            "one_external_file": true,
            "opset": null,
            "optimization": {},
            "quantization": self.quantization,
            "use_external_data_format": self.use_external_data_format,
        });
        Ok(format!("{}\n", serde_json::to_string_pretty(&root)?).into_bytes())
    }

    /// The text of a recipe for `models`, which are paths by their stems.
    pub fn recipe(&self, models: &BTreeMap<String, String>) -> Result<String> {
        let mut sources = BTreeMap::new();
        let mut file_names = BTreeMap::new();
        for (stem, path) in models {
            // `*` would make the name a glob. The outputs keep the stem as it is.
            let mut name = stem.replace('*', "_");
            while name != *stem && (models.contains_key(&name) || sources.contains_key(&name)) {
                name.push('_');
            }
            let output = escaped(&format!("{stem}_quantized.onnx"));
            let keys = json!({ "output": output, "data_file": format!("{output}.data") });
            file_names.insert(name.clone(), keys);
            sources.insert(name, escaped(path));
        }
        let settings = &self.quantization;
        let step = json!({
            "op": "int8-dynamic",
            "for": file_names,
            "external_data": if self.use_external_data_format { "true" } else { "auto" },
            "weight_type": if settings.weights_dtype == "QUInt8" { "uint8" } else { "int8" },
            "symmetric": settings.weights_symmetric,
            "per_channel": settings.per_channel,
            "reduce_range": settings.reduce_range,
            "activation_matmuls": true,
            "ops": settings.operators()?,
            "exclude": node_patterns(&settings.nodes_to_exclude),
            "only": node_patterns(&settings.nodes_to_quantize),
            "allow_unmatched": true,
        });
        let recipe = json!({
            "include": ["std:transformers-files"],
            "models": sources,
            "steps": { "quantized": step },
        });
        toml::to_string(&recipe).context("cannot write the recipe")
    }
}

impl QuantizationSection {
    /// Refuses what an `int8-dynamic` step cannot do.
    fn check(&self) -> Result<()> {
        ensure!(
            !self.is_static,
            "static quantization needs sample data; write a recipe with an `int8-static` step"
        );
        ensure!(
            self.mode == "IntegerOps"
                && self.activations_dtype == "QUInt8"
                && !self.activations_symmetric,
            "dynamic quantization needs the `mode` IntegerOps and asymmetric QUInt8 activations"
        );
        ensure!(
            matches!(self.weights_dtype.as_str(), "QInt8" | "QUInt8"),
            "`weights_dtype` must be QInt8 or QUInt8"
        );
        Ok(())
    }

    /// The step's `ops`.
    fn operators(&self) -> Result<Vec<&'static str>> {
        let listed = &self.operators_to_quantize;
        let mut operators: Vec<&str> = OPERATORS
            .into_iter()
            .filter(|operator| listed.iter().any(|name| name == operator))
            .collect();
        ensure!(
            !operators.is_empty(),
            "`operators_to_quantize` has none of {}",
            OPERATORS.join(", ")
        );
        // Optimum splits each Gemm into a MatMul and an Add before it quantizes.
        if operators.contains(&"MatMul") {
            operators.push("Gemm");
        }
        Ok(operators)
    }
}

/// Patterns for the nodes that Optimum knows by these names.
fn node_patterns(names: &[String]) -> Vec<String> {
    let mut patterns = Vec::new();
    for name in names {
        patterns.push(escaped(&pattern_for(name)));
        // The MatMul that Optimum splits off a Gemm has the Gemm's name with this ending.
        if let Some(gemm) = name.strip_suffix("_MatMul") {
            patterns.push(escaped(&pattern_for(gemm)));
        }
    }
    patterns
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_written_config_reads_back_the_same() {
        let written = OrtConfig::preset(true, true).to_json().unwrap();
        let read = OrtConfig::parse(str::from_utf8(&written).unwrap()).unwrap();
        assert_eq!(read.to_json().unwrap(), written);
    }

    #[test]
    fn a_gemm_counts_as_the_matmul_that_optimum_makes_of_it() {
        let section = json!({
            "is_static": false,
            "operators_to_quantize": ["Add", "MatMul"],
            "nodes_to_exclude": ["dense_MatMul"],
        });
        let config = OrtConfig::parse(&json!({ "quantization": section }).to_string()).unwrap();
        let recipe: Value = toml::from_str(&config.recipe(&BTreeMap::new()).unwrap()).unwrap();
        let step = &recipe["steps"]["quantized"];
        assert_eq!(step["ops"], json!(["MatMul", "Gemm"]));
        assert_eq!(step["exclude"], json!(["dense_MatMul", "dense"]));
    }
}
