//! The recipes inside the binary, which are included as `std:NAME`.

use super::error::Result;
use super::item::Item;
use crate::suggest;

pub const BUILT_IN_PREFIX: &str = "std:";

pub struct BuiltInRecipe {
    pub name: &'static str,
    text: &'static str,
}

macro_rules! built_in_recipes {
    ($($name:literal,)*) => {
        &[$(BuiltInRecipe {
            name: $name,
            text: include_str!(concat!("../../recipes/std/", $name, ".toml")),
        }),*]
    };
}

pub const BUILT_IN_RECIPES: &[BuiltInRecipe] = built_in_recipes![
    "diffusers",
    "onnx-asr",
    "onnx-community",
    "optimix",
    "piper",
    "sherpa",
    "sherpa-canary",
    "sherpa-kokoro",
    "sherpa-matcha",
    "sherpa-moonshine",
    "sherpa-nemo-ctc",
    "sherpa-paraformer",
    "sherpa-piper",
    "sherpa-sense-voice",
    "sherpa-silero-vad",
    "sherpa-speech",
    "sherpa-vits",
    "sherpa-voice",
    "sherpa-whisper",
    "sherpa-zipformer",
    "sherpa-zipformer-ctc",
    "transformers-files",
];

pub fn built_in_text(name: &str, include: &Item) -> Result<&'static str> {
    if let Some(recipe) = BUILT_IN_RECIPES.iter().find(|recipe| recipe.name == name) {
        return Ok(recipe.text);
    }
    let known: Vec<&str> = BUILT_IN_RECIPES.iter().map(|recipe| recipe.name).collect();
    let help = match suggest::nearest(name, known.iter().copied()) {
        Some(nearest) => format!("did you mean `std:{nearest}`?"),
        None => format!("expected one of `std:{}`", known.join("`, `std:")),
    };
    Err(include
        .error(format!("there is no built-in recipe `std:{name}`"))
        .help(help))
}
