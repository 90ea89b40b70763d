//! Sample data, as a step's `calibration` and a gate's `data` name it.

use std::collections::BTreeMap;

use super::companions::companion_locations;
use super::error::{Result, Span};
use super::item::{Item, TomlTable, TomlValue};
use super::model_parts::{DECODING_KEYS, ModelParts, StepModel};
use crate::samples::{
    AudioOptions, ConstantValue, FileKind, GeneratedRows, LineOptions, Picking, SampleForm,
    SideFile, TextRows,
};
use crate::source::Location;

const DEFAULT_TEXT_LENGTH: usize = 256;
const DEFAULT_TEXT_SAMPLES: usize = 32;
/// Many short rows have more subjects than a few long ones, and are quicker to write.
const DEFAULT_GENERATED_LENGTH: usize = 128;
const DEFAULT_GENERATED_SAMPLES: usize = 96;
const MAX_COUNT: u64 = 1 << 20;

/// The key that names a form's data, and the form's other keys.
const FORM_KEYS: [(&str, &[&str]); 6] = [
    ("file", &[]),
    ("text", &["tokenizer", "length", "samples"]),
    ("generate", &["tokenizer", "length", "samples", "seed"]),
    (
        "lines",
        &["tokenizer", "column", "length", "samples", "split"],
    ),
    (
        "images",
        &[
            "preprocessor",
            "tokenizer",
            "samples",
            "split",
            "size",
            "resize",
            "scale",
            "mean",
            "std",
            "channels",
            "layout",
        ],
    ),
    (
        "audio",
        &[
            "preprocessor",
            "tokenizer",
            "samples",
            "split",
            "features",
            "sample_rate",
            "mel_bins",
            "normalize",
            "seconds",
            "scale",
            "snip_edges",
            "high_freq",
        ],
    ),
];

/// One form of sample data.
#[derive(Clone)]
pub struct Samples {
    /// A file or a folder. `None` for text that the model writes.
    pub location: Option<Location>,
    /// `None` for data from the command line.
    pub span: Option<Span>,
    /// For arrays this is `Stacked`, until their files are found.
    pub form: SampleForm,
    pub side_files: Vec<NamedSideFile>,
    pub side_searches: Vec<SideFileSearch>,
    /// The array or the role for each input that has another name.
    pub inputs: BTreeMap<String, String>,
    pub values: BTreeMap<String, ConstantValue>,
    pub picking: Picking,
    /// Present if the samples are decoded.
    pub parts: Option<ModelParts>,
}

#[derive(Clone)]
pub struct NamedSideFile {
    pub kind: SideFile,
    pub location: Location,
    pub span: Span,
}

/// A file that the recipe need not name, because exporters put it beside the model.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SideFileSearch {
    pub kind: SideFile,
    /// The first that exists is read.
    pub locations: Vec<Location>,
}

/// What a gate wants of its samples besides feeds.
#[derive(Clone, Copy, Default)]
pub(super) struct SampleNeeds {
    pub transcripts: bool,
    pub labels: bool,
}

impl Samples {
    /// A `.npz` or `.npy` file, or a folder of them.
    pub fn arrays(location: Location) -> Self {
        Self {
            location: Some(location),
            ..Self::without_files(SampleForm::Stacked)
        }
    }

    fn without_files(form: SampleForm) -> Self {
        Self {
            location: None,
            span: None,
            form,
            side_files: Vec::new(),
            side_searches: Vec::new(),
            inputs: BTreeMap::new(),
            values: BTreeMap::new(),
            picking: Picking::default(),
            parts: None,
        }
    }

    /// One form, or a list of them.
    pub(super) fn read_all(item: &Item, model: StepModel, needs: SampleNeeds) -> Result<Vec<Self>> {
        let TomlValue::Array(forms) = &item.value else {
            return Ok(vec![Self::read(item, model, needs)?]);
        };
        if forms.is_empty() {
            return Err(item.error("a list of sample data needs at least one entry"));
        }
        let forms = forms.iter().map(|form| Self::read(form, model, needs));
        forms.collect()
    }

