//! Refuses writes that would overwrite a source or each other, or land outside the output folder.

use std::collections::BTreeMap;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

use super::claims::{Claim, Claims, is_chunk_suffix};
use super::record::RECORD_FOLDER;
use crate::paths::{PathResolver, real_folder};
use crate::recipe::RecipeError;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// Knows the files that a run's recipes read.
pub struct Guard {
    sources: TakenPaths,
    /// The folder that holds all of the cache.
    real_cache: PathBuf,
    /// Files that the caller will write itself.
    reports: Vec<PathBuf>,
}

/// What each real path is taken by. Paths are in lower case, since macOS and Windows ignore case.
type TakenPaths = BTreeMap<String, String>;

impl Guard {
    pub fn new(sources: &[PathBuf], cache: &Path, reports: &[PathBuf]) -> Self {
        let mut resolver = PathResolver::default();
        let mut taken = TakenPaths::new();
        for source in sources {
            // A source that is a link takes its own path, and each on the way to its target.
            let first = resolver.file(source);
            let next = |link: &PathBuf| {
                let target = link.read_link().ok()?;
                Some(resolver.file(&link.with_file_name(target)))
            };
            for path in std::iter::successors(Some(first), next).take(MAX_LINKS) {
                let description = || format!("the source {}", source.display());
                taken.entry(lower_case(&path)).or_insert_with(description);
            }
        }
        Self {
            sources: taken,
            real_cache: real_folder(cache),
            reports: reports.to_vec(),
        }
    }

    pub fn is_source(&self, path: &Path) -> bool {
        let path = PathResolver::default().file(path);
        self.sources.contains_key(&lower_case(&path))
    }

    pub fn check(&self, out: &Path, claims: &Claims) -> Result<(), RecipeError> {
        if out.exists() && !out.is_dir() {
            let message = format!("the output folder {} is a file", out.display());
            return Err(RecipeError::plain(message));
        }
        let real_out = real_folder(out);
        let mut resolver = PathResolver::default();
        let mut claimed = TakenPaths::new();
        let mut placed = Vec::new();
        for claim in &claims.0 {
            let path = resolver.file(&out.join(&claim.name));
            if let Some(fault) = place_fault(&real_out, &path) {
                return Err(claim.error(&fault));
            }
            if path.starts_with(&self.real_cache) {
                return Err(claim.error("land in the cache"));
            }
            // A source may be reached through a link to a folder.
            if path.is_dir() {
                return Err(claim.error("overwrite a folder"));
            }
            if claim
                .copies
                .is_some_and(|source| resolver.file(source) == path)
            {
                continue;
            }
            let path = lower_case(&path);
            if let Some(other) = self.sources.get(&path).or(claimed.get(&path)) {
                return Err(claim.error(&format!("overwrite {other}")));
            }
            claimed.insert(path.clone(), format!("`{}` of {}", claim.name, claim.owner));
            placed.push((claim, path));
        }
        self.check_reports()?;
        self.require_free_reports(&claimed)?;
        for (claim, path) in placed {
            let other = clash(claim, &path, &self.sources).or(clash(claim, &path, &claimed));
            if let Some(other) = other {
                return Err(claim.error(&format!("clash with {other}")));
            }
        }
        Ok(())
    }

    /// Refuses only reports that would overwrite a source.
    pub fn check_reports(&self) -> Result<(), RecipeError> {
        self.require_free_reports(&self.sources)
    }

    fn require_free_reports(&self, taken: &TakenPaths) -> Result<(), RecipeError> {
        let mut resolver = PathResolver::default();
        for report in &self.reports {
            if let Some(other) = taken.get(&lower_case(&resolver.file(report))) {
                let message = format!("writing {} would overwrite {other}", report.display());
                return Err(RecipeError::plain(message));
            }
        }
        Ok(())
    }
}

/// Why qbuild must not write or remove the file at a real path. It completes "the file would".
pub(super) fn place_fault(real_out: &Path, path: &Path) -> Option<String> {
    let Ok(name) = path.strip_prefix(real_out) else {
        let path = path.display();
        return Some(format!(
            "leave the output folder through a link, for {path}"
        ));
    };
    if name.iter().any(|part| part.eq_ignore_ascii_case(".git")) {
        return Some("land in a `.git` folder".to_owned());
    }
    let name = PathBuf::from(lower_case(name));
    if name.starts_with(RECORD_FOLDER) || Path::new(RECORD_FOLDER).starts_with(name) {
        return Some("overwrite qbuild's record of the output folder".to_owned());
    }
    None
}

/// Whatever needs the claim's path as a folder, or has the name of one of its chunks.
fn clash<'a>(claim: &Claim, path: &str, taken: &'a TakenPaths) -> Option<&'a String> {
    for (other, description) in taken.range(path.to_owned()..) {
        let suffix = other.strip_prefix(path)?;
        if suffix.starts_with(MAIN_SEPARATOR) || claim.has_chunks && is_chunk_suffix(suffix) {
            return Some(description);
        }
    }
    None
}

fn lower_case(path: &Path) -> String {
    path.to_string_lossy().to_lowercase()
}
