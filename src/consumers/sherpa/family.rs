//! Holds models against the table of layouts.

use anyhow::{Context, Result, bail};

use super::keys::{self, Keys};
use super::layouts::{LAYOUTS, Layout, Mark, PROGRAM, Part};
use super::tokens::TOKENS;
use crate::consumers::check::{Binding, Check, CheckedFiles, metadata};
use crate::consumers::consumer::{Consumer, PublishedModel, ReadFile};
use crate::consumers::piper::{self, Voice};
use crate::onnx::ModelProto;
use crate::recipe::SherpaFamily;

/// The features, their length and three caches.
const FEWEST_STREAMING_INPUTS: usize = 5;
/// These stream with keys of their own, which are not checked.
const OTHER_TRANSDUCERS: [&str; 4] = ["zipformer", "conformer", "lstm", "ebranchformer"];

/// Folders of other families often have this detector beside their own model.
pub fn is_detector(name: &str) -> bool {
    name.to_lowercase().replace('-', "_").contains("silero_vad")
}

impl SherpaFamily {
    fn layouts(&self) -> impl Iterator<Item = &'static Layout> {
        LAYOUTS.iter().filter(|layout| layout.family == *self)
    }

    fn layout_of(&self, names: &[&str]) -> Result<&'static Layout> {
        if let Some(layout) = self.layouts().find(|layout| layout.fits(names)) {
            return Ok(layout);
        }
        let choices = self.layouts().map(|layout| {
            let words = layout
                .parts
                .iter()
                .map(|part| format!("`{}`", part.words[0]));
            Vec::from_iter(words).join(", ")
        });
        bail!(
            "{PROGRAM} needs models with these words in their names: {}",
            Vec::from_iter(choices).join("; or ")
        )
    }
}

impl Consumer for SherpaFamily {
    fn hub_library(&self) -> &'static str {
        PROGRAM
    }

    fn check(&self) -> Option<&dyn Check> {
        Some(self)
    }

    fn edited_file(&self) -> Option<&'static str> {
        (*self == Self::Piper).then_some(TOKENS)
    }

    /// A voice that has no tokens gets them from its config.
    fn edit(
        &self,
        original: Option<Vec<u8>>,
        models: &[PublishedModel],
        read: &ReadFile,
    ) -> Result<Option<Vec<u8>>> {
        if original.is_some() {
            return Ok(original);
        }
        for model in models {
            let name = piper::config_of(&model.name);
            if let Some(config) = read(&name)? {
                return Ok(Some(
                    Voice::read(&config, &name)?.sherpa_tokens().into_bytes(),
                ));
            }
        }
        Ok(None)
    }
}

impl Check for SherpaFamily {
    fn identity(&self) -> String {
        format!("{PROGRAM} {self:?}")
    }

    fn models(&self, names: &[&str]) -> Result<Vec<usize>> {
        let layout = self.layout_of(names)?;
        Ok((0..names.len())
            .filter(|model| layout.has_part_for(names[*model]))
            .collect())
    }

    fn reads(&self, file: &str) -> bool {
        let mut endings = self.layouts().flat_map(|layout| layout.files);
        file == TOKENS || endings.any(|ending| file.ends_with(ending))
    }

    fn run(&self, files: &CheckedFiles) -> Result<Vec<String>> {
        let layout = self.layout_of(&Vec::from_iter(files.sources.keys().map(String::as_str)))?;
        let binding = match self {
            Self::SileroVad | Self::Piper => Binding::NameAndPosition,
            _ => Binding::Position,
        };
        files.require_same_ports(PROGRAM, binding)?;
        for ending in layout.files {
            files
                .file(ending)
                .with_context(|| format!("{PROGRAM} would not load the models"))?;
        }
        let mut warnings = Vec::new();
        for result in &files.results {
            let Some(part) = layout.part_of(&result.source) else {
                continue;
            };
            let model = &result.model.outline;
            part.check(model, files)
                .with_context(|| format!("{PROGRAM} would not load {}", result.label))?;
            for key in keys::missing(model, part.advised) {
                warnings.push(format!(
                    "the {}'s metadata has no `{key}`, so {PROGRAM} may fail or give other results; set it in [vars.metadata]",
                    part.role
                ));
            }
        }
        Ok(warnings)
    }
}

impl Layout {
    /// Whether there is a model for each part that it needs.
    pub fn fits(&self, names: &[&str]) -> bool {
        let roles = Vec::from_iter(
            names
                .iter()
                .filter_map(|name| Some(self.part_of(name)?.role)),
        );
        self.parts
            .iter()
            .all(|part| part.is_optional || roles.contains(&part.role))
    }

    fn has_part_for(&self, name: &str) -> bool {
        self.part_of(name).is_some()
    }

    /// `models` are by their names. Where several take one place, each must bear a mark.
    pub fn is_marked_in(&self, models: &[(&str, &ModelProto)]) -> bool {
        let is_marked = |model: &ModelProto| self.marks.iter().any(|mark| mark.is_in(model));
        let marked_parts = self.parts.iter().filter(|part| {
            let is_this_part =
                |name: &str| self.part_of(name).is_some_and(|its| its.role == part.role);
            let own = Vec::from_iter(models.iter().filter(|(name, _)| is_this_part(name)));
            !own.is_empty() && own.iter().all(|(_, model)| is_marked(model))
        });
        self.marks.is_empty() || marked_parts.count() > 0
    }

    pub fn missing_keys(&self, name: &str, model: &ModelProto) -> Vec<&'static str> {
        match self.part_of(name) {
            Some(part) => keys::missing(model, part.required_keys(model)),
            None => Vec::new(),
        }
    }

    fn part_of(&self, name: &str) -> Option<&'static Part> {
        let name = name.to_lowercase();
        if is_detector(&name) && self.family != SherpaFamily::SileroVad {
            return None;
        }
        self.parts
            .iter()
            .find(|part| part.words.iter().any(|word| name.contains(word)))
    }
}

impl Part {
    fn required_keys(&self, model: &ModelProto) -> Vec<&'static Keys> {
        let mut required = Vec::from_iter(self.required);
        let model_type = metadata(model, "model_type").unwrap_or_default();
        if is_streaming(model) && !OTHER_TRANSDUCERS.contains(&model_type) {
            required.extend(self.streaming);
        }
        required
    }

    fn check(&self, model: &ModelProto, files: &CheckedFiles) -> Result<()> {
        keys::require(model, self.role, &self.required_keys(model))?;
        // These steer features, which a streaming model gets in one way only.
        if !is_streaming(model) {
            keys::check_values(model, self.advised)?;
        }
        for rule in self.rules {
            rule(model, files)?;
        }
        Ok(())
    }
}

impl Mark {
    fn is_in(&self, model: &ModelProto) -> bool {
        match self {
            Self::ModelType(start) => {
                metadata(model, "model_type").is_some_and(|text| text.starts_with(start))
            }
            Self::Key(key) => metadata(model, key).is_some(),
            Self::Input(name) => {
                let mut inputs = model.graph.iter().flat_map(|graph| &graph.input);
                inputs.any(|input| input.name() == *name)
            }
        }
    }
}

/// Old exports list their weights as inputs too, so the count alone does not tell.
pub(super) fn is_streaming(model: &ModelProto) -> bool {
    let inputs = model.graph.as_ref().map_or(0, |graph| graph.input.len());
    let outputs = model.graph.as_ref().map_or(0, |graph| graph.output.len());
    inputs >= FEWEST_STREAMING_INPUTS && outputs > 2
}
