//! Which program exports a checkpoint, and how it is called.

use anyhow::{Result, bail};
use serde::Deserialize;
use serde_json::Value;

/// The folders of the export's command.
pub const CHECKPOINT_FOLDER: &str = "checkpoint";
pub const EXPORT_FOLDER: &str = "export";

/// The versions that all the pinned packages have wheels for.
const PYTHON: &str = ">=3.11,<3.15";
const BUILDER_PACKAGES: [&str; 6] = [
    "onnxruntime-genai==0.18.0",
    "onnx==1.24.0",
    "onnx-ir==1.2.0",
    "onnxruntime==1.32.0",
    "torch==2.16.0",
    "transformers==5.27.1",
];
const OPTIMUM_PACKAGES: [&str; 8] = [
    "optimum-onnx==0.1.0",
    "optimum==2.1.0",
    "accelerate==1.16.0",
    "onnx==1.24.0",
    "onnxruntime==1.32.0",
    // Without it, Optimum leaves an image model's preprocessor config out, and says nothing.
    "pillow==13.0.0",
    "torch==2.16.0",
    "transformers==4.57.6",
];

/// The decoders of text that the pinned builder knows.
const BUILDER_ARCHITECTURES: [&str; 19] = [
    "Ernie4_5ForCausalLM",
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "GemmaForCausalLM",
    "GptOssForCausalLM",
    "GraniteForCausalLM",
    "GraniteMoeHybridForCausalLM",
    "HunYuanDenseV1ForCausalLM",
    "Lfm2ForCausalLM",
    "Lfm2MoeForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "NemotronForCausalLM",
    "OlmoForCausalLM",
    "Phi3ForCausalLM",
    "PhiForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "SmolLM3ForCausalLM",
];

const ONLY_FOR_CUDA: &str = "PhiMoEForCausalLM";

const TEXT_GENERATION: &str = "text-generation-with-past";
const FEATURES: &str = "feature-extraction";
const SPEECH_TO_TEXT: &str = "automatic-speech-recognition-with-past";
const TEXT_TO_TEXT: &str = "text2text-generation-with-past";
const IMAGE_TO_TEXT: &str = "image-to-text-with-past";

/// Optimum cannot tell the task from a folder. This gives it by the end of the architecture's name, and the
/// first match wins.
const TASKS: [(&str, &str); 24] = [
    ("WhisperForConditionalGeneration", SPEECH_TO_TEXT),
    ("MoonshineForConditionalGeneration", SPEECH_TO_TEXT),
    ("Speech2TextForConditionalGeneration", SPEECH_TO_TEXT),
    ("VisionEncoderDecoderModel", IMAGE_TO_TEXT),
    ("MarianMTModel", TEXT_TO_TEXT),
    ("T5WithLMHeadModel", TEXT_TO_TEXT),
    ("ForConditionalGeneration", TEXT_TO_TEXT),
    ("ForCausalLM", TEXT_GENERATION),
    ("LMHeadModel", TEXT_GENERATION),
    ("ForCTC", "automatic-speech-recognition"),
    ("ForAudioClassification", "audio-classification"),
    ("Wav2Vec2ForSequenceClassification", "audio-classification"),
    ("HubertForSequenceClassification", "audio-classification"),
    ("ForSequenceClassification", "text-classification"),
    ("ForTokenClassification", "token-classification"),
    ("ForQuestionAnswering", "question-answering"),
    ("ForMultipleChoice", "multiple-choice"),
    ("ForMaskedLM", "fill-mask"),
    ("ForImageClassification", "image-classification"),
    ("ForObjectDetection", "object-detection"),
    ("ForSemanticSegmentation", "semantic-segmentation"),
    ("ForDepthEstimation", "depth-estimation"),
    ("CLIPModel", "zero-shot-image-classification"),
    ("Model", FEATURES),
];

