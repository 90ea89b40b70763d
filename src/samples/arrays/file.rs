//! Named arrays, read whole or row by row: those of a `.npz` file, which is a zip file of them, or loose `.npy` files.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fs_err::File;
use zip::ZipArchive;

use super::npy::Header;
use crate::samples::array::Array;

/// Fortran order spreads each row over the whole array, so one pass over it collects this much.
const FORTRAN_BATCH_BYTES: usize = 32 << 20;
const MAX_SAMPLES: usize = 10_000_000;

type Archive = ZipArchive<BufReader<File>>;

pub struct ArrayFile<'a> {
    storage: ArrayStorage<'a>,
    /// By the array's name.
    pub headers: BTreeMap<String, Header>,
}

enum ArrayStorage<'a> {
    Archive(&'a Path),
    /// By the array's name.
    Loose(BTreeMap<&'a str, &'a Path>),
}

impl<'a> ArrayFile<'a> {
    pub fn open_npy(paths: BTreeMap<&'a str, &'a Path>) -> Result<Self> {
        let mut headers = BTreeMap::new();
        for (name, path) in &paths {
            let mut file = File::open(path)?;
            let length = file.metadata()?.len();
            let header = Header::read(&mut file, length).with_context(|| damaged(name))?;
            headers.insert((*name).to_owned(), header);
        }
        let storage = ArrayStorage::Loose(paths);
        Ok(Self { storage, headers })
    }

    pub fn open_npz(path: &'a Path) -> Result<Self> {
        let mut archive = open_archive(path)?;
        let mut headers = BTreeMap::new();
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index).context("it is damaged")?;
            let Some(name) = array_name(entry.name_raw()) else {
                continue;
            };
            let length = entry.size();
            let header = Header::read(&mut entry, length).with_context(|| damaged(&name))?;
            headers.insert(name, header);
        }
        let storage = ArrayStorage::Archive(path);
        Ok(Self { storage, headers })
    }

    /// The file must have all these arrays.
    pub fn read_whole(&self, names: &[&str]) -> Result<Vec<Array>> {
        let mut archive = None;
        let mut arrays = Vec::new();
        for name in names {
            let data = self.storage.data_of(name, &mut archive)?;
            arrays.push(read_array(&self.headers[*name], data).with_context(|| damaged(name))?);
        }
        Ok(arrays)
    }

    /// Visits the rows of some arrays, side by side. The file must have them all, each
    /// with `count` rows.
    pub fn for_each_row(
        &self,
        names: &[&str],
        count: usize,
        visit: &mut dyn FnMut(Vec<Array>) -> Result<()>,
    ) -> Result<()> {
        ensure!(
            count <= MAX_SAMPLES,
            "it has {count} samples, and the limit is {MAX_SAMPLES}"
        );
        // An archive lends out one entry at a time, so each array needs an archive of its own.
        let mut archives = Vec::new();
        archives.resize_with(names.len(), || None);
        let mut readers = Vec::new();
        for (archive, name) in archives.iter_mut().zip(names) {
            readers.push(RowReader {
                storage: &self.storage,
                name,
                header: &self.headers[*name],
                data: self.storage.data_of(name, archive)?,
                read_ahead: VecDeque::new(),
            });
        }

        for row in 0..count {
            let mut arrays = Vec::new();
            for reader in &mut readers {
                arrays.push(reader.read(row).with_context(|| damaged(reader.name))?);
            }
            visit(arrays)?;
        }
        Ok(())
    }
}

/// Gives the rows of one array, which must be asked for in order.
struct RowReader<'a, R> {
    storage: &'a ArrayStorage<'a>,
    name: &'a str,
    header: &'a Header,
    /// At the next row, if the array is in C order.
    data: R,
    read_ahead: VecDeque<Array>,
}

impl<R: Read> RowReader<'_, R> {
    fn read(&mut self, row: usize) -> Result<Array> {
        if self.read_ahead.is_empty() {
            let rows = if self.header.is_fortran {
                self.read_fortran_batch(row)?
            } else {
                self.read_c_row(row)?
            };
            self.read_ahead = rows.into();
        }
        self.read_ahead.pop_front().context("it is cut short")
    }

    fn read_c_row(&mut self, row: usize) -> Result<Vec<Array>> {
        let rows = self.header.read_rows(&mut self.data, Some(row..row + 1))?;
        if row + 1 == self.header.shape[0] {
            check_end(&mut self.data)?;
        }
        Ok(rows)
    }

    /// Goes over the whole array again, for as many rows from `first` on as the memory allows.
    fn read_fortran_batch(&self, first: usize) -> Result<Vec<Array>> {
        let header = self.header;
        let row_length: usize = header.shape[1..].iter().product();
        let row_bytes = row_length * header.dtype()?.size + size_of::<Array>();
        let end = header.shape[0].min(first + FORTRAN_BATCH_BYTES.div_ceil(row_bytes));

        let mut archive = None;
        let mut data = self.storage.data_of(self.name, &mut archive)?;
        let rows = header.read_rows(&mut data, Some(first..end))?;
        check_end(data)?;
        Ok(rows)
    }
}

/// The size and checksum of each wanted array, as the zip directory has them. `None` if the file is
/// no `.npz`.
pub fn fingerprint(path: &Path, is_wanted: impl Fn(&str) -> bool) -> Option<BTreeSet<String>> {
    let mut archive = open_archive(path).ok()?;
    let mut arrays = BTreeSet::new();
    for index in 0..archive.len() {
        if let Ok(entry) = archive.by_index_raw(index)
            && let Some(name) = array_name(entry.name_raw())
            && is_wanted(&name)
        {
            arrays.insert(format!("{} {}", entry.size(), entry.crc32()));
        }
    }
    Some(arrays)
}

fn open_archive(path: &Path) -> Result<Archive> {
    ZipArchive::new(BufReader::new(File::open(path)?))
        .context("it is damaged, or not a .npz file as numpy.savez writes them")
}

fn array_name(entry: &[u8]) -> Option<String> {
    Some(str::from_utf8(entry).ok()?.strip_suffix(".npy")?.to_owned())
}

impl ArrayStorage<'_> {
    /// A reader at the first byte after an array's header. `archive` keeps what it borrows from, for further calls.
    fn data_of<'a>(
        &self,
        name: &str,
        archive: &'a mut Option<Archive>,
    ) -> Result<impl Read + use<'a>> {
        let (length, entry): (u64, Box<dyn Read>) = match self {
            Self::Archive(path) => {
                let archive = match archive {
                    Some(archive) => archive,
                    None => archive.insert(open_archive(path)?),
                };
                let entry = archive.by_name(&format!("{name}.npy"))?;
                (entry.size(), Box::new(entry))
            }
            Self::Loose(paths) => {
                let file = File::open(paths[name])?;
                (file.metadata()?.len(), Box::new(file))
            }
        };
        let mut entry = BufReader::new(entry);
        Header::read(&mut entry, length)?;
        Ok(entry)
    }
}

fn read_array(header: &Header, mut data: impl Read) -> Result<Array> {
    let mut rows = header.read_rows(&mut data, None)?;
    check_end(data)?;
    Ok(rows.remove(0))
}

/// Reading past the end makes the archive compare its checksum.
fn check_end(mut data: impl Read) -> Result<()> {
    ensure!(data.read(&mut [0])? == 0, "it is longer than its shape");
    Ok(())
}

fn damaged(name: &str) -> String {
    format!("array `{name}` is damaged")
}
