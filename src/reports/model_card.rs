//! The README.md that the hub shows for a folder of variants.

use super::advice::{Offer, advice};
use super::front_matter::FrontMatter;
use super::markdown::{self, escape};
use super::variant::Variant;
use crate::recipe::{CardSettings, PublicCopy};

const HUB_URL: &str = "https://huggingface.co";
const LICENSE_KEYS: [&str; 3] = ["license", "license_name", "license_link"];
/// These hold for the variants as they do for the source.
const INHERITED_KEYS: [&str; 2] = ["language", "pipeline_tag"];

pub struct ModelCard<'a> {
    pub settings: &'a CardSettings,
    pub recipe_name: &'a str,
    /// `OWNER/REPO`, if the source is a model on the hub.
    pub source_repository: Option<&'a str>,
    /// Empty if the source has none.
    pub source_card: &'a str,
    /// The hub's name for the program that loads the files.
    pub library: &'a str,
    pub variants: &'a [Variant<'a>],
    pub offers: &'a [Offer<'a>],
}

impl ModelCard<'_> {
    pub fn render(&self) -> String {
        let front_matter = self.front_matter();
        let mut text = front_matter.to_text();
        text += &format!("\n# {}\n\n", escape(&self.title(&front_matter)));
        if let Some(description) = &self.settings.description {
            text += &format!("{}\n\n", description.trim());
        }
        text += &origin(&front_matter);
        text += &self.which_file();
        text += "\n";
        text += &markdown::render(self.variants);
        text + &recipe_section(&self.settings.recipe)
    }

    /// The keys of `model_card` that the card needs, and that nothing has supplied.
    pub fn missing_keys(&self) -> Vec<&'static str> {
        let front_matter = self.front_matter();
        let mut keys = vec!["base_model", "license"];
        keys.retain(|key| front_matter.texts(key).is_empty());
        keys
    }

    fn front_matter(&self) -> FrontMatter {
        let source = FrontMatter::of(self.source_card);
        let mut own = FrontMatter::default();
        own.set("library_name", self.library);
        match self
            .settings
            .base_model
            .as_deref()
            .or(self.source_repository)
        {
            Some(repository) => own.set("base_model", repository),
            None => own.copy_from(&source, "base_model"),
        }
        if !own.texts("base_model").is_empty() {
            own.set("base_model_relation", "quantized");
        }
        self.add_license(&mut own, &source);
        for key in INHERITED_KEYS {
            own.copy_from(&source, key);
        }
        own.set_list("tags", &["onnx", "qbuild"]);
        own
    }

    fn add_license(&self, own: &mut FrontMatter, source: &FrontMatter) {
        let settings = self.settings;
        if settings.license.is_none() {
            for key in LICENSE_KEYS {
                own.copy_from(source, key);
            }
            // A link such as LICENSE names a file of the source's repository.
            if let (Some(repository), [link]) =
                (self.source_repository, &source.texts("license_link")[..])
                && !link.contains("://")
            {
                own.set(
                    "license_link",
                    &format!("{HUB_URL}/{repository}/blob/main/{link}"),
                );
            }
        }
        let stated = [
            &settings.license,
            &settings.license_name,
            &settings.license_link,
        ];
        for (key, value) in LICENSE_KEYS.into_iter().zip(stated) {
            if let Some(value) = value {
                own.set(key, value);
            }
        }
    }

    fn title(&self, front_matter: &FrontMatter) -> String {
        if let Some(title) = &self.settings.title {
            return title.clone();
        }
        let base_models = front_matter.texts("base_model");
        let name = base_models
            .first()
            .and_then(|repository| repository.rsplit('/').next());
        format!("{} in ONNX", name.unwrap_or(self.recipe_name))
    }

    fn which_file(&self) -> String {
        let mut text =
            "\n## Which file to pick\n\n| Where it runs | File | Why |\n| :-- | :-- | :-- |\n"
                .to_owned();
        for row in advice(self.offers) {
            let files = escape(&row.files.join(", "));
            text += &format!("| {} | {files} | {} |\n", row.place, row.reason);
        }
        text + "\nThis goes by what each runtime is known to load and run quickly. Only a CPU was used to measure.\n"
    }
}

fn origin(front_matter: &FrontMatter) -> String {
    let base_models = Vec::from_iter(front_matter.texts("base_model").into_iter().map(hub_link));
    let mut text = if base_models.is_empty() {
        "qbuild made these files from an fp32 ONNX model.".to_owned()
    } else {
        format!("qbuild made these files from {}.", base_models.join(", "))
    };
    let mut licenses = front_matter.texts("license_name");
    if licenses.is_empty() {
        licenses = front_matter.texts("license");
    }
    if !licenses.is_empty() {
        text += &format!(
            " Its licence, {}, holds for them too.",
            escape(&licenses.join(" and "))
        );
    }
    text + "\n"
}

/// A name that no repository could have stays text.
fn hub_link(repository: &str) -> String {
    let is_name = |character: char| character.is_ascii_alphanumeric() || "._-/".contains(character);
    if repository.chars().all(is_name) {
        return format!("[{}]({HUB_URL}/{repository})", escape(repository));
    }
    escape(repository)
}

fn recipe_section(recipe: &PublicCopy) -> String {
    let mut words = vec!["qbuild"];
    words.extend(recipe.files.first().map(|file| file.name.as_str()));
    for assignment in &recipe.overrides {
        words.extend(["--set", assignment]);
    }
    // No argument of a program can hold the one character that cannot be quoted.
    let command = shlex::try_join(words).unwrap_or_default();

    let version = env!("CARGO_PKG_VERSION");
    let mut text = format!(
        "\n## Recipe\n\nWith qbuild {version}:\n\n{}",
        code_block("sh", &command)
    );
    for file in &recipe.files {
        text += &format!(
            "\n{}:\n\n{}",
            escape(&file.name),
            code_block("toml", &file.toml)
        );
    }
    text
}

/// Its fence is longer than any in the code.
fn code_block(language: &str, code: &str) -> String {
    let mut fence = "```".to_owned();
    while code.contains(&fence) {
        fence.push('`');
    }
    format!("{fence}{language}\n{}\n{fence}\n", code.trim_end())
}
