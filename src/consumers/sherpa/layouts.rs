//! The models of each family, and the metadata that sherpa-onnx 2.0.4 reads from each.

use super::keys::Keys;
use super::keys::Kind::{NumberList, OneOf, Positive, Text, Whole, WholeList};
use super::rules::{self, Rule, ZIPFORMER_LISTS};
use super::tokens::TOKENS;
use crate::consumers::piper::CONFIG_ENDING;
use crate::recipe::SherpaFamily;

pub const PROGRAM: &str = "sherpa-onnx";

/// One way to divide a family's model into files.
pub struct Layout {
    pub family: SherpaFamily,
    /// Its built-in recipe is `std:sherpa-NAME`.
    pub name: &'static str,
    /// A model is the first of these that its name fits.
    pub parts: &'static [Part],
    /// The ends of the names of the other files that it needs.
    pub files: &'static [&'static str],
    /// By any of these, a folder is recognised. Without any, the models' names are enough.
    pub marks: &'static [Mark],
}

pub enum Mark {
    /// The start of the metadata `model_type`.
    ModelType(&'static str),
    Key(&'static str),
    Input(&'static str),
}

pub struct Part {
    pub role: &'static str,
    /// A model's name has one of these in it.
    pub words: &'static [&'static str],
    pub is_optional: bool,
    pub required: &'static [Keys],
    /// Also required, of a model that streams.
    pub streaming: &'static [Keys],
    /// Their absence gets a warning.
    pub advised: &'static [Keys],
    /// What the keys' kinds cannot say.
    pub rules: &'static [Rule],
}

const MODEL: Part = Part {
    role: "model",
    words: &[""],
    is_optional: false,
    required: &[],
    streaming: &[],
    advised: &[],
    rules: &[],
};
const ENCODER: Part = named("encoder", &["encode"]);
const DECODER: Part = named("decoder", &["decode"]);

const fn named(role: &'static str, words: &'static [&'static str]) -> Part {
    Part {
        role,
        words,
        ..MODEL
    }
}

pub const NEMO_STREAMING: &[Keys] = &[
    Keys(Positive, &["window_size", "chunk_shift"]),
    Keys(
        Whole,
        &[
            "cache_last_channel_dim1",
            "cache_last_channel_dim2",
            "cache_last_channel_dim3",
        ],
    ),
    Keys(
        Whole,
        &[
            "cache_last_time_dim1",
            "cache_last_time_dim2",
            "cache_last_time_dim3",
        ],
    ),
];
const ZIPFORMER_CHUNKS: Keys = Keys(Positive, &["T", "decode_chunk_len"]);
const FUNASR_FRAMES: Keys = Keys(
    Positive,
    &["vocab_size", "lfr_window_size", "lfr_window_shift"],
);
const FUNASR_STATISTICS: Keys = Keys(NumberList, &["neg_mean", "inv_stddev"]);
const VOICE_RATE: Keys = Keys(Positive, &["sample_rate"]);
const VITS_KEYS: &[Keys] = &[
    VOICE_RATE,
    Keys(Whole, &["n_speakers"]),
    Keys(Text, &["comment", "language"]),
];

/// The first that fits is taken, so a layout comes before any that has fewer parts or wider marks.
#[rustfmt::skip]
pub static LAYOUTS: &[Layout] = &[
    Layout {
        family: SherpaFamily::Zipformer,
        name: "zipformer",
        parts: &[
            Part {
                streaming: &[Keys(OneOf(&["zipformer2"]), &["model_type"]), ZIPFORMER_CHUNKS, Keys(WholeList, ZIPFORMER_LISTS)],
                rules: &[rules::one_entry_for_each_stack],
                ..ENCODER
            },
            Part {
                required: &[Keys(Positive, &["vocab_size", "context_size"])],
                rules: &[rules::a_line_for_any_token],
                ..DECODER
            },
            named("joiner", &["joiner"]),
        ],
        files: &[TOKENS],
        marks: &[Mark::ModelType("zipformer"), Mark::Key("context_size")],
    },
    Layout {
        family: SherpaFamily::Moonshine,
        name: "moonshine",
        parts: &[
            named("uncached_decoder", &["uncached_decode"]),
            named("cached_decoder", &["cached_decode"]),
            ENCODER,
        ],
        files: &[TOKENS],
        marks: &[],
    },
    Layout {
        family: SherpaFamily::Whisper,
        name: "whisper",
        parts: &[
            Part {
                required: &[
                    Keys(Positive, &["n_mels", "n_text_layer", "n_text_ctx", "n_text_state", "n_vocab"]),
                    Keys(Whole, &["sot", "eot", "blank_id", "translate", "transcribe", "no_timestamps", "no_speech"]),
                    Keys(Whole, &["is_multilingual"]),
                    Keys(WholeList, &["sot_sequence"]),
                ],
                rules: &[rules::a_token_for_each_language],
                ..ENCODER
            },
            DECODER,
        ],
        files: &[TOKENS],
        marks: &[Mark::ModelType("whisper"), Mark::Key("n_text_ctx"), Mark::Input("mel")],
    },
    Layout {
        family: SherpaFamily::Canary,
        name: "canary",
        parts: &[
            Part {
                required: &[
                    Keys(OneOf(&["EncDecMultiTaskModel"]), &["model_type"]),
                    Keys(Positive, &["vocab_size", "subsampling_factor", "feat_dim"]),
                ],
                advised: &[Keys(OneOf(&["per_feature", ""]), &["normalize_type"])],
                rules: &[rules::a_line_for_each_token],
                ..ENCODER
            },
            DECODER,
        ],
        files: &[TOKENS],
        marks: &[Mark::ModelType("EncDecMultiTaskModel"), Mark::Input("decoder_mems_list_0")],
    },
    Layout {
        family: SherpaFamily::Paraformer,
        name: "paraformer",
        parts: &[
            Part {
                required: &[
                    FUNASR_FRAMES,
                    FUNASR_STATISTICS,
                    Keys(Positive, &["encoder_output_size", "decoder_num_blocks", "decoder_kernel_size"]),
                ],
                rules: &[rules::statistics_for_each_feature],
                ..ENCODER
            },
            DECODER,
        ],
        files: &[TOKENS],
        marks: &[Mark::Key("lfr_window_size"), Mark::Input("acoustic_embeds")],
    },
    Layout {
        family: SherpaFamily::Moonshine,
        name: "moonshine",
        parts: &[ENCODER, named("merged_decoder", &["merged"])],
        files: &[TOKENS],
        marks: &[],
    },
    Layout {
        family: SherpaFamily::SenseVoice,
        name: "sense-voice",
        parts: &[Part {
            required: &[
                FUNASR_FRAMES,
                FUNASR_STATISTICS,
                Keys(Whole, &["normalize_samples", "with_itn", "without_itn"]),
                Keys(Whole, &["lang_auto", "lang_zh", "lang_en", "lang_ja", "lang_ko", "lang_yue"]),
            ],
            rules: &[rules::statistics_for_each_feature],
            ..MODEL
        }],
        files: &[TOKENS],
        marks: &[
            Mark::ModelType("sense_voice"),
            Mark::Key("with_itn"),
            Mark::Key("lang_auto"),
            Mark::Input("text_norm"),
            Mark::Input("textnorm"),
        ],
    },
    Layout {
        family: SherpaFamily::Paraformer,
        name: "paraformer",
        parts: &[Part {
            required: &[FUNASR_FRAMES, FUNASR_STATISTICS],
            rules: &[rules::statistics_for_each_feature],
            ..MODEL
        }],
        files: &[TOKENS],
        marks: &[Mark::ModelType("paraformer"), Mark::Key("lfr_window_size")],
    },
    Layout {
        family: SherpaFamily::NemoCtc,
        name: "nemo-ctc",
        parts: &[Part {
            required: &[Keys(Positive, &["vocab_size", "subsampling_factor"])],
            streaming: NEMO_STREAMING,
            advised: &[Keys(OneOf(&["per_feature", "NA", ""]), &["normalize_type"])],
            rules: &[rules::a_blank_token],
            ..MODEL
        }],
        files: &[TOKENS],
        marks: &[Mark::ModelType("EncDecCTC"), Mark::ModelType("EncDecHybrid"), Mark::Input("audio_signal")],
    },
    Layout {
        family: SherpaFamily::ZipformerCtc,
        name: "zipformer-ctc",
        parts: &[Part {
            streaming: &[ZIPFORMER_CHUNKS, Keys(WholeList, ZIPFORMER_LISTS)],
            rules: &[rules::one_entry_for_each_stack, rules::a_blank_token],
            ..MODEL
        }],
        files: &[TOKENS],
        marks: &[Mark::ModelType("zipformer"), Mark::Key("query_head_dims")],
    },
    Layout {
        family: SherpaFamily::Kokoro,
        name: "kokoro",
        parts: &[Part {
            required: &[VOICE_RATE, Keys(Whole, &["n_speakers"]), Keys(WholeList, &["style_dim"])],
            advised: &[Keys(Whole, &["has_espeak"]), Keys(Text, &["speaker_names"])],
            rules: &[rules::a_style_for_each_speaker],
            ..MODEL
        }],
        files: &[TOKENS, rules::VOICES],
        marks: &[Mark::ModelType("kokoro"), Mark::Key("style_dim"), Mark::Input("style")],
    },
    Layout {
        family: SherpaFamily::Matcha,
        name: "matcha",
        parts: &[
            Part {
                is_optional: true,
                required: &[Keys(OneOf(&["hifigan", "vocos", "matcha-tts vocos"]), &["model_type"])],
                rules: &[rules::the_rate_of_the_acoustic_model],
                ..named("vocoder", &["vocoder", "vocos", "hifigan"])
            },
            Part { required: &[VOICE_RATE, Keys(Whole, &["n_speakers", "use_eos_bos", "pad_id"])], ..MODEL },
        ],
        files: &[TOKENS],
        marks: &[Mark::ModelType("matcha"), Mark::Key("use_eos_bos")],
    },
    Layout {
        family: SherpaFamily::Vits,
        name: "vits",
        parts: &[Part {
            required: VITS_KEYS,
            rules: &[rules::piper_in_the_comment, rules::one_character_for_each_phoneme],
            ..MODEL
        }],
        files: &[TOKENS],
        marks: &[Mark::ModelType("vits"), Mark::Key("n_speakers"), Mark::Input("noise_scale_w")],
    },
    Layout {
        family: SherpaFamily::Piper,
        name: "piper",
        parts: &[Part {
            required: VITS_KEYS,
            rules: &[rules::piper_in_the_comment, rules::one_character_for_each_phoneme, rules::the_figures_of_the_voice],
            ..MODEL
        }],
        files: &[CONFIG_ENDING],
        marks: &[Mark::Input("scales")],
    },
    Layout {
        family: SherpaFamily::SileroVad,
        name: "silero-vad",
        parts: &[MODEL],
        files: &[],
        marks: &[Mark::Input("sr"), Mark::Input("h")],
    },
];
