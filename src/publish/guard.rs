//! Refuses outputs that would overwrite a source or each other, or land outside the output folder.

use std::collections::BTreeMap;
use std::path::{MAIN_SEPARATOR, Path, PathBuf};

use super::claims::{Claim, Claims, is_chunk_suffix};
use crate::onnx::data_locations;
use crate::paths::{PathResolver, real_folder};
use crate::recipe::RecipeError;

pub struct Guard<'a> {
    pub out: &'a Path,
    /// The folder that holds all of the cache.
    pub cache: &'a Path,
    /// The files that the run reads.
    pub sources: &'a [PathBuf],
    /// Files that the caller will write itself.
    pub reports: &'a [PathBuf],
}

/// What each real path is taken by. Paths are in lower case, since macOS and Windows ignore case.
type TakenPaths = BTreeMap<String, String>;

impl Guard<'_> {
    pub fn check(&self, claims: &Claims) -> Result<(), RecipeError> {
        if self.out.exists() && !self.out.is_dir() {
            let message = format!("the output folder {} is a file", self.out.display());
            return Err(RecipeError::plain(message));
        }
        let real_out = real_folder(self.out);
        let real_cache = real_folder(self.cache);
        let mut resolver = PathResolver::default();
        let mut taken = self.source_paths(&mut resolver);
        let mut placed = Vec::new();
        for claim in &claims.0 {
            let path = resolver.file(&self.out.join(&claim.name));
            if !path.starts_with(&real_out) {
                let fault = format!(
                    "leave the output folder through a link, for {}",
                    path.display()
                );
                return Err(claim.error(&fault));
            }
            if path.starts_with(&real_cache) {
                return Err(claim.error("land in the cache"));
            }
            if path
                .symlink_metadata()
                .is_ok_and(|metadata| metadata.is_dir())
            {
                return Err(claim.error("overwrite a folder"));
            }
            if claim
                .copies
                .is_some_and(|source| resolver.file(source) == path)
            {
                continue;
            }
            let description = format!("`{}` of {}", claim.name, claim.owner);
            if let Some(other) = taken.insert(lower_case(&path), description) {
                return Err(claim.error(&format!("overwrite {other}")));
            }
            placed.push((claim, lower_case(&path)));
        }
        self.require_free_reports(&taken, &mut resolver)?;
        for (claim, path) in placed {
            if let Some(other) = clash(claim, &path, &taken) {
                return Err(claim.error(&format!("clash with {other}")));
            }
        }
        Ok(())
    }

    /// A source that is a link takes its own path and that of its target.
    /// Refuses only reports that would overwrite a source.
    pub fn check_reports(&self) -> Result<(), RecipeError> {
        let mut resolver = PathResolver::default();
        let taken = self.source_paths(&mut resolver);
        self.require_free_reports(&taken, &mut resolver)
    }

    fn require_free_reports(
        &self,
        taken: &TakenPaths,
        resolver: &mut PathResolver,
    ) -> Result<(), RecipeError> {
        for report in self.reports {
            if let Some(other) = taken.get(&lower_case(&resolver.file(report))) {
                let message = format!("writing {} would overwrite {other}", report.display());
                return Err(RecipeError::plain(message));
            }
        }
        Ok(())
    }

    fn source_paths(&self, resolver: &mut PathResolver) -> TakenPaths {
        let mut taken = TakenPaths::new();
        for source in self.sources {
            let description = format!("the source {}", source.display());
            if source.is_symlink()
                && let Ok(target) = source.canonicalize()
            {
                taken.insert(lower_case(&target), description.clone());
            }
            taken.insert(lower_case(&resolver.file(source)), description);
        }
        taken
    }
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

/// The data files of a model that the run does not read, if they could lie among the outputs.
pub fn data_files_near(model: &Path, out: &Path) -> Vec<PathBuf> {
    let out = real_folder(out);
    let folder = real_folder(&model.with_file_name(""));
    let is_near = out.starts_with(&folder) || folder.starts_with(&out);
    if !is_near || !out.exists() {
        return Vec::new();
    }
    data_locations(model)
        .iter()
        .map(|name| model.with_file_name(name))
        .collect()
}
