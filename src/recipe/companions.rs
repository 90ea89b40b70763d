//! The files that go with a model if they are there, such as its tokenizer.

use crate::source::Location;

/// Lock files of earlier releases lack these companions of the built-in recipes, and must still hold.
pub const LATER_COMPANIONS: [&str; 1] = ["genai_config.json"];

/// Where a model's companion may lie, in the order of the search.
pub fn companion_locations(model: &Location, name: &str) -> Vec<Location> {
    let mut locations = vec![model.sibling(name)];
    if let Some(folder) = model.folder_named("onnx") {
        locations.push(folder.sibling(name));
    }
    locations
}