/// What is read of a `config.json`.
#[derive(Default, Deserialize)]
pub struct CheckpointConfig {
    architectures: Option<Vec<String>>,
    quantization_config: Option<Value>,
    /// The classes that the checkpoint brings itself.
    auto_map: Option<Value>,
    /// A model that sees images has its decoder's settings here.
    vision_config: Option<Value>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exporter {
    /// onnxruntime-genai's, whose graphs have fused attention.
    Builder,
    Optimum {
        task: &'static str,
    },
}

impl Exporter {
    /// sentence-transformers takes hidden states, whichever head its model was once trained with.
    pub fn for_config(config: &CheckpointConfig, is_sentence_model: bool) -> Result<Self> {
        const BY_HAND: &str =
            "export it yourself, as with `optimum-cli export onnx`, and name that folder";
        if config.quantization_config.is_some() {
            bail!("its checkpoint is quantized already; name the model that it was made from");
        }
        let Some(architecture) = config.architectures.iter().flatten().next() else {
            bail!("its config.json names no `architectures`; {BY_HAND}");
        };
        let found = TASKS.iter().find(|(end, _)| architecture.ends_with(end));
        let task = found.map(|(_, task)| *task);
        if architecture == ONLY_FOR_CUDA {
            bail!("the builder exports a `{architecture}` only in 4 bits, for CUDA; {BY_HAND}");
        }
        let is_embedder = is_sentence_model && task != Some("text-classification");
        if !is_embedder && BUILDER_ARCHITECTURES.contains(&architecture.as_str()) {
            return Ok(Self::Builder);
        }
        if config.auto_map.is_some() {
            bail!("its model needs code of its own; {BY_HAND}");
        }
        if is_embedder {
            return Ok(Self::Optimum { task: FEATURES });
        }
        match task {
            Some(task) if task != TEXT_TO_TEXT || config.vision_config.is_none() => {
                Ok(Self::Optimum { task })
            }
            _ => bail!("qbuild knows no export for a `{architecture}`; {BY_HAND}"),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Builder => "onnxruntime-genai's builder",
            Self::Optimum { .. } => "Optimum",
        }
    }

    /// Whether its one model writes text.
    pub fn makes_decoder(self) -> bool {
        matches!(
            self,
            Self::Builder
                | Self::Optimum {
                    task: TEXT_GENERATION
                }
        )
    }

    /// The models that it writes, without their extension.
    pub fn models(self) -> &'static [&'static str] {
        match self {
            Self::Optimum {
                task: SPEECH_TO_TEXT | TEXT_TO_TEXT | IMAGE_TO_TEXT,
            } => &["encoder_model", "decoder_model_merged"],
            _ => &["model"],
        }
    }

    /// The command, in lines of arguments that belong together.
    pub fn command(self) -> Vec<Vec<&'static str>> {
        let (packages, program): (&[&str], _) = match self {
            Self::Builder => (
                &BUILDER_PACKAGES,
                vec![
                    vec!["python", "-m", "onnxruntime_genai.models.builder"],
                    vec!["--input", CHECKPOINT_FOLDER, "--output", EXPORT_FOLDER],
                    vec!["--precision", "fp32", "--execution_provider", "cpu"],
                    vec!["--extra_options", "hf_token=false"],
                ],
            ),
            Self::Optimum { task } => (
                &OPTIMUM_PACKAGES,
                vec![
                    vec![
                        "optimum-cli",
                        "export",
                        "onnx",
                        "--library-name",
                        "transformers",
                    ],
                    vec!["--model", CHECKPOINT_FOLDER, "--task", task, EXPORT_FOLDER],
                ],
            ),
        };
        let mut lines = vec![vec![
            "uv",
            "run",
            "--no-project",
            "--isolated",
            "--python",
            PYTHON,
        ]];
        lines.extend(packages.iter().map(|package| vec!["--with", package]));
        lines.extend(program);
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exporter(architecture: &str, is_sentence_model: bool) -> Result<Exporter> {
        let config = CheckpointConfig {
            architectures: Some(vec![architecture.to_owned()]),
            ..CheckpointConfig::default()
        };
        Exporter::for_config(&config, is_sentence_model)
    }

    #[test]
    fn the_architecture_tells_the_exporter_and_its_task() {
        assert_eq!(
            exporter("LlamaForCausalLM", false).unwrap(),
            Exporter::Builder
        );
        for (architecture, is_sentence_model, task) in [
            ("GPT2LMHeadModel", false, TEXT_GENERATION),
            ("WhisperForConditionalGeneration", false, SPEECH_TO_TEXT),
            ("T5ForConditionalGeneration", false, TEXT_TO_TEXT),
            ("MPNetForMaskedLM", false, "fill-mask"),
            ("MPNetForMaskedLM", true, FEATURES),
            ("Qwen3ForCausalLM", true, FEATURES),
            ("BertForSequenceClassification", true, "text-classification"),
        ] {
            let found = exporter(architecture, is_sentence_model).unwrap();
            assert_eq!(found, Exporter::Optimum { task }, "{architecture}");
        }
        assert!(exporter("BertForPreTraining", false).is_err());
    }
}
