//! How an output folder's record names the recipes that build into it.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::paths::{PathResolver, real_folder, with_slashes};
use crate::recipe::Recipe;

/// The recipe that is being built.
pub(super) struct Owner {
    /// Its path from the nearest folder that holds the output folder too. That stays the same from any
    /// working directory, and when the project moves.
    pub id: String,
    real_out: PathBuf,
}

impl Owner {
    pub fn new(recipe: &Recipe, out: &Path) -> Self {
        let real_out = real_folder(out);
        let place = place_of(recipe, &real_out);
        let relative = real_out
            .ancestors()
            .find_map(|folder| place.strip_prefix(folder).ok());
        Self {
            id: with_slashes(relative.unwrap_or(&place)),
            real_out,
        }
    }

    /// Also true of the id that this recipe had before it or the folder was moved.
    pub fn is(&self, id: &str) -> bool {
        let has_same_name = Path::new(id).file_name() == Path::new(&self.id).file_name();
        id == self.id || (has_same_name && !self.exists(id))
    }

    pub fn is_among(&self, ids: &BTreeSet<String>) -> bool {
        ids.iter().any(|id| self.is(id))
    }

    /// Those of `ids` that are other recipes, and are still there.
    pub fn others_among(&self, ids: &BTreeSet<String>) -> BTreeSet<String> {
        let others = ids.iter().filter(|id| **id != self.id && self.exists(id));
        others.cloned().collect()
    }

    fn exists(&self, id: &str) -> bool {
        let mut folders = self.real_out.ancestors();
        folders.any(|folder| folder.join(id).exists())
    }
}

/// A recipe from stdin goes by its first output, so that many can share a folder. That of `qbuild quantize` goes by
/// the folder of its models.
fn place_of(recipe: &Recipe, real_out: &Path) -> PathBuf {
    if let Some(path) = recipe.paths.first() {
        return PathResolver::default().file(path);
    }
    let first_output = recipe.steps.iter().find_map(|step| step.output.as_ref());
    if let Some(output) = first_output
        && recipe.is_from_stdin
    {
        return real_out.join(&output.name);
    }
    let model = recipe
        .models
        .iter()
        .find_map(|model| model.location.local());
    real_folder(&model.unwrap_or(Path::new("")).with_file_name(""))
}
