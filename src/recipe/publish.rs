//! The `[publish]` table.

use schemars::JsonSchema;
use serde::Deserialize;

use super::error::{Result, Span};
use super::file_names;
use super::item::Item;
use super::named_source::NamedSource;
use super::public_copy::PublicCopy;
use super::step::RecipeStep;

const PUBLISH_KEYS: &[&str] = &[
    "companions",
    "checksums",
    "manifest",
    "consumer",
    "family",
    "sidecar",
    "model_card",
];
const CARD_KEYS: &[&str] = &[
    "title",
    "description",
    "base_model",
    "license",
    "license_name",
    "license_link",
];

pub const MODEL_CARD_NAME: &str = "README.md";

/// What goes with the models.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Publish {
    /// Files to publish if they lie beside the first model, or above its `onnx` folder.
    pub companions: Vec<String>,
    /// The name of a file of SHA-256 sums, as `sha256sum -c` reads it.
    pub checksums: Option<String>,
    /// Writes `qbuild-manifest.json`, which `qbuild check` reads.
    pub manifest: bool,
    /// The program that will load the files. qbuild checks or writes what that program needs.
    pub consumer: Option<ConsumerName>,
    /// Which of sherpa-onnx's kinds of model this is. The default is a NeMo transducer.
    pub family: Option<SherpaFamily>,
    /// An ending such as ".json". Each model's file of that ending is published beside each of its variants.
    pub sidecar: Option<String>,
    /// From `model_card`, which may also be a boolean.
    #[serde(skip)]
    pub card: Option<CardSettings>,
    #[serde(skip)]
    pub span: Option<Span>,
    #[serde(skip)]
    sidecar_span: Option<Span>,
    /// The place of each of `companions`.
    #[serde(skip)]
    pub(super) companion_spans: Vec<Span>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
pub enum ConsumerName {
    #[serde(rename = "transformers.js")]
    TransformersJs,
    #[serde(rename = "sherpa-onnx")]
    SherpaOnnx,
    #[serde(rename = "onnx-asr")]
    OnnxAsr,
    #[serde(rename = "piper")]
    Piper,
    #[serde(rename = "diffusers")]
    Diffusers,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SherpaFamily {
    NemoTransducer,
    NemoCtc,
    Canary,
    Whisper,
    Zipformer,
    ZipformerCtc,
    Paraformer,
    SenseVoice,
    Moonshine,
    Vits,
    Piper,
    Kokoro,
    Matcha,
    SileroVad,
}

/// What the model card says, in place of what the source's own card does.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CardSettings {
    /// The heading. The default is made from the base model's name.
    pub title: Option<String>,
    /// Markdown that follows the heading.
    pub description: Option<String>,
    /// `OWNER/REPO` on the hub. The default is the source's repository.
    pub base_model: Option<String>,
    /// The hub's name for the base model's licence, such as "apache-2.0" or "other".
    pub license: Option<String>,
    /// The name of a licence that is "other".
    pub license_name: Option<String>,
    /// Where its text is.
    pub license_link: Option<String>,
    #[serde(skip)]
    pub recipe: PublicCopy,
}

impl CardSettings {
    fn read(item: &Item) -> Result<Option<Self>> {
        if let Some(is_wanted) = item.to_json().as_bool() {
            return Ok(is_wanted.then(Self::default));
        }
        let table = item
            .table()
            .map_err(|_| item.expected("true, false or a table"))?;
        table.reject_unknown(CARD_KEYS, "`model_card`")?;
        item.deserialize().map(Some)
    }
}

impl Publish {
    pub(super) fn read(item: &Item) -> Result<Self> {
        let table = item.table()?;
        table.reject_unknown(PUBLISH_KEYS, "[publish]")?;
        let mut publish: Self = item.deserialize()?;
        publish.span = Some(item.span.clone());

        // serde has checked only that the names are strings.
        if let Some(companions) = table.get("companions") {
            let names = companions.array()?;
            publish.companion_spans = names.iter().map(|name| name.span.clone()).collect();
            publish.companions = names
                .iter()
                .map(file_names::in_output_folder)
                .collect::<Result<_>>()?;
        }
        if let Some(checksums) = table.get("checksums") {
            publish.checksums = Some(file_names::in_output_folder(checksums)?);
        }
        if let Some(card) = table.get("model_card") {
            publish.card = CardSettings::read(card)?;
        }
        if let Some(family) = table.get("family")
            && publish.consumer != Some(ConsumerName::SherpaOnnx)
        {
            return Err(family.error("`family` needs `consumer = \"sherpa-onnx\"`"));
        }
        if let Some(sidecar) = table.get("sidecar") {
            let ending = sidecar.text()?;
            if ending.is_empty() || ending.contains(['/', '\\']) {
                return Err(sidecar.expected("the end of a file name, such as \".json\""));
            }
            publish.sidecar_span = Some(sidecar.span.clone());
        }
        Ok(publish)
    }

    /// One for each output, unless it is among the `stated` files.
    pub(super) fn sidecars(
        &self,
        models: &[NamedSource],
        steps: &[RecipeStep],
        stated: &[NamedSource],
    ) -> Vec<NamedSource> {
        let mut sidecars = Vec::new();
        for step in steps {
            if let (Some(name), Some(ending), Some(span)) =
                (self.sidecar_of(step), &self.sidecar, &self.sidecar_span)
                && !stated.iter().any(|file| file.name == name)
            {
                sidecars.push(NamedSource {
                    name,
                    location: models[step.model].location.with_ending(ending),
                    span: span.clone(),
                });
            }
        }
        sidecars
    }

    /// Its name in the output folder.
    pub fn sidecar_of(&self, step: &RecipeStep) -> Option<String> {
        Some(step.output.as_ref()?.name.clone() + self.sidecar.as_ref()?)
    }

    pub fn needs_sums(&self) -> bool {
        self.checksums.is_some() || self.manifest
    }
}
