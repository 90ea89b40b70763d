//! onnxruntime-genai loads the one file that `genai_config.json` names. Its folder can serve another consumer too.

use serde_json::Value;

use super::consumer::{json_text, without_mark};
use crate::paths::model_stem;
use crate::source::Location;

pub const CONFIG: &str = "genai_config.json";
/// The variants that suit its CPU build, best first.
const PREFERRED_VARIANTS: [&str; 2] = ["q4", "int4"];

/// One of a recipe's results that is in the output folder.
pub struct PresentOutput<'a> {
    pub name: &'a str,
    /// The model that it is made from.
    pub source: &'a Location,
}

/// The file of the model that writes text from tokens alone, if the config has one.
pub fn lone_decoder(config: &[u8]) -> Option<String> {
    let config: Value = serde_json::from_slice(without_mark(config)).ok()?;
    let model = &config["model"];
    if model.get("encoder").is_some() || model.get("embedding").is_some() {
        return None;
    }
    Some(model["decoder"]["filename"].as_str()?.to_owned())
}

/// The config with each part's `filename` set to a variant of that part. `None` if that changes nothing.
pub fn config_for(
    original: &[u8],
    location: &Location,
    outputs: &[PresentOutput],
) -> serde_json::Result<Option<Vec<u8>>> {
    let stated: Value = serde_json::from_slice(without_mark(original))?;
    let mut config = stated.clone();
    let parts = config.get_mut("model").and_then(Value::as_object_mut);
    for part in parts.into_iter().flat_map(|parts| parts.values_mut()) {
        // A file that is published under its stated name stays.
        if let Some(Value::String(file)) = part.get_mut("filename")
            && !outputs.iter().any(|output| output.name == file)
            && let Some(variant) = best_variant(&location.sibling(file), outputs)
        {
            *file = variant.to_owned();
        }
    }
    if config == stated {
        return Ok(None);
    }
    Ok(Some(json_text(&config)?))
}

fn best_variant<'a>(model: &Location, outputs: &[PresentOutput<'a>]) -> Option<&'a str> {
    let rank = |name: &&str| {
        let variant = model_stem(name).and_then(|stem| stem.rsplit(['_', '.', '-', '/']).next());
        let place = PREFERRED_VARIANTS
            .iter()
            .position(|preferred| Some(*preferred) == variant);
        place.unwrap_or(PREFERRED_VARIANTS.len())
    };
    let of_model = outputs.iter().filter(|output| output.source == model);
    of_model.map(|output| output.name).min_by_key(rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_four_bit_variant_of_the_stated_file_comes_first() {
        let [text, vision, speech] =
            ["text", "vision", "speech"].map(|name| Location::Local(name.into()));
        let output = |name, source| PresentOutput { name, source };
        let outputs = [
            output("onnx/text_q4f16.onnx", &text),
            output("onnx/vision_fp16.onnx", &vision),
            output("onnx/text_q4.onnx", &text),
        ];
        assert_eq!(best_variant(&text, &outputs), Some("onnx/text_q4.onnx"));
        assert_eq!(
            best_variant(&vision, &outputs),
            Some("onnx/vision_fp16.onnx")
        );
        assert_eq!(best_variant(&speech, &outputs), None);
    }
}
