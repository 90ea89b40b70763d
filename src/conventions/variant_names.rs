//! Tells by its name that a file is converted already.

/// Before a number of bits, these name a type.
const TYPE_PREFIXES: [&str; 12] = [
    "q", "int", "uint", "qint", "quint", "bnb", "nf", "fp", "mxfp", "nvfp", "bf", "float",
];
const METHODS: [&str; 7] = ["quantized", "qdq", "awq", "gptq", "hqq", "rtn", "f16"];
/// Elsewhere in a name, these may mean anything.
const LAST_WORDS: [&str; 7] = ["auto", "quant", "opt", "O1", "O2", "O3", "O4"];

/// Such as `model_q8f16`, `encoder.int8`, and sentence-transformers' `model_O2` and `model_qint8_arm64`.
pub fn is_variant(stem: &str) -> bool {
    let words: Vec<&str> = stem.split(['_', '.', '-']).skip(1).collect();
    let is_telling = |word: &&str| {
        let word = word.to_lowercase();
        METHODS.contains(&word.as_str()) || is_narrow_type(&word)
    };
    words.iter().any(is_telling) || words.last().is_some_and(|last| LAST_WORDS.contains(last))
}

/// It may end in the type of the arithmetic, as `q4f16` does.
fn is_narrow_type(word: &str) -> bool {
    TYPE_PREFIXES.iter().any(|prefix| {
        let Some(rest) = word.strip_prefix(prefix) else {
            return false;
        };
        let (bits, arithmetic) = rest.split_at(rest.find('f').unwrap_or(rest.len()));
        matches!(bits.parse::<u32>(), Ok(1..=8 | 16))
            && matches!(arithmetic, "" | "f16" | "fp16" | "f32")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn converted_models_are_known_by_their_names() {
        let endings = "_q4 .int8 _O2 _qint8_arm64 _q8f16 _q2 _q1f16 _uint8f16 _bf16 -FP16 _Q4_K_M _int8_static _bnb4";
        for ending in endings.split(' ') {
            assert!(is_variant(&format!("model{ending}")), "{ending}");
        }
        let sources = "opt model int8_teacher decoder_model_merged model_fp32 model_float32 my-opt-125m net_q net_q2024";
        for stem in sources.split(' ') {
            assert!(!is_variant(stem), "{stem}");
        }
    }
}
