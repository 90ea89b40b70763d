//! Short ways to load a recipe and to look at it.

use crate::recipe::{LoadOptions, Recipe, RecipeError};

pub fn try_load(text: &str, overrides: &[(&str, &str)]) -> Result<Recipe, RecipeError> {
    let mut options = LoadOptions::default();
    for (name, value) in overrides {
        options
            .overrides
            .push((name.to_string(), value.to_string()));
    }
    Recipe::from_text("recipe.toml", text.to_owned(), &options)
}

#[track_caller]
pub fn load(text: &str) -> Recipe {
    try_load(text, &[]).unwrap()
}

/// The error as the terminal shows it.
#[track_caller]
pub fn error_text(result: Result<Recipe, RecipeError>) -> String {
    result.err().expect("the recipe is refused").render(false)
}

/// Checks the error's first line, the text above its carets, and its help.
#[track_caller]
pub fn assert_refused(text: &str, message: &str, underlined: &str, help: Option<&str>) {
    let error = error_text(try_load(text, &[]));
    let lines: Vec<&str> = error.lines().collect();
    assert_eq!(lines[0], format!("error: {message}"), "{error}");

    let caret_line = lines.iter().position(|line| line.ends_with('^')).unwrap();
    let carets = lines[caret_line].find('^').unwrap()..lines[caret_line].len();
    assert_eq!(&lines[caret_line - 1][carets], underlined, "{error}");

    let found_help = error.split_once("= help: ").map(|(_, help)| help);
    assert_eq!(found_help, help, "{error}");
}

/// Each step as `MODEL:STEP`.
pub fn targets(recipe: &Recipe) -> Vec<String> {
    recipe
        .steps
        .iter()
        .map(|step| recipe.target(step))
        .collect()
}
