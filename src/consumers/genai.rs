//! onnxruntime-genai loads the one file that `genai_config.json` names. Its folder can serve another consumer too.

use anyhow::{Context, Result};
use serde_json::Value;

use super::consumer::without_mark;
use crate::paths::model_stem;

pub const CONFIG: &str = "genai_config.json";
/// The variants that suit its CPU build, best first.
const PREFERRED_VARIANTS: [&str; 2] = ["q4", "int4"];

/// One result that a recipe publishes.
pub struct RecipeOutput<'a> {
    pub name: &'a str,
    /// The location of the model that it is made from.
    pub source: String,
}

/// The config with each part's `filename` set to a published variant of that part. `None` if that changes nothing.
pub fn config_for(original: &[u8], outputs: &[RecipeOutput]) -> Result<Option<Vec<u8>>> {
    let stated: Value = serde_json::from_slice(without_mark(original))
        .with_context(|| format!("the source's {CONFIG} is not JSON"))?;
    let mut config = stated.clone();
    let parts = config.get_mut("model").and_then(Value::as_object_mut);
    for part in parts.into_iter().flat_map(|parts| parts.values_mut()) {
        if let Some(Value::String(file)) = part.get_mut("filename")
            && let Some(variant) = best_variant(file, outputs)
        {
            *file = variant.to_owned();
        }
    }
    if config == stated {
        return Ok(None);
    }
    Ok(Some(
        (serde_json::to_string_pretty(&config)? + "\n").into_bytes(),
    ))
}

/// A file that is published under its stated name stays.
fn best_variant<'a>(file: &str, outputs: &[RecipeOutput<'a>]) -> Option<&'a str> {
    if outputs.iter().any(|output| output.name == file) {
        return None;
    }
    let file_name = |path: &str| path.rsplit(['/', '\\']).next().map(str::to_owned);
    let of_file = outputs
        .iter()
        .filter(|output| file_name(&output.source) == file_name(file));
    let rank = |name: &&str| {
        let variant = model_stem(name).and_then(|stem| stem.rsplit(['_', '.', '-', '/']).next());
        let place = PREFERRED_VARIANTS
            .iter()
            .position(|preferred| Some(*preferred) == variant);
        place.unwrap_or(PREFERRED_VARIANTS.len())
    };
    of_file.map(|output| output.name).min_by_key(rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_four_bit_variant_of_the_stated_file_comes_first() {
        let output = |name, source: &str| RecipeOutput {
            name,
            source: source.to_owned(),
        };
        let outputs = [
            output("onnx/text_q4f16.onnx", "export/text.onnx"),
            output("onnx/vision_fp16.onnx", "export/vision.onnx"),
            output("onnx/text_q4.onnx", "export/text.onnx"),
        ];
        assert_eq!(
            best_variant("text.onnx", &outputs),
            Some("onnx/text_q4.onnx")
        );
        assert_eq!(
            best_variant("vision.onnx", &outputs),
            Some("onnx/vision_fp16.onnx")
        );
        assert_eq!(best_variant("onnx/text_q4f16.onnx", &outputs), None);
        assert_eq!(best_variant("speech.onnx", &outputs), None);
    }
}