    fn read(item: &Item, model: StepModel, needs: SampleNeeds) -> Result<Self> {
        let no_keys = TomlTable::default();
        let (table, mut samples) = match &item.value {
            TomlValue::Table(table) => (table, Self::from_table(item, table)?),
            _ => (&no_keys, Self::at(item)?),
        };
        samples.parts = ModelParts::read(table, model, needs.transcripts)?;

        let fed = samples
            .parts
            .as_ref()
            .map_or(model.index, |parts| parts.encoder);
        let encoder = &model.all[fed].location;
        let lacks_preparation = match &samples.form {
            SampleForm::Images(options) => !options.are_complete(),
            SampleForm::Audio(options) => options.features.is_none(),
            _ => false,
        };
        let seeks_preparation = lacks_preparation && !table.contains("preprocessor");
        if seeks_preparation {
            samples.search_for(
                SideFile::Preprocessor,
                &["preprocessor_config.json"],
                encoder,
            );
        }
        if samples.form.file_kind() == FileKind::Text && !table.contains("tokenizer") {
            samples.search_for(SideFile::Tokenizer, &["tokenizer.json"], encoder);
        }
        if samples.is_generated() {
            if samples.parts.is_some() {
                let error = item.error("only a decoder that has no encoder can `generate` text");
                return Err(error.help("give the encoder `lines` or `audio`"));
            }
            let names = ["chat_template.jinja", "tokenizer_config.json"];
            samples.search_for(SideFile::ChatTemplate, &names, encoder);
            samples.search_for(SideFile::TokenizerConfig, &names[1..], encoder);
        }
        if samples.parts.is_some() {
            samples.search_for(
                SideFile::Generation,
                &["generation_config.json", "config.json"],
                encoder,
            );
            if !table.contains("tokenizer") {
                let names = ["tokenizer.json", "tokens.txt", "vocab.json", "vocab.txt"];
                samples.search_for(SideFile::Vocabulary, &names, encoder);
            }
        }
        let kind = samples.form.file_kind();
        if needs.labels && kind != FileKind::Arrays || seeks_preparation && kind == FileKind::Images
        {
            samples.search_for(SideFile::ModelConfig, &["config.json"], encoder);
        }
        Ok(samples)
    }

    pub fn is_generated(&self) -> bool {
        matches!(self.form, SampleForm::Generated(_))
    }

    /// The data's own location, then those of the files that the recipe names with it.
    pub fn files(&self) -> Vec<Location> {
        let side_files = self.side_files.iter().map(|file| &file.location);
        self.location.iter().chain(side_files).cloned().collect()
    }

    /// Where files are looked for that the recipe does not name.
    pub fn searched_locations(&self) -> impl Iterator<Item = &Location> {
        self.side_searches
            .iter()
            .flat_map(|search| &search.locations)
    }

    fn at(source: &Item) -> Result<Self> {
        Ok(Self {
            span: Some(source.span.clone()),
            ..Self::arrays(source.location()?)
        })
    }

    fn from_table(item: &Item, table: &TomlTable) -> Result<Self> {
        let (form_key, source) = find_form(item, table)?;
        let mut samples = Self::without_files(read_form(form_key, item, table)?);
        samples.span = Some(source.span.clone());
        if !samples.is_generated() {
            samples.location = Some(source.location()?);
        } else if source.to_json() != true {
            return Err(source.expected("`true`"));
        }
        let kind = samples.form.file_kind();
        let tokenizer_kind = if kind == FileKind::Text {
            SideFile::Tokenizer
        } else {
            SideFile::Vocabulary
        };
        for (key, kind) in [
            ("tokenizer", tokenizer_kind),
            ("preprocessor", SideFile::Preprocessor),
        ] {
            if let Some(file) = table.get(key) {
                samples.side_files.push(NamedSideFile {
                    kind,
                    location: file.location()?,
                    span: file.span.clone(),
                });
            }
        }
        if let Some(inputs) = table.get("inputs") {
            samples.inputs = inputs.deserialize()?;
        }
        if let Some(values) = table.get("values") {
            samples.values = values.deserialize()?;
        }
        if !matches!(samples.form, SampleForm::Text(_) | SampleForm::Generated(_)) {
            samples.picking = Picking {
                split: table.get("split").map(Item::deserialize).transpose()?,
                count: read_count(table, "samples")?,
            };
        }
        Ok(samples)
    }

