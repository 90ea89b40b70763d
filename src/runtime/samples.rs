//! Streams feeds for a model from `.npz` files or from text.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fs_err::File;
use serde::{Deserialize, Serialize};
use zip::ZipArchive;

use super::npy::{Array, Header};
use super::session::InputSpec;
use super::text::{self, TextRows};

/// Fortran order spreads each sample over the whole array, so one pass over it collects this much.
const FORTRAN_BATCH_BYTES: usize = 32 << 20;
const MAX_SAMPLES: usize = 10_000_000;

pub struct SampleFiles {
    pub paths: Vec<PathBuf>,
    pub form: SampleForm,
    /// The array for each input that has another name.
    pub renames: BTreeMap<String, String>,
    pub labels: Option<String>,
    pub limit: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum SampleForm {
    /// One `.npz` file whose first axis counts samples.
    Stacked,
    /// One feed in each `.npz` file.
    Folder,
    /// A text file, then a tokenizer.
    Text(TextRows),
}

pub struct Sample {
    /// In the order of the model's inputs.
    pub inputs: Vec<Array>,
    pub labels: Option<Array>,
}

type Archive = ZipArchive<BufReader<File>>;

impl SampleFiles {
    pub fn for_each(
        &self,
        inputs: &[InputSpec],
        mut visit: impl FnMut(Sample) -> Result<()>,
    ) -> Result<()> {
        let arrays = inputs
            .iter()
            .map(|input| self.renames.get(&input.name).unwrap_or(&input.name));
        let names: Vec<&str> = arrays.chain(&self.labels).map(String::as_str).collect();
        if let SampleForm::Text(rows) = self.form {
            let read = self.for_each_row(rows, inputs, &names, visit);
            return read
                .with_context(|| format!("with the samples in {}", self.paths[0].display()));
        }
        for path in self.paths.iter().take(self.limit) {
            let mut read = || {
                let headers = headers(path)?;
                let shapes = self.check(inputs, &names, &headers)?;
                let wanted: Vec<(&str, &Header)> =
                    names.iter().map(|name| (*name, &headers[*name])).collect();
                self.stream(path, &wanted, &mut |mut arrays| {
                    let labels = self.labels.as_ref().and_then(|_| arrays.pop());
                    arrays
                        .iter_mut()
                        .zip(&shapes)
                        .for_each(|(array, shape)| array.shape.clone_from(shape));
                    visit(Sample {
                        inputs: arrays,
                        labels,
                    })
                })
            };
            read().with_context(|| format!("with the samples in {}", path.display()))?;
        }
        Ok(())
    }

    fn for_each_row(
        &self,
        rows: TextRows,
        inputs: &[InputSpec],
        roles: &[&str],
        mut visit: impl FnMut(Sample) -> Result<()>,
    ) -> Result<()> {
        if let Some(name) = self.unknown_input(inputs) {
            bail!("`inputs` names `{name}`, which is not an input of the model");
        }
        let inputs: Vec<(&InputSpec, &str)> = inputs.iter().zip(roles.iter().copied()).collect();
        let rows = TextRows {
            length: text::fixed_length(&inputs).unwrap_or(rows.length),
            ..rows
        };
        for ids in rows
            .read(&self.paths[0], &self.paths[1])?
            .iter()
            .take(self.limit)
        {
            let inputs = inputs
                .iter()
                .map(|(input, role)| text::feed(input, role, ids))
                .collect::<Result<_>>()?;
            visit(Sample {
                inputs,
                labels: None,
            })?;
        }
        Ok(())
    }

    fn is_stacked(&self) -> bool {
        self.form == SampleForm::Stacked
    }

    fn unknown_input(&self, inputs: &[InputSpec]) -> Option<&String> {
        self.renames
            .keys()
            .find(|name| inputs.iter().all(|input| input.name != **name))
    }

    /// The size and checksum of the input arrays of each file: equal for the same samples under any name.
    pub fn fingerprints(&self) -> Vec<BTreeSet<String>> {
        let arrays = |path: &PathBuf| {
            let mut archive = open(path).ok()?;
            let entries = (0..archive.len()).filter_map(|index| {
                let entry = archive.by_index_raw(index).ok()?;
                let name = array_name(entry.name_raw())?;
                (self.renames.is_empty() || self.renames.values().any(|array| *array == name))
                    .then(|| format!("{} {}", entry.size(), entry.crc32()))
            });
            Some(entries.collect())
        };
        self.paths.iter().filter_map(arrays).collect()
    }

