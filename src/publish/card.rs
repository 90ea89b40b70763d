//! Writes the model card, and never over what a person wrote.
//!
//! A card ends in the digest of its own text, since the record of the output folder is not uploaded with it.

use anyhow::Result;

use super::inventory::Inventory;
use crate::digest::Digest;
use crate::recipe::MODEL_CARD_NAME;

const SEAL_START: &str =
    "\n<!-- qbuild wrote this file, and keeps it up to date until it is edited. ";

impl Inventory<'_> {
    /// Returns false if the folder has a file of that name which is the user's.
    pub fn write_model_card(&mut self, text: &str) -> Result<bool> {
        let path = self.folder.path(MODEL_CARD_NAME);
        if path.exists() && !is_unedited(&String::from_utf8_lossy(&fs_err::read(path)?)) {
            self.outputs.remove(MODEL_CARD_NAME);
            return Ok(false);
        }
        self.write_own_config(
            MODEL_CARD_NAME,
            None,
            Some(sealed(&text.replace("\r\n", "\n")).into_bytes()),
        )
    }
}

fn sealed(text: &str) -> String {
    let digest = Digest::of(text.as_bytes()).to_string();
    format!("{text}{SEAL_START}{digest:.16} -->\n")
}

fn is_unedited(card: &str) -> bool {
    // git may have changed the line ends.
    let card = card.replace("\r\n", "\n");
    card.rsplit_once(SEAL_START)
        .is_some_and(|(text, _)| sealed(text) == card)
}
