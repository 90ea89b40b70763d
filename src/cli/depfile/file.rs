//! Writes the depfile, such that the next run of Make or Ninja has work only if something has changed.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::prerequisites::Prerequisites;
use super::syntax;
use crate::digest::Digest;
use crate::engine::{Event, Observer};
use crate::lookups::Lookups;
use crate::paths::{PathResolver, real_folder, with_slashes};
use crate::recipe::RecipeError;
use crate::reports::Report;
use crate::scratch;
use crate::store::Store;

/// A prerequisite that never exists, which leaves the target out of date.
const RUN_AGAIN: &str = "qbuild-must-run-again";
/// Ninja keeps this file beside its log while it runs commands.
const NINJA_LOCK: &str = ".ninja_lock";

pub struct Depfile<'a> {
    pub path: &'a Path,
    /// Without one, the rule is for all outputs.
    pub target: Option<&'a Path>,
    pub cache: &'a Path,
}

impl Depfile<'_> {
    /// Whether the path is free, or holds the depfile of an earlier build. Anything else there may be a source.
    pub fn is_replaceable(&self) -> bool {
        !self.path.exists()
            || self
                .text()
                .is_some_and(|text| syntax::looks_like_rules(&text))
    }

    pub fn write(
        &self,
        reports: &[Report],
        lookups: &Lookups,
        observer: &dyn Observer,
    ) -> Result<()> {
        let outputs: Vec<&Path> = reports
            .iter()
            .flat_map(|report| &report.outputs)
            .map(|output| output.path.as_path())
            .collect();
        let targets = match self.target {
            Some(target) => vec![target],
            None => outputs.clone(),
        };
        if targets.is_empty() {
            let help = "name the rule's target with `--depfile-target`";
            bail!(RecipeError::plain("the build has no output").help(help));
        }

        let mut prerequisites = Prerequisites::of(lookups.consulted());
        // The cache changes in every build, and what a build reads from there is pinned by the lock file.
        prerequisites.leave_out(&Store::root(self.cache));
        if let Some(target) = self.target
            && !target.is_dir()
        {
            prerequisites.leave_out(target);
        }
        leave_out_ninjas_folder(&mut prerequisites.folders, observer);

        let mut names = self.spell_all(&prerequisites);
        // The target will be newer than whatever has changed during the build.
        if !lookups.changes().is_empty() {
            names.insert(RUN_AGAIN.to_owned());
        }
        self.save(&targets, &names)
            .with_context(|| format!("cannot write the depfile {}", self.path.display()))?;
        lookups.note_own_write(self.path);

        for output in outputs {
            if self.target.is_none_or(|target| target == output) {
                // If this fails, the build only runs more often than it must.
                catch_up_with(&prerequisites.folders, output).ok();
                lookups.note_own_write(output);
            }
        }
        Ok(())
    }

    fn text(&self) -> Option<String> {
        // Opening a pipe would wait for its writer.
        if !self.path.is_file() {
            return None;
        }
        std::fs::read_to_string(self.path).ok()
    }

    fn save(&self, targets: &[&Path], prerequisites: &BTreeSet<String>) -> Result<()> {
        let targets: Vec<String> = targets
            .iter()
            .map(|path| syntax::target(path))
            .collect::<Result<_>>()?;
        let text = syntax::rules(&targets, prerequisites);
        // Replacing the file changes its folder, which may be a prerequisite of this rule or of another.
        if self.text().as_ref() != Some(&text) {
            scratch::write_whole(self.path, text.as_bytes())?;
        }
        // The depfile may be the target itself. The same bytes, written in place, make it the newest of all.
        let mut file = fs_err::OpenOptions::new().write(true).open(self.path)?;
        Ok(file.write_all(text.as_bytes())?)
    }

    fn spell_all(&self, prerequisites: &Prerequisites) -> BTreeSet<String> {
        let here = real_folder(Path::new("."));
        let from_here = |path: &Path| pathdiff::diff_paths(path, &here).unwrap_or(path.to_owned());
        let mut resolver = PathResolver::default();
        let mut names = BTreeSet::new();
        for file in &prerequisites.files {
            // Ninja cancels `name/..` out, which is wrong if `name` is a link.
            if file.components().any(|part| part == Component::ParentDir) {
                names.insert(self.spell(&from_here(&resolver.file(file))));
            } else {
                names.insert(self.spell(file));
            }
        }
        for folder in &prerequisites.folders {
            let mut path = from_here(folder);
            // The dot keeps Make from taking a folder such as `test` for the phony target of that name.
            if folder.is_dir() {
                path.push(".");
            }
            names.insert(self.spell(&path));
        }
        names
    }

    /// Both tools follow links, so a link with a plain name stands in for a path that they cannot read.
    fn spell(&self, path: &Path) -> String {
        syntax::prerequisite(path)
            .or_else(|| syntax::prerequisite(&self.link_to(path).ok()?))
            .unwrap_or_else(|| RUN_AGAIN.to_owned())
    }

    fn link_to(&self, path: &Path) -> io::Result<PathBuf> {
        #[cfg(unix)]
        use std::os::unix::fs::symlink;
        #[cfg(windows)]
        use std::os::windows::fs::symlink_file as symlink;

        let target = std::path::absolute(path)?;
        let folder = Store::links(self.cache);
        let link = folder.join(Digest::of(target.as_os_str().as_encoded_bytes()).to_string());
        std::fs::create_dir_all(folder)?;
        match symlink(target, &link) {
            Err(error) if !link.is_symlink() => Err(error),
            _ => Ok(link),
        }
    }
}

/// Ninja removes its lock after its last command. A rule that depended on that folder would never be up to date.
fn leave_out_ninjas_folder(folders: &mut BTreeSet<PathBuf>, observer: &dyn Observer) {
    for folder in folders.extract_if(.., |folder| folder.join(NINJA_LOCK).exists()) {
        observer.notify(Event::Warning(&format!(
            "Ninja will not see new files in {}, because it keeps its own there; set `builddir` to another folder",
            with_slashes(&folder)
        )));
    }
}

/// An output that is the target keeps its time while its bytes stay the same. So without this, one unrelated file in
/// any of the folders would leave it out of date for good.
fn catch_up_with(folders: &BTreeSet<PathBuf>, output: &Path) -> io::Result<()> {
    let own_time = output.metadata()?.modified()?;
    let mut newest = own_time;
    for folder in folders {
        newest = newest.max(folder.metadata()?.modified()?);
    }
    if newest > own_time {
        let file = std::fs::File::options().write(true).open(output)?;
        file.set_modified(newest)?;
    }
    Ok(())
}