    /// Beside the model first, and then beside the files that the recipe names.
    fn search_for(&mut self, kind: SideFile, names: &[&str], model: &Location) {
        let mut locations = Vec::new();
        for name in names {
            locations.extend(companion_locations(model, name));
        }
        for file in &self.side_files {
            for name in names {
                let location = file.location.sibling(name);
                if !locations.contains(&location) {
                    locations.push(location);
                }
            }
        }
        self.side_searches.push(SideFileSearch { kind, locations });
    }
}

/// The key that names the data, with its value. Refuses the keys that do not go with it.
fn find_form<'a>(item: &Item, table: &'a TomlTable) -> Result<(&'static str, &'a Item)> {
    let mut known = [&["inputs", "values"], &DECODING_KEYS[..]].concat();
    for (form_key, keys) in FORM_KEYS {
        if let Some(source) = table.get(form_key) {
            known.push(form_key);
            known.extend(keys);
            table.reject_unknown(&known, "sample data")?;
            return Ok((form_key, source));
        }
    }
    // The key may only be misspelt, and then that is the better error.
    for (form_key, keys) in FORM_KEYS {
        known.push(form_key);
        known.extend(keys);
    }
    known.sort_unstable();
    known.dedup();
    table.reject_unknown(&known, "sample data")?;
    Err(item.error("sample data needs a `file`, `text`, `lines`, `images`, `audio` or `generate`"))
}

fn read_form(form_key: &str, item: &Item, table: &TomlTable) -> Result<SampleForm> {
    Ok(match form_key {
        "text" if !table.contains("tokenizer") => {
            return Err(item.error("sample data needs a `tokenizer`"));
        }
        "text" => SampleForm::Text(TextRows {
            length: read_count(table, "length")?.unwrap_or(DEFAULT_TEXT_LENGTH),
            count: read_count(table, "samples")?.unwrap_or(DEFAULT_TEXT_SAMPLES),
        }),
        "generate" => SampleForm::Generated(GeneratedRows {
            length: read_count(table, "length")?.unwrap_or(DEFAULT_GENERATED_LENGTH),
            count: read_count(table, "samples")?.unwrap_or(DEFAULT_GENERATED_SAMPLES),
            seed: table.get("seed").map_or(Ok(0), Item::deserialize)?,
        }),
        "lines" => SampleForm::Lines(LineOptions {
            length: read_count(table, "length")?,
            ..item.deserialize()?
        }),
        "images" => SampleForm::Images(item.deserialize()?),
        "audio" => SampleForm::Audio(read_audio_options(item, table)?),
        _ => SampleForm::Stacked,
    })
}

fn read_audio_options(item: &Item, table: &TomlTable) -> Result<AudioOptions> {
    let options: AudioOptions = item.deserialize()?;
    if let Some((key, expected)) = options.fault() {
        return Err(table
            .get(key)
            .unwrap_or(item)
            .error(format!("bad `{key}`: expected {expected}")));
    }
    Ok(options)
}

fn read_count(table: &TomlTable, key: &str) -> Result<Option<usize>> {
    let Some(item) = table.get(key) else {
        return Ok(None);
    };
    match item.to_json().as_u64() {
        Some(count @ 1..=MAX_COUNT) => Ok(Some(count as usize)),
        _ => Err(item.expected(&format!("a whole number from 1 to {MAX_COUNT}"))),
    }
}
