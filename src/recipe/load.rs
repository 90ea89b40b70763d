//! Loads recipes: merges their includes, reads each of their tables, and checks the whole.

use std::path::{Path, PathBuf};

use super::access::FileAccess;
use super::description::Recipe;
use super::error::{RecipeError, Result};
use super::includes::{LoadOptions, MergedRecipe};
use super::item::{TomlEntry, TomlTable};
use super::models::read_models;
use super::named_source::NamedSource;
use super::public_copy::PublicCopy;
use super::publish::Publish;
use super::steps::{StepList, read_steps};
use super::variables::{self, Variables};
use super::{conditions, file_names, references};

/// A file to load along with others.
pub struct RecipePath {
    pub path: PathBuf,
    /// Passes the file over if it has neither models nor files, since it is then a part of other recipes.
    pub is_optional: bool,
}

impl Recipe {
    pub fn load(path: &Path, options: &LoadOptions) -> Result<Self> {
        read_recipe(MergedRecipe::from_file(path, options)?, options)
    }

    /// A recipe that no file holds. Its relative paths start at the working directory.
    pub fn from_text(name: &str, text: String, options: &LoadOptions) -> Result<Self> {
        read_recipe(MergedRecipe::from_text(name, text, options)?, options)
    }

    /// Several recipes, with each override applied to those that have its variable.
    pub fn load_all(paths: &[RecipePath], options: &LoadOptions) -> Result<Vec<Self>> {
        let mut merged_recipes = Vec::new();
        let mut variable_tables = Vec::new();
        for RecipePath { path, is_optional } in paths {
            let merged = MergedRecipe::from_file(path, options)?;
            let has_sources = merged.root.contains("models") || merged.root.contains("files");
            if has_sources || !is_optional {
                variable_tables.push(merged.root.table("vars")?);
                merged_recipes.push(merged);
            }
        }
        let mut recipes = Vec::new();
        for (merged, own_variables) in merged_recipes.into_iter().zip(&variable_tables) {
            let mut options = options.clone();
            options
                .overrides
                .retain(|(name, _)| override_applies(name, own_variables, &variable_tables));
            recipes.push(read_recipe(merged, &options)?);
        }
        Ok(recipes)
    }
}

/// An override that no recipe knows applies to all, so that the first of them refuses it.
fn override_applies(name: &str, own_variables: &TomlTable, all_variables: &[TomlTable]) -> bool {
    let is_known = all_variables
        .iter()
        .any(|table| variables::defines(table, name));
    !is_known || variables::defines(own_variables, name)
}

fn read_recipe(merged: MergedRecipe, options: &LoadOptions) -> Result<Recipe> {
    let variables = Variables::new(merged.root.table("vars")?, &options.overrides)?;
    let root = merged
        .tree
        .merged(&|file| conditions::apply(file, &variables))?;
    let model_table = root.table("models")?;
    let mut access = FileAccess::new(&merged.git_includes, options);
    access.check_before_search(&model_table, &variables)?;
    let models = read_models(&model_table, &variables, &options.lookups)?;
    let mut files = read_files(&root.table("files")?, &variables)?;
    if models.is_empty() && files.is_empty() {
        return Err(no_models_error(&merged));
    }
    let step_table = root.table("steps")?;
    let StepList { steps, exports } = read_steps(&step_table, &models, &variables)?;
    let mut publish = match root.get("publish") {
        Some(table) => Publish::read(&variables.expand(table)?)?,
        None => Publish::default(),
    };
    let sidecars = publish.sidecars(&models, &steps, &files);
    files.extend(sidecars);
    if options.wants_model_card {
        publish.card.get_or_insert_default();
    }
    if let Some(card) = &mut publish.card {
        card.recipe = PublicCopy::of(&merged.stated_files, &root.to_json(), &options.overrides)?;
    }
    let recipe = Recipe {
        prefix: String::new(),
        paths: merged.paths,
        is_from_stdin: false,
        models,
        files,
        steps,
        exports,
        publish,
        lock: merged.lock,
        git: merged.git,
        checkouts: merged
            .git_includes
            .iter()
            .map(|git| git.checkout.folder.clone())
            .collect(),
        generated: Vec::new(),
    };
    references::check(&recipe, &step_table)?;
    access.check(&recipe)?;
    Ok(recipe)
}

fn read_files(table: &TomlTable, variables: &Variables) -> Result<Vec<NamedSource>> {
    let mut files = Vec::new();
    for TomlEntry { key, value } in table.entries() {
        let name = file_names::in_output_folder(&variables.expand(key)?)?;
        files.push(NamedSource::read(name, &variables.expand(value)?)?);
    }
    Ok(files)
}

fn no_models_error(merged: &MergedRecipe) -> RecipeError {
    let message = match merged.paths.first() {
        Some(path) => format!("{} has no models", path.display()),
        None => "the recipe has no models".to_owned(),
    };
    RecipeError::plain(message)
        .help("add a [models] table with a line such as `model = \"model.onnx\"`")
}
