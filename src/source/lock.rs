//! The lock file: the commit of each git include and hub repository, and the SHA-256 of each file taken from it.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::Location;
use super::hub_cache::is_commit;
use crate::scratch;

const VERSION: i64 = 1;
const HEADER: &str =
    "# Written by qbuild. Commit it with the recipe; `qbuild lock --update` moves it on.\n";

#[derive(Default)]
pub struct LockFile {
    /// `None` for a recipe that no file holds.
    pub path: Option<PathBuf>,
    pub pins: Pins,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pins {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub git: Vec<Pin>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hub: Vec<Pin>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    pub repository: String,
    pub revision: String,
    pub commit: String,
    #[serde(default)]
    pub sha256: BTreeMap<String, String>,
}

impl LockFile {
    /// The lock of a recipe. If there is no such file, it pins nothing.
    pub fn beside(recipe: &Path) -> Result<Self> {
        let is_toml = recipe
            .extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("toml"));
        let path = if is_toml {
            recipe.with_extension("lock")
        } else {
            recipe.with_added_extension("lock")
        };
        let pins = match fs_err::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Pins::default()),
            text => text.map_err(Into::into).and_then(|text| Pins::parse(&text)),
        };
        let advice = || {
            format!(
                "cannot use the lock file {}; mend it, or delete it to pin everything anew",
                path.display()
            )
        };
        Ok(Self {
            pins: pins.with_context(advice)?,
            path: Some(path),
        })
    }

    pub fn has(&self, location: &Location) -> bool {
        let Location::Hub(file) = location else {
            return false;
        };
        Pin::find(&self.pins.hub, &file.repository, &file.revision)
            .is_some_and(|pin| pin.sha256.contains_key(&file.path))
    }

    pub fn write(&self, pins: &Pins) -> Result<()> {
        let Some(path) = &self.path else {
            return Ok(());
        };
        let text = format!("{HEADER}version = {VERSION}\n\n{}", toml::to_string(pins)?);
        Ok(scratch::write_whole(path, text.as_bytes())?)
    }
}

impl Pins {
    fn parse(text: &str) -> Result<Self> {
        let mut table: toml::Table = text.parse()?;
        match table
            .remove("version")
            .and_then(|version| version.as_integer())
        {
            Some(VERSION) => {}
            Some(later) if later > VERSION => {
                bail!("it has version {later}, which needs a newer qbuild")
            }
            _ => bail!("it lacks `version = {VERSION}`"),
        }
        let pins: Self = table.try_into()?;
        pins.git.iter().chain(&pins.hub).try_for_each(|pin| {
            ensure!(is_commit(&pin.commit), "`{}` is not a commit", pin.commit);
            Ok(())
        })?;
        Ok(pins)
    }

    /// Takes in what a build used. Fails if a file has other content at the same commit.
    pub fn absorb(&mut self, used: &Self) -> Result<()> {
        for (pins, used) in [(&mut self.git, &used.git), (&mut self.hub, &used.hub)] {
            for new in used {
                let old = pins
                    .iter()
                    .position(|old| old.is_for(&new.repository, &new.revision));
                let old = old
                    .map(|index| pins.remove(index))
                    .filter(|old| old.commit == new.commit);
                let mut sha256 = old.map(|old| old.sha256).unwrap_or_default();
                for (file, sum) in &new.sha256 {
                    ensure!(
                        sha256.entry(file.clone()).or_insert(sum.clone()) == sum,
                        "{file} of {} is not the file that the lock pins at {}; \
                         if its copy in a cache was changed, delete that commit's folder and run qbuild again",
                        new.repository,
                        new.commit
                    );
                }
                pins.push(Pin {
                    sha256,
                    ..new.clone()
                });
            }
            pins.sort();
        }
        Ok(())
    }

    /// One line for each way in which these pins differ from earlier ones.
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        for (pins, earlier) in [(&self.git, &earlier.git), (&self.hub, &earlier.hub)] {
            for pin in pins {
                let change = match Pin::find(earlier, &pin.repository, &pin.revision) {
                    None => format!("is new, at {:.12}", pin.commit),
                    Some(old) if old.commit != pin.commit => {
                        format!("moved from {:.12} to {:.12}", old.commit, pin.commit)
                    }
                    Some(old) if old != pin => "has other files".to_owned(),
                    Some(_) => continue,
                };
                changes.push(format!("{}@{} {change}", pin.repository, pin.revision));
            }
            let gone = earlier
                .iter()
                .filter(|old| Pin::find(pins, &old.repository, &old.revision).is_none());
            changes.extend(
                gone.map(|old| format!("{}@{} is no longer used", old.repository, old.revision)),
            );
        }
        changes
    }
}

impl Pin {
    pub fn find<'a>(pins: &'a [Self], repository: &str, revision: &str) -> Option<&'a Self> {
        pins.iter().find(|pin| pin.is_for(repository, revision))
    }

    fn is_for(&self, repository: &str, revision: &str) -> bool {
        self.repository == repository && self.revision == revision
    }
}
