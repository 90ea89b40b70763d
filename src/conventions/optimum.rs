//! Optimum's `ort_config.json`, and the recipe that does what `optimum-cli onnxruntime quantize` does with it.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::spelling::escaped;

pub const CONFIG: &str = "ort_config.json";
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
    quantization: Quantization,
}

/// In the order in which Optimum writes the keys.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Quantization {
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

impl Default for Quantization {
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
    pub fn preset(unsigned: bool, per_channel: bool) -> Self {
        let weights_dtype = if unsigned { "QUInt8" } else { "QInt8" }.to_owned();
        Self {
            quantization: Quantization {
                weights_dtype,
                per_channel,
                ..Quantization::default()
            },
            ..Self::default()
        }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let root: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        ensure!(
            root["quantization"].get("is_static").is_some(),
            "it has no `quantization` section"
        );
        let mut config: Self = serde_path_to_error::deserialize(root)?;
        let quantization = &mut config.quantization;
        ensure!(
            !quantization.is_static,
            "static quantization needs sample data; write a recipe with an `int8-static` step"
        );
        if (
            &*quantization.mode,
            &*quantization.activations_dtype,
            quantization.activations_symmetric,
        ) != ("IntegerOps", "QUInt8", false)
        {
            bail!(
                "dynamic quantization needs the `mode` IntegerOps and asymmetric QUInt8 activations"
            );
        }
        ensure!(
            ["QInt8", "QUInt8"].contains(&&*quantization.weights_dtype),
            "`weights_dtype` must be QInt8 or QUInt8"
        );
        if quantization.operators_to_quantize.is_empty() {
            quantization.operators_to_quantize = Quantization::default().operators_to_quantize;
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
        Ok((serde_json::to_string_pretty(&root)? + "\n").into_bytes())
    }

    /// `models` are each a stem and a path.
    pub fn recipe(&self, models: &[(String, String)]) -> Result<String> {
        let quantization = &self.quantization;
        // Optimum splits Gemm first, and knows the result as a MatMul with a longer name.
        let patterns = |names: &[String]| -> Vec<String> {
            let names = names
                .iter()
                .flat_map(|name| [Some(name.as_str()), name.strip_suffix("_MatMul")])
                .flatten();
            names
                .map(|name| escaped(&crate::ops::pattern_for(name)))
                .collect()
        };
        let mut ops: Vec<&str> = OPERATORS
            .into_iter()
            .filter(|op| {
                quantization
                    .operators_to_quantize
                    .iter()
                    .any(|listed| listed == op)
            })
            .collect();
        ensure!(
            !ops.is_empty(),
            "`operators_to_quantize` has none of {}",
            OPERATORS.join(", ")
        );
        ops.extend(ops.contains(&"MatMul").then_some("Gemm"));
        let recipe = json!({
            "include": ["std:transformers-files"],
            "models": models.iter().map(|(stem, path)| (stem.clone(), escaped(path).into())).collect::<serde_json::Map<_, _>>(),
            "steps": { "quantized": {
                "op": "int8-dynamic",
                "output": "{model}_quantized.onnx",
                "external_data": if self.use_external_data_format { "true" } else { "auto" },
                "data_file": "{model}_quantized.onnx.data",
                "weight_type": if quantization.weights_dtype == "QUInt8" { "uint8" } else { "int8" },
                "symmetric": quantization.weights_symmetric,
                "per_channel": quantization.per_channel,
                "reduce_range": quantization.reduce_range,
                "activation_matmuls": true,
                "ops": ops,
                "exclude": patterns(&quantization.nodes_to_exclude),
                "only": patterns(&quantization.nodes_to_quantize),
                "allow_unmatched": true,
            } },
        });
        toml::to_string(&recipe).context("cannot write the recipe")
    }
}
