//! Refuses outputs that would overwrite a source or each other, or land outside the output folder.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use super::manifest;
use crate::conventions::transformers_js;
use crate::engine::{BuildRequest, Inputs, Options};
use crate::onnx::data_locations;
use crate::recipe::{Consumer, Recipe, RecipeError, Span};

/// A file that the build may write.
struct Claim<'a> {
    name: String,
    owner: String,
    span: Option<&'a Span>,
    /// Also claims the name with `_1`, `_2` and so on.
    has_chunks: bool,
    /// The source that this file merely copies. Where they are one file, there is nothing to write.
    copies: Option<&'a Path>,
}

/// Runs first without `inputs`, and again once companions and data files are known.
pub fn check(
    order: &BuildRequest,
    all: &[BuildRequest],
    options: &Options,
    inputs: Option<&Inputs>,
) -> Result<(), RecipeError> {
    let (BuildRequest { recipe, out }, Options { cache, reports, .. }) = (order, options);
    let claims = claims(recipe, inputs);
    let mut resolver = Resolver::default();
    let (real_out, real_cache) = (resolver.folder(out), resolver.folder(&cache.join("v1")));
    if out.exists() && !out.is_dir() {
        return Err(RecipeError::plain(format!(
            "the output folder {} is a file",
            out.display()
        )));
    }
    // What each path, in lower case, is taken by: macOS and Windows ignore case.
    let mut taken: BTreeMap<String, String> = BTreeMap::new();
    let declared: Vec<PathBuf> = all
        .iter()
        .flat_map(|order| order.recipe.local_paths())
        .filter(|path| !path.is_dir())
        .collect();
    let read = inputs
        .into_iter()
        .flat_map(Inputs::sources)
        .flat_map(|source| &source.paths);
    // The targets may leave out a model whose data files lie among the outputs.
    let unread = recipe
        .models
        .iter()
        .enumerate()
        .filter(|(index, _)| inputs.is_some_and(|inputs| inputs.model(*index).is_none()));
    let is_near = |model: &&Path| {
        let folder = resolver.file(model).with_file_name("");
        real_out.exists() && (real_out.starts_with(&folder) || folder.starts_with(&real_out))
    };
    let near = unread
        .filter_map(|(_, model)| model.location.local())
        .filter(is_near);
    let their_data: Vec<PathBuf> = near
        .flat_map(|model| {
            data_locations(model)
                .into_iter()
                .map(|name| model.with_file_name(name))
        })
        .collect();
    for path in declared.iter().chain(read).chain(&their_data) {
        let target = path
            .is_symlink()
            .then(|| path.canonicalize().ok())
            .flatten();
        taken.extend(
            [resolver.file(path)]
                .iter()
                .chain(&target)
                .map(|real| (folded(real), format!("the source {}", path.display()))),
        );
    }

    let mut placed = Vec::new();
    for claim in &claims {
        let path = resolver.file(&out.join(&claim.name));
        if !path.starts_with(&real_out) {
            return Err(claim.error(&format!(
                "leave the output folder through a link, for {}",
                path.display()
            )));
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
        if let Some(other) = taken.insert(
            folded(&path),
            format!("`{}` of {}", claim.name, claim.owner),
        ) {
            return Err(claim.error(&format!("overwrite {other}")));
        }
        placed.push((claim, folded(&path)));
    }
    if let Some((report, other)) = reports
        .iter()
        .find_map(|report| Some((report, taken.get(&folded(&resolver.file(report)))?)))
    {
        return Err(RecipeError::plain(format!(
            "writing {} would overwrite {other}",
            report.display()
        )));
    }
    for (claim, path) in placed {
        let starting = |prefix: String| {
            taken
                .range(prefix.clone()..)
                .map_while(move |(other, owner)| Some((other.strip_prefix(&prefix)?, owner)))
        };
        let chunks = starting(format!("{path}_"))
            .filter(|(rest, _)| claim.has_chunks && rest.parse::<u32>().is_ok());
        if let Some((_, other)) = starting(format!("{path}{}", std::path::MAIN_SEPARATOR))
            .chain(chunks)
            .next()
        {
            return Err(claim.error(&format!("clash with {other}")));
        }
    }
    Ok(())
}

/// Whether publishing `source` as `target` would copy a file onto itself.
pub fn is_same_place(source: &Path, target: &Path) -> bool {
    let mut resolver = Resolver::default();
    resolver.file(source) == resolver.file(target)
}

/// Whether the recipe gives `name` to anything but the output called `except`.
pub fn is_claimed_elsewhere(recipe: &Recipe, inputs: &Inputs, name: &str, except: &str) -> bool {
    let is_chunk = |claim: &Claim| {
        name.strip_prefix(&claim.name)
            .and_then(|rest| rest.strip_prefix('_'))
            .is_some_and(|rest| rest.parse::<u32>().is_ok())
    };
    let owner = recipe
        .steps
        .iter()
        .find(|step| {
            step.output
                .as_ref()
                .is_some_and(|output| output.name == except)
        })
        .map(|step| recipe.label(step));
    claims(recipe, Some(inputs)).iter().any(|claim| {
        Some(&claim.owner) != owner.as_ref()
            && (claim.name == name || claim.has_chunks && is_chunk(claim))
    })
}

pub fn real_folder(path: &Path) -> PathBuf {
    path.canonicalize()
        .unwrap_or_else(|_| Resolver::default().folder(path))
}

fn claims<'a>(recipe: &'a Recipe, inputs: Option<&'a Inputs>) -> Vec<Claim<'a>> {
    let claim = |name: &str, owner: &str, span| Claim {
        name: name.to_owned(),
        owner: owner.to_owned(),
        span,
        has_chunks: false,
        copies: None,
    };
    let mut claims = Vec::new();
    for (step, output) in recipe
        .steps
        .iter()
        .filter_map(|step| Some((step, step.output.as_ref()?)))
    {
        let owner = recipe.label(step);
        claims.push(claim(&output.name, &owner, Some(&output.span)));
        if output.data.wanted != Some(false) {
            let data = claim(
                &output.beside(&output.data.name),
                &owner,
                Some(&output.span),
            );
            claims.push(Claim {
                has_chunks: output.data.chunk_bytes.is_some(),
                ..data
            });
        }
    }
    let files: Vec<_> = inputs.map_or(recipe.files.iter().collect(), |inputs| {
        inputs.files.iter().map(|(file, _)| file).collect()
    });
    for file in files {
        let is_edited = recipe.publish.consumer == Some(Consumer::TransformersJs)
            && file.name == transformers_js::CONFIG;
        claims.push(Claim {
            copies: file.location.local().filter(|_| !is_edited),
            ..claim(&file.name, "the files", Some(&file.span))
        });
    }
    claims.extend(
        recipe
            .publish
            .checksums
            .iter()
            .map(|name| claim(name, "[publish]", recipe.publish.span.as_ref())),
    );
    claims.extend(
        recipe
            .publish
            .manifest
            .then(|| claim(manifest::NAME, "[publish]", recipe.publish.span.as_ref())),
    );
    claims.extend(
        recipe
            .generated
            .iter()
            .map(|(name, _)| claim(name, "this command", None)),
    );
    claims
}

impl Claim<'_> {
    fn error(&self, fault: &str) -> RecipeError {
        let message = format!("`{}` of {} would {fault}", self.name, self.owner);
        let error = self
            .span
            .map_or_else(|| RecipeError::plain(&message), |span| span.error(&message));
        error.help("give each output a name of its own, with `{model}` in it, or pick another folder with `--out`")
    }
}

fn folded(path: &Path) -> String {
    path.to_string_lossy().to_lowercase()
}

/// Resolves links in paths that need not exist yet.
#[derive(Default)]
struct Resolver(BTreeMap<PathBuf, PathBuf>);

impl Resolver {
    /// The last part is not followed, because a rename replaces a link and not its target.
    fn file(&mut self, path: &Path) -> PathBuf {
        self.folder(path.parent().unwrap_or(path))
            .join(path.file_name().unwrap_or_default())
    }

    fn folder(&mut self, path: &Path) -> PathBuf {
        let resolve = || {
            let mut real = PathBuf::new();
            for part in std::path::absolute(Path::new(".").join(path))
                .unwrap_or_default()
                .components()
            {
                match part {
                    Component::ParentDir => _ = real.pop(),
                    _ => real.push(part),
                }
                real = real.canonicalize().unwrap_or(real);
            }
            real
        };
        self.0
            .entry(path.to_owned())
            .or_insert_with(resolve)
            .clone()
    }
}
