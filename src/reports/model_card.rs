//! The README.md that the hub shows for a folder of variants.

use indexmap::IndexSet;

use super::advice::{Offer, advice};
use super::front_matter::FrontMatter;
use super::markdown::{self, escape};
use super::variant::Variant;
use crate::recipe::{CardSettings, PublicCopy};
use crate::source::{DEFAULT_ENDPOINT, HubFile};

const LICENSE_KEYS: [&str; 3] = ["license", "license_name", "license_link"];
/// These hold for the variants as they do for the source.
const INHERITED_KEYS: [&str; 2] = ["language", "pipeline_tag"];

/// A source with one of these libraries is an export of its base model, and not a model that was trained from it.
const EXPORT_LIBRARIES: [&str; 2] = ["onnx", "transformers.js"];

pub struct CardSource<'a> {
    /// If it is in a model's repository on the hub.
    pub hub_file: Option<&'a HubFile>,
    /// Empty if it has none.
    pub card: String,
}

pub struct ModelCard<'a> {
    pub settings: &'a CardSettings,
    pub recipe_name: &'a str,
    /// One for each model.
    pub sources: &'a [CardSource<'a>],
    /// The names of the folder's files that are no models.
    pub other_files: &'a [&'a str],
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
        let is_absent = |link: &&str| !link.contains("://") && !self.other_files.contains(link);
        if front_matter.texts("license_link").iter().any(is_absent) {
            keys.push("license_link");
        }
        keys
    }

    fn front_matter(&self) -> FrontMatter {
        let inherited = Vec::from_iter(self.sources.iter().map(CardSource::inherited));
        let mut own = FrontMatter::default();
        own.set("library_name", self.library);
        let mut base_models = IndexSet::<&str>::from_iter(self.settings.base_model.as_deref());
        if base_models.is_empty()
            && inherited
                .iter()
                .all(|source| !source.texts("base_model").is_empty())
        {
            base_models.extend(
                inherited
                    .iter()
                    .flat_map(|source| source.texts("base_model")),
            );
        }
        match Vec::from_iter(base_models)[..] {
            [] => {}
            [only] => {
                own.set("base_model", only);
                own.set("base_model_relation", "quantized");
            }
            ref several => own.set_list("base_model", several),
        }

        let settings = self.settings;
        if settings.license.is_none() {
            own.copy_if_agreed(&inherited, &LICENSE_KEYS);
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
        for key in INHERITED_KEYS {
            own.copy_if_agreed(&inherited, &[key]);
        }
        own.set_list("tags", &["onnx", "qbuild"]);
        own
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

impl CardSource<'_> {
    /// Its front matter, with the base model and the link as they hold for files that are made from it.
    fn inherited(&self) -> FrontMatter {
        let mut entries = FrontMatter::of(&self.card);
        let Some(HubFile {
            repository,
            revision,
            path,
        }) = self.hub_file
        else {
            let libraries = entries.texts("library_name");
            if !libraries
                .iter()
                .any(|library| EXPORT_LIBRARIES.contains(library))
            {
                entries.set_list("base_model", &[]);
            }
            return entries;
        };
        entries.set("base_model", repository);
        // A model this far down is one of a collection, whose card speaks of them all.
        if path.matches('/').count() > 1 {
            for key in INHERITED_KEYS {
                entries.set_list(key, &[]);
            }
        }
        // A link such as LICENSE names a file of the source's repository.
        if let [link] = entries.texts("license_link")[..]
            && !link.contains("://")
        {
            let address = format!(
                "{DEFAULT_ENDPOINT}/{repository}/blob/{}/{link}",
                revision.replace('/', "%2F")
            );
            entries.set("license_link", &address);
        }
        entries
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
            " The licence of the source is {}.",
            escape(&licenses.join(" and "))
        );
    }
    text + "\n"
}

/// A name that no repository could have stays text.
fn hub_link(repository: &str) -> String {
    let is_name = |character: char| character.is_ascii_alphanumeric() || "._-/".contains(character);
    if repository.chars().all(is_name) {
        return format!("[{}]({DEFAULT_ENDPOINT}/{repository})", escape(repository));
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
