//! Recipes in files: includes, relative paths, globs, and several recipes at once.

use tempfile::TempDir;

use super::support::{assert_refused, error_text, load, targets, try_load};
use crate::recipe::{LoadOptions, Recipe, RecipeError, RecipePath};

fn folder_with(files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    folder
}

fn load_from(folder: &TempDir) -> Result<Recipe, RecipeError> {
    Recipe::load(&folder.path().join("recipe.toml"), &LoadOptions::default())
}

#[test]
fn tables_merge_and_the_later_file_wins() {
    let folder = folder_with(&[
        (
            "a.toml",
            "steps.q4 = { op = 'nbits', block_size = 16, output = 'a' }",
        ),
        ("b.toml", "steps.q4 = { block_size = 64, output = 'b' }"),
        (
            "recipe.toml",
            "include = ['a.toml', 'b.toml']\nmodels.m = 'm'\nsteps.q4.output = 'c'",
        ),
    ]);
    let recipe = load_from(&folder).unwrap();
    assert_eq!(recipe.steps[0].op.options["block_size"], 64);
    assert_eq!(recipe.steps[0].output.as_ref().unwrap().name, "c");
    assert_eq!(recipe.paths.len(), 3);
}

#[test]
fn a_path_starts_at_the_file_that_states_its_beginning() {
    let folder = folder_with(&[
        (
            "base/base.toml",
            "models = { a = 'a.onnx', b = '{source}/b.onnx' }",
        ),
        (
            "recipe.toml",
            "include = ['base/base.toml']\nvars.source = 'in'",
        ),
    ]);
    let models = load_from(&folder).unwrap().models;
    assert_eq!(
        models[0].location.local().unwrap(),
        folder.path().join("base/a.onnx")
    );
    assert_eq!(
        models[1].location.local().unwrap(),
        folder.path().join("in/b.onnx")
    );
}

#[test]
fn includes_in_a_circle_are_refused() {
    let folder = folder_with(&[
        ("base.toml", "include = ['recipe.toml']"),
        ("recipe.toml", "include = ['base.toml']"),
    ]);
    let error =
        error_text(load_from(&folder)).replace(&format!("{}/", folder.path().display()), "");
    let expected = "error: includes form a cycle: recipe.toml -> base.toml -> recipe.toml\n --> base.toml:1:12";
    assert!(error.starts_with(expected), "{error}");
}

#[test]
fn a_missing_include_is_noted_as_looked_for() {
    let folder = folder_with(&[("recipe.toml", "include = ['absent.toml']")]);
    let options = LoadOptions::default();
    assert!(Recipe::load(&folder.path().join("recipe.toml"), &options).is_err());
    let tried = options.lookups.consulted().tried;
    assert_eq!(tried, [folder.path().join("absent.toml")].into());
}

#[test]
fn built_in_recipes_are_found_by_name() {
    let recipe = load("include = ['std:onnx-community']\nmodels.model = 'm.onnx'");
    assert!(targets(&recipe).contains(&"model:q4f16".to_owned()));
    assert_refused(
        "include = ['std:sherpo']",
        "there is no built-in recipe `std:sherpo`",
        "'std:sherpo'",
        Some("did you mean `std:sherpa`?"),
    );
}

#[test]
fn a_later_version_is_refused_before_its_keys() {
    assert_refused(
        "novelty = 1\nversion = 2",
        "expected version 1, found 2",
        "2",
        Some("a recipe of a later version needs a newer qbuild"),
    );
}

#[test]
fn errors_hide_the_login_of_an_address() {
    let error = error_text(try_load("models.m = 'ftp://me:secret@host/m'", &[]));
    assert!(error.contains("'ftp://*********@host/m'"), "{error}");
    assert!(!error.contains("secret"), "{error}");
}

#[test]
fn a_glob_names_models_by_what_its_wildcards_matched() {
    let cases: [(&str, &[&str]); 4] = [
        ("in/*.onnx", &["x-top"]),
        ("in/*/model.onnx", &["x-a"]),
        ("in/**/model.onnx", &["x-a", "x-b-c"]),
        ("in/**/*.onnx", &["x-a-model", "x-b-c-model", "x-top"]),
    ];
    for (glob, expected) in cases {
        let folder = folder_with(&[
            ("in/top.onnx", ""),
            ("in/.hidden.onnx", ""),
            ("in/a/model.onnx", ""),
            ("in/b/c/model.onnx", ""),
            ("recipe.toml", &format!("models.'x-*' = '{glob}'")),
        ]);
        let models = load_from(&folder).unwrap().models;
        let mut names: Vec<String> = models.into_iter().map(|model| model.name).collect();
        names.sort();
        assert_eq!(names, expected, "{glob}");
    }
}

#[test]
fn an_override_goes_to_the_recipes_that_have_its_variable() {
    let folder = folder_with(&[
        ("a.toml", "vars.name = 'old'\nfiles.'{name}' = 'f'"),
        ("b.toml", "files.fixed = 'f'"),
        ("part.toml", "steps.q4.op = 'nbits'"),
    ]);
    let paths = ["a.toml", "b.toml", "part.toml"].map(|name| RecipePath {
        path: folder.path().join(name),
        is_optional: true,
    });
    let options = LoadOptions {
        overrides: vec![("name".to_owned(), "new".to_owned())],
        ..LoadOptions::default()
    };
    let recipes = Recipe::load_all(&paths, &options).unwrap();
    let names: Vec<&str> = recipes
        .iter()
        .map(|recipe| &*recipe.files[0].name)
        .collect();
    assert_eq!(names, ["new", "fixed"]);
}
