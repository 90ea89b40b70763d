//! The lock file: the commit of each git include and hub repository, and the SHA-256 of each file
//! taken from it.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::location::Location;
use super::revision::is_git_commit;
use crate::paths::is_recipe_name;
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
    /// By the file's path in the repository.
    #[serde(default)]
    pub sha256: BTreeMap<String, String>,
}

impl LockFile {
    /// Where the lock of a recipe belongs.
    pub fn path_beside(recipe: &Path) -> PathBuf {
        if is_recipe_name(recipe) {
            recipe.with_extension("lock")
        } else {
            recipe.with_added_extension("lock")
        }
    }

    /// The lock of a recipe. If there is no such file, it pins nothing.
    pub fn beside(recipe: &Path) -> Result<Self> {
        let path = Self::path_beside(recipe);
        let pins = Pins::read(&path).with_context(|| {
            format!(
                "cannot use the lock file {}; mend it, or delete it to pin everything anew",
                path.display()
            )
        })?;
        Ok(Self {
            path: Some(path),
            pins,
        })
    }

    /// Whether this is a hub file whose checksum is pinned.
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
    fn read(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for its writer.
        ensure!(path.is_file() || !path.exists(), "it is not a regular file");
        match fs_err::read_to_string(path) {
            Ok(text) => Self::parse(&text),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(error.into()),
        }
    }

    fn parse(text: &str) -> Result<Self> {
        // The version comes first, since a later one may have keys that are unknown here.
        let mut table: toml::Table = text.parse()?;
        match table.remove("version") {
            Some(toml::Value::Integer(VERSION)) => {}
            Some(toml::Value::Integer(later)) if later > VERSION => {
                bail!("it has version {later}, which needs a newer qbuild")
            }
            _ => bail!("it lacks `version = {VERSION}`"),
        }
        let pins: Self = table.try_into()?;
        for pin in pins.git.iter().chain(&pins.hub) {
            ensure!(
                is_git_commit(&pin.commit),
                "`{}` is not a commit",
                pin.commit
            );
        }
        Ok(pins)
    }

    /// Takes in what a build used. Fails if a file has other content at the same commit.
    pub fn absorb(&mut self, used: &Self) -> Result<()> {
        merge(&mut self.git, &used.git)?;
        merge(&mut self.hub, &used.hub)
    }

    /// One line for each way in which these pins differ from earlier ones.
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let mut lines = changes(&earlier.git, &self.git);
        lines.extend(changes(&earlier.hub, &self.hub));
        lines
    }
}

fn merge(pins: &mut Vec<Pin>, used: &[Pin]) -> Result<()> {
    for new in used {
        let old = pins
            .iter_mut()
            .find(|old| old.is_for(&new.repository, &new.revision));
        match old {
            Some(old) if old.commit == new.commit => old.add_files_of(new)?,
            Some(old) => *old = new.clone(),
            None => pins.push(new.clone()),
        }
    }
    pins.sort();
    Ok(())
}

fn changes(before: &[Pin], after: &[Pin]) -> Vec<String> {
    let mut lines = Vec::new();
    for new in after {
        let change = match Pin::find(before, &new.repository, &new.revision) {
            None => format!("is new, at {:.12}", new.commit),
            Some(old) if old.commit != new.commit => {
                format!("moved from {:.12} to {:.12}", old.commit, new.commit)
            }
            Some(old) if old != new => "has other files".to_owned(),
            Some(_) => continue,
        };
        lines.push(format!("{} {change}", new.name()));
    }
    for old in before {
        if Pin::find(after, &old.repository, &old.revision).is_none() {
            lines.push(format!("{} is no longer used", old.name()));
        }
    }
    lines
}

impl Pin {
    pub fn find<'a>(pins: &'a [Self], repository: &str, revision: &str) -> Option<&'a Self> {
        pins.iter().find(|pin| pin.is_for(repository, revision))
    }

    fn is_for(&self, repository: &str, revision: &str) -> bool {
        self.repository == repository && self.revision == revision
    }

    fn name(&self) -> String {
        format!("{}@{}", self.repository, self.revision)
    }

    /// `other` is of the same commit.
    fn add_files_of(&mut self, other: &Self) -> Result<()> {
        for (file, sum) in &other.sha256 {
            let pinned = self.sha256.entry(file.clone()).or_insert(sum.clone());
            ensure!(
                pinned == sum,
                "{file} of {} is not the file that the lock pins at {}; if its copy in a cache was \
                 changed, delete that commit's folder and run qbuild again",
                other.repository,
                other.commit
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One file of a hub repository, at the commit that repeats `digit`.
    fn one_file(repository: &str, digit: &str, file: &str, sum: &str) -> Pins {
        let pin = Pin {
            repository: repository.to_owned(),
            revision: "main".to_owned(),
            commit: digit.repeat(40),
            sha256: [(file.to_owned(), sum.to_owned())].into(),
        };
        Pins {
            git: Vec::new(),
            hub: vec![pin],
        }
    }

    #[test]
    fn what_is_written_beside_a_recipe_is_read_back() {
        let folder = tempfile::tempdir().unwrap();
        let recipe = folder.path().join("recipe.toml");
        let file = Location::parse("hf://a/b/m.onnx", folder.path()).unwrap();
        let empty = LockFile::beside(&recipe).unwrap();
        assert_eq!(empty.path, Some(folder.path().join("recipe.lock")));
        assert!(!empty.has(&file));

        let pins = one_file("a/b", "1", "m.onnx", "aa");
        empty.write(&pins).unwrap();
        let lock = LockFile::beside(&recipe).unwrap();
        assert!(lock.pins == pins && lock.has(&file));
    }

    #[test]
    fn bad_lock_files_are_explained() {
        let branch = "version = 1\ngit = [{repository = 'r', revision = 'v', commit = 'main'}]";
        for (text, complaint) in [
            ("", "it lacks `version = 1`"),
            ("version = 2\nnew = 1", "needs a newer qbuild"),
            ("version = 1\nnew = 1", "unknown field `new`"),
            (branch, "`main` is not a commit"),
        ] {
            let error = Pins::parse(text).err().unwrap().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }

    #[test]
    fn files_add_up_at_one_commit_and_start_anew_at_another() {
        let mut pins = one_file("a/b", "1", "x", "aa");
        pins.absorb(&one_file("a/b", "1", "y", "bb")).unwrap();
        assert_eq!(Vec::from_iter(pins.hub[0].sha256.keys()), ["x", "y"]);
        assert!(pins.absorb(&one_file("a/b", "1", "x", "cc")).is_err());

        let moved = one_file("a/b", "2", "x", "cc");
        pins.absorb(&moved).unwrap();
        assert!(pins == moved);
    }

    #[test]
    fn each_kind_of_change_has_its_line() {
        let before = one_file("a/b", "1", "x", "aa");
        assert!(before.changes_since(&before).is_empty());
        assert_eq!(
            one_file("a/b", "2", "x", "aa").changes_since(&before),
            ["a/b@main moved from 111111111111 to 222222222222"]
        );
        assert_eq!(
            one_file("a/b", "1", "y", "aa").changes_since(&before),
            ["a/b@main has other files"]
        );
        assert_eq!(
            one_file("a/c", "1", "x", "aa").changes_since(&before),
            [
                "a/c@main is new, at 111111111111",
                "a/b@main is no longer used"
            ]
        );
    }
}