    /// Returns the shape in which each input is fed.
    fn check(
        &self,
        inputs: &[InputSpec],
        names: &[&str],
        headers: &BTreeMap<String, Header>,
    ) -> Result<Vec<Vec<usize>>> {
        let mismatch = |fault: String| {
            let wants: Vec<String> = inputs.iter().map(ToString::to_string).collect();
            let has: Vec<String> = headers
                .iter()
                .map(|(name, header)| format!("{name}: {header}"))
                .collect();
            let form = if self.is_stacked() {
                "its first axis counts samples, each fed as a batch of one"
            } else {
                "each file is one whole feed"
            };
            anyhow::anyhow!(
                "{fault}\n  the model wants {}\n  the file has {} ({form})",
                wants.join(", "),
                has.join(", ")
            )
        };
        if let Some(name) = self.unknown_input(inputs) {
            return Err(mismatch(format!(
                "`inputs` names `{name}`, which is not an input of the model"
            )));
        }
        for name in names {
            let missing = || {
                mismatch(format!(
                    "there is no array `{name}`; `inputs = {{ INPUT = \"ARRAY\" }}` maps other names"
                ))
            };
            let header = headers.get(*name).ok_or_else(missing)?;
            header
                .numbers()
                .with_context(|| format!("array `{name}`"))?;
            let count = header.shape.first().filter(|count| **count > 0);
            if self.is_stacked() && (count.is_none() || count != headers[names[0]].shape.first()) {
                return Err(mismatch(format!(
                    "the array `{name}` must have as many samples as the others, and at least one"
                )));
            }
        }
        let shape = |(input, name): (&InputSpec, &&str)| {
            let stored = &headers[*name].shape;
            let own = &stored[usize::from(self.is_stacked())..];
            // Samples that carry their own batch axis, and scalars, are fed as they are.
            let batched = (self.is_stacked() && !(own.is_empty() && input.is_scalar()))
                .then(|| [&[1], own].concat());
            let shape = batched
                .into_iter()
                .chain([own.to_vec()])
                .find(|shape| input.accepts(shape));
            shape.ok_or_else(|| {
                mismatch(format!(
                    "the array `{name}` does not fit the input `{}`",
                    input.name
                ))
            })
        };
        inputs.iter().zip(names).map(shape).collect()
    }

    fn stream(
        &self,
        path: &Path,
        wanted: &[(&str, &Header)],
        visit: &mut dyn FnMut(Vec<Array>) -> Result<()>,
    ) -> Result<()> {
        let about = |name: &str| format!("array `{name}` is damaged");
        let Some(count) = wanted
            .first()
            .filter(|_| self.is_stacked())
            .map(|(_, header)| header.shape[0])
        else {
            let mut archive = open(path)?;
            let read = |(name, header): &(&str, &Header)| {
                let mut entry = data_of(&mut archive, name)?;
                let array = header
                    .read_rows(&mut entry, None)
                    .and_then(|mut rows| finish(entry).map(|()| rows.remove(0)));
                array.with_context(|| about(name))
            };
            return visit(wanted.iter().map(read).collect::<Result<_>>()?);
        };
        ensure!(
            count <= MAX_SAMPLES,
            "it has {count} samples, and the limit is {MAX_SAMPLES}"
        );
        let mut archives = wanted
            .iter()
            .map(|_| open(path))
            .collect::<Result<Vec<_>>>()?;
        let mut entries = archives
            .iter_mut()
            .zip(wanted)
            .map(|(archive, (name, _))| data_of(archive, name))
            .collect::<Result<Vec<_>>>()?;
        let mut pending: Vec<std::vec::IntoIter<Array>> =
            wanted.iter().map(|_| Vec::new().into_iter()).collect();
        for row in 0..count.min(self.limit) {
            let mut arrays = Vec::new();
            for (((name, header), entry), pending) in
                wanted.iter().zip(&mut entries).zip(&mut pending)
            {
                let refill = || {
                    if !header.is_fortran {
                        let rows = header.read_rows(entry, Some(row..row + 1))?;
                        return if row + 1 == count {
                            finish(entry).map(|()| rows)
                        } else {
                            Ok(rows)
                        };
                    }
                    let row_bytes = header.shape[1..].iter().product::<usize>()
                        * header.numbers()?.size
                        + size_of::<Array>();
                    let mut archive = open(path)?;
                    let mut entry = data_of(&mut archive, name)?;
                    let rows = header.read_rows(
                        &mut entry,
                        Some(row..count.min(row + FORTRAN_BATCH_BYTES.div_ceil(row_bytes))),
                    )?;
                    finish(entry).map(|()| rows)
                };
                if pending.len() == 0 {
                    *pending = refill().with_context(|| about(name))?.into_iter();
                }
                arrays.extend(pending.next());
            }
            visit(arrays)?;
        }
        Ok(())
    }
}

fn open(path: &Path) -> Result<Archive> {
    ZipArchive::new(BufReader::new(File::open(path)?))
        .context("it is damaged, or not a .npz file as numpy.savez writes them")
}

fn array_name(entry: &[u8]) -> Option<String> {
    Some(str::from_utf8(entry).ok()?.strip_suffix(".npy")?.to_owned())
}

fn headers(path: &Path) -> Result<BTreeMap<String, Header>> {
    let mut archive = open(path)?;
    let mut headers = BTreeMap::new();
    for index in 0..archive.len() {
        let mut entry = archive.by_index(index).context("it is damaged")?;
        if let (Some(name), length) = (array_name(entry.name_raw()), entry.size()) {
            let header = Header::read(&mut entry, length)
                .with_context(|| format!("array `{name}` is damaged"))?;
            headers.insert(name, header);
        }
    }
    Ok(headers)
}

/// A reader at the first byte after an array's header.
fn data_of<'a>(archive: &'a mut Archive, name: &str) -> Result<impl Read + use<'a>> {
    let entry = archive.by_name(&format!("{name}.npy"))?;
    let (length, mut entry) = (entry.size(), BufReader::new(entry));
    Header::read(&mut entry, length)?;
    Ok(entry)
}

/// Reading past the end makes the archive compare its checksum.
fn finish(mut entry: impl Read) -> Result<()> {
    match entry.read(&mut [0])? {
        0 => Ok(()),
        _ => bail!("it is longer than its shape"),
    }
}
