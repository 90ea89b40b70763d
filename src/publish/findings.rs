//! How the output folder differs from a clean build's, and what a build has removed from it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Serialize;

/// What is wrong with a file that stays in the folder. Of several reasons, the first in this list is given. The
/// serialised names are those of `--json`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Staleness {
    NoLongerBuilt,
    /// No longer built, and not known to be safe to remove.
    Kept,
    /// As `Kept`, but the build pruned, so the record has dropped it.
    Forgotten,
    UnknownRecipe,
    UnusedData,
    Outdated,
    Changed,
    /// Built, but missing from the sums or the manifest.
    Unlisted,
    /// In the earlier sums, but not known to be qbuild's.
    Unrecorded,
    /// A graph of the user's, whose data file was replaced.
    LostItsData,
}

impl Staleness {
    /// Completes "the folder has files that".
    fn description(self) -> &'static str {
        match self {
            Self::NoLongerBuilt => "the recipe no longer builds; `--prune` removes them",
            Self::Kept => {
                "the recipe no longer builds, but that may have been edited or that another model reads; \
                 delete them, or pass `--prune` to leave them and forget them"
            }
            Self::Forgotten => {
                "`--prune` has left, because they were edited or another model reads them; \
                 they count as yours from now on"
            }
            Self::UnknownRecipe => {
                "this recipe does not build, and whose own recipe is not to be found; \
                 build that one again, or delete them"
            }
            Self::UnusedData => "are named as data files, and that no model reads; delete them",
            Self::Outdated => {
                "were made from other sources or options than the recipe now has; build them again"
            }
            Self::Changed => "were changed after qbuild wrote them; build them again",
            Self::Unlisted => {
                "are missing from its sums or its manifest until they are built again"
            }
            Self::Unrecorded => {
                "its sums no longer list, because qbuild has no record of writing them"
            }
            Self::LostItsData => {
                "qbuild did not write, and that read a data file which it has replaced; delete them"
            }
        }
    }
}

/// All names are from the output folder.
#[derive(Clone, Default)]
pub struct Findings {
    pub removed: BTreeSet<String>,
    pub stale: BTreeMap<Staleness, BTreeSet<String>>,
    /// Outputs that this build has replaced with other content, by the recipe that had written them.
    pub taken_over: BTreeMap<String, BTreeSet<String>>,
}

impl Findings {
    pub fn warnings(&self, out: &Path) -> Vec<String> {
        let out = out.display();
        let mut warnings = Vec::new();
        for (recipe, names) in &self.taken_over {
            warnings.push(format!(
                "in {out}, this build replaced what {recipe} had written: {}",
                listed(names)
            ));
        }
        for (why, names) in &self.stale {
            warnings.push(format!(
                "{out} has stale files that {}: {}",
                why.description(),
                listed(names)
            ));
        }
        warnings
    }
}

fn listed(names: &BTreeSet<String>) -> String {
    Vec::from_iter(names.iter().map(String::as_str)).join(", ")
}
