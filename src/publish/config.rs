//! The file that a consumer edits, such as `config.json`. It may start from the recipe's own original, from
//! another recipe's, from the user's file in the output folder, or from nothing.

use anyhow::{Context, Result};

use super::condition::Condition;
use super::inventory::{Inventory, line_for_bytes};
use super::record::{OutputKind, RecordedOutput};
use crate::digest::Digest;
use crate::scratch;

/// From an original, if there is one, to the file's content. `None` if the file is not needed.
pub type EditConfig<'a> = &'a dyn Fn(Option<Vec<u8>>) -> Result<Option<Vec<u8>>>;

impl Inventory<'_> {
    /// Returns whether the file is this recipe's.
    pub fn write_config(
        &mut self,
        name: &str,
        original: Option<Vec<u8>>,
        edit: EditConfig,
    ) -> Result<bool> {
        if let Some(original) = original {
            let origin = Digest::of(&original);
            return self.write_own_config(name, Some(origin), edit(Some(original))?);
        }
        let path = self.folder.path(name);
        if !path.is_file() {
            return self.write_own_config(name, None, edit(None)?);
        }
        let present = fs_err::read(&path)?;
        let recorded = self.outputs.get(name);
        let intact = recorded.filter(|output| output.condition == Condition::Intact);
        let intact = intact.map(|output| output.record.clone());
        if intact.as_ref().is_some_and(|line| self.may_replace(line)) {
            return self.replace_config(name, present, edit);
        }

        let edited = edit(Some(present.clone())).with_context(|| self.folder.failure(name))?;
        let edited = edited.unwrap_or(present);
        if let Some(earlier) = intact {
            let mut line = line_for_bytes(OutputKind::Config, name, &edited);
            line.origin = earlier.origin;
            line.recipes = earlier.recipes;
            self.write(line, &edited)?;
            return Ok(false);
        }
        // Nothing of the user's is in it, so a lost record does not make it theirs.
        if edit(None)?.as_ref() == Some(&edited) {
            return self.write_own_config(name, None, Some(edited));
        }
        self.amend_users_config(name, &edited)?;
        Ok(false)
    }

    /// A file that was made from nothing is every recipe's. One with an original is only its own recipe's.
    fn may_replace(&self, config: &RecordedOutput) -> bool {
        let owner = &self.folder.owner;
        let has_no_original = config.kind == OutputKind::Config && original_of(config).is_none();
        let is_own = config.recipes.contains(&owner.id);
        has_no_original || (is_own && owner.others_among(&config.recipes).is_empty())
    }

    /// For a recipe without an original. A file that it does not need may stay for a former model, unless it
    /// is wrong about the models.
    fn replace_config(&mut self, name: &str, present: Vec<u8>, edit: EditConfig) -> Result<bool> {
        let content = edit(None)?;
        if content.is_none() && edit(Some(present.clone()))? != Some(present) {
            self.remove_output(name)?;
        }
        self.write_own_config(name, None, content)
    }

    pub(super) fn write_own_config(
        &mut self,
        name: &str,
        origin: Option<Digest>,
        content: Option<Vec<u8>>,
    ) -> Result<bool> {
        let Some(content) = content else {
            return Ok(false);
        };
        let mut line = line_for_bytes(OutputKind::Config, name, &content);
        line.origin = origin;
        line.recipes.insert(self.folder.owner.id.clone());
        if let Some(earlier) = self.outputs.get(name).map(|output| &output.record) {
            let others = self.folder.owner.others_among(&earlier.recipes);
            let earlier_origin = original_of(earlier);
            if earlier_origin == origin {
                line.recipes.extend(others);
            } else if earlier_origin.is_some() {
                self.folder.note_taken_over(name, others);
            }
        }
        self.write(line, &content)?;
        Ok(true)
    }

    /// The file stays the user's: it is never removed, and no sums list it.
    fn amend_users_config(&mut self, name: &str, edited: &[u8]) -> Result<()> {
        // An edited copy of a former original stays in the record, to be reported as stale.
        let recorded = self.outputs.get(name);
        if recorded.is_some_and(|output| output.record.origin.is_none()) {
            self.outputs.remove(name);
        }
        if self.must_write(name, edited)? {
            scratch::write_whole(&self.folder.path(name), edited)
                .with_context(|| self.folder.failure(name))?;
            self.folder.note_description(name, edited, true);
        }
        Ok(())
    }
}

/// A plain copy's subject is the digest of its original.
fn original_of(config: &RecordedOutput) -> Option<Digest> {
    config.origin.or(config.subject)
}
