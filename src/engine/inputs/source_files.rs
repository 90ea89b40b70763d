//! A model or file outside the cache, hashed piece by piece. Its bytes stay where they are, and later
//! reads go there.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::hashing::{HashedPiece, changed};
use crate::digest::Digest;
use crate::engine::session::Session;
use crate::onnx::{Extent, SourceModel};
use crate::source::{Hub, Location, is_shared_blob_for};
use crate::store::{RecordKind, Stamp};

/// Raise this when the canonical form of a model changes, or what is noted of its pieces.
const READER_VERSION: u32 = 2;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ArtifactKind {
    Model,
    Plain,
}

/// Finds a model's data file by its path from the model's folder.
pub type FindDataFile<'a> = &'a dyn Fn(&str) -> Result<PathBuf>;

pub struct SourceFiles {
    kind: ArtifactKind,
    /// The file itself, then its data files.
    pub paths: Vec<PathBuf>,
    record: SourceRecord,
    /// Read from the cache when a piece is first looked for.
    pieces: OnceLock<HashMap<Digest, HashedPiece>>,
    /// Whether unchanged stamps prove that the content is what was hashed.
    is_settled: Mutex<bool>,
}

/// Spares the next build from hashing the same files again.
#[derive(Serialize, Deserialize)]
struct SourceRecord {
    files: Vec<SeenFile>,
    /// Of a model's canonical graph, or of a plain file's content.
    digest: Digest,
    /// A blob that lists the hashed pieces.
    pieces: Digest,
    blobs: Vec<Digest>,
}

#[derive(Serialize, Deserialize)]
struct SeenFile {
    /// From the model's folder, and empty for the file itself.
    name: String,
    stamp: Stamp,
    is_settled: bool,
}

impl SeenFile {
    fn at(name: &str, path: &Path) -> Result<Self> {
        let stamp = Stamp::of(path)?;
        Ok(Self {
            name: name.to_owned(),
            stamp,
            is_settled: stamp.is_settled(),
        })
    }
}

impl SourceFiles {
    /// Hashes what has changed since the last build. With `check_blobs`, what that build left in the
    /// cache counts only if it is sound.
    pub fn open(
        session: &Session,
        path: &Path,
        kind: ArtifactKind,
        find_data_file: FindDataFile,
        check_blobs: bool,
    ) -> Result<Self> {
        let stamp = Stamp::of(path)?;
        let (device, inode) = stamp.identity(path);
        let key = Digest::of_json(&(READER_VERSION, kind, device, inode))?;
        let mut known_pieces = KnownPieces::default();
        if let Some(record) = session
            .store
            .record::<SourceRecord>(RecordKind::Sources, key)
        {
            let is_sound = !check_blobs
                || record
                    .blobs
                    .iter()
                    .all(|blob| session.store.is_sound(*blob));
            if is_sound && let Some(paths) = record.unchanged_paths(path, find_data_file) {
                return Ok(Self {
                    kind,
                    paths,
                    record,
                    pieces: OnceLock::new(),
                    is_settled: Mutex::new(true),
                });
            }
            known_pieces = KnownPieces::of(session, &record);
        }
        let source = Self::hash(session, path, kind, find_data_file, &known_pieces);
        // A file that is being written explains any failure to read it.
        ensure!(Stamp::of(path).is_ok_and(|now| now == stamp), changed(path));
        let source = source?;
        session
            .store
            .put_optional_record(RecordKind::Sources, key, &source.record);
        Ok(source)
    }

    /// For a model that a command wrote, and that is about to vanish.
    pub fn open_temporary_model(
        session: &Session,
        path: &Path,
        find_data_file: FindDataFile,
    ) -> Result<Self> {
        Self::hash(
            session,
            path,
            ArtifactKind::Model,
            find_data_file,
            &KnownPieces::default(),
        )
    }

    fn hash(
        session: &Session,
        path: &Path,
        kind: ArtifactKind,
        find_data_file: FindDataFile,
        known_pieces: &KnownPieces,
    ) -> Result<Self> {
        let activity = session.activity(format!(
            "reading {}",
            path.file_name().unwrap_or_default().display()
        ));
        let mut files = vec![SeenFile::at("", path)?];
        let mut paths = vec![path.to_owned()];
        let blobs = Mutex::new(Vec::new());
        let put = |bytes: &[u8]| {
            session
                .store
                .put(bytes)
                .inspect(|digest| blobs.lock().push(*digest))
        };

        let mut model = None;
        let mut extents = vec![Extent {
            file: 0,
            offset: 0,
            length: files[0].stamp.size,
        }];
        if kind == ArtifactKind::Model {
            let mut add_data_file = |name: &str| {
                let found = find_data_file(name)?;
                require_beside(path, &found)?;
                files.push(SeenFile::at(name, &found)?);
                paths.push(found.clone());
                Ok(found)
            };
            let read = SourceModel::read(path, &mut add_data_file, &put)?;
            extents = read.extents.clone();
            model = Some(read);
        }

        let total = extents.iter().map(|extent| extent.length).sum();
        let done = AtomicU64::new(0);
        let hash_piece = |buffer: &mut Vec<f32>, extent: &Extent| {
            let piece = match known_pieces.find(&files[extent.file], *extent) {
                Some(piece) => Ok(piece),
                None => HashedPiece::read(&paths[extent.file], *extent, buffer),
            };
            activity.progress(
                done.fetch_add(extent.length, Ordering::Relaxed) + extent.length,
                total,
            );
            piece
        };
        let pieces: Vec<HashedPiece> = session.pool.install(|| {
            extents
                .par_iter()
                .with_max_len(8)
                .map_init(Vec::new, hash_piece)
                .collect::<Result<_>>()
        })?;

        let digests: Vec<Digest> = pieces.iter().map(|piece| piece.digest).collect();
        let digest = match model {
            Some(model) => put(&model.with_digests(&digests)?)?,
            None => digests[0],
        };
        let listing = put(&serde_json::to_vec(&pieces)?)?;
        let source = Self {
            kind,
            paths,
            pieces: OnceLock::from(by_digest(pieces)),
            is_settled: Mutex::new(files.iter().all(|file| file.is_settled)),
            record: SourceRecord {
                files,
                digest,
                pieces: listing,
                blobs: blobs.into_inner(),
            },
        };
        source.require_same_stamps()?;
        Ok(source)
    }

    pub fn digest(&self) -> Digest {
        self.record.digest
    }

    /// The size of all its files.
    pub fn bytes(&self) -> u64 {
        self.record.files.iter().map(|file| file.stamp.size).sum()
    }

    /// What reading it has put into the cache.
    pub fn blobs(&self) -> &[Digest] {
        &self.record.blobs
    }

    /// Each data file's name from the model's folder, and its path.
    pub fn data_files(&self) -> impl Iterator<Item = (&str, &PathBuf)> {
        let names = self.record.files.iter().map(|file| file.name.as_str());
        names.zip(&self.paths).skip(1)
    }

    pub fn pieces(&self, session: &Session) -> Result<&HashMap<Digest, HashedPiece>> {
        if let Some(pieces) = self.pieces.get() {
            return Ok(pieces);
        }
        let pieces = self.record.read_pieces(session)?;
        Ok(self.pieces.get_or_init(|| by_digest(pieces)))
    }

    /// Fails unless the files are what was hashed, and have been ever since.
    pub fn require_unchanged(&self, session: &Session) -> Result<()> {
        self.require_same_stamps()?;
        let mut is_settled = self.is_settled.lock();
        if *is_settled {
            return Ok(());
        }
        // A file this new may have been written again within its clock's tick, so it is hashed again.
        let path = &self.paths[0];
        let data_files: HashMap<&str, &PathBuf> = self.data_files().collect();
        let find_data_file = |name: &str| {
            data_files
                .get(name)
                .copied()
                .cloned()
                .ok_or_else(|| changed(path))
        };
        let again = Self::open(session, path, self.kind, &find_data_file, false);
        self.require_same_stamps()?;
        let again = again?;
        ensure!(again.digest() == self.digest(), changed(path));
        *is_settled = again.is_settled.into_inner();
        Ok(())
    }

    fn require_same_stamps(&self) -> Result<()> {
        for (path, file) in self.paths.iter().zip(&self.record.files) {
            ensure!(
                Stamp::of(path).is_ok_and(|stamp| stamp == file.stamp),
                changed(path)
            );
        }
        Ok(())
    }
}

impl SourceRecord {
    /// The paths of the files, if this record is still true of them all.
    fn unchanged_paths(&self, path: &Path, find_data_file: FindDataFile) -> Option<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for file in &self.files {
            let found = if file.name.is_empty() {
                path.to_owned()
            } else {
                find_data_file(&file.name).ok()?
            };
            if !file.is_settled || Stamp::of(&found).ok()? != file.stamp {
                return None;
            }
            paths.push(found);
        }
        Some(paths)
    }

    fn read_pieces(&self, session: &Session) -> Result<Vec<HashedPiece>> {
        Ok(serde_json::from_slice(&session.store.read(self.pieces)?)?)
    }
}

fn by_digest(pieces: Vec<HashedPiece>) -> HashMap<Digest, HashedPiece> {
    pieces
        .into_iter()
        .map(|piece| (piece.digest, piece))
        .collect()
}

/// What an earlier build hashed, so that an edit to one data file hashes only that one again.
#[derive(Default)]
struct KnownPieces {
    /// The index and the stamp that each file had then, by name.
    files: HashMap<String, (usize, Stamp)>,
    pieces: HashMap<Extent, HashedPiece>,
}

impl KnownPieces {
    fn of(session: &Session, record: &SourceRecord) -> Self {
        let mut known = Self::default();
        for (index, file) in record.files.iter().enumerate() {
            if file.is_settled {
                known.files.insert(file.name.clone(), (index, file.stamp));
            }
        }
        for piece in record.read_pieces(session).unwrap_or_default() {
            known.pieces.insert(piece.extent, piece);
        }
        known
    }

    fn find(&self, file: &SeenFile, extent: Extent) -> Option<HashedPiece> {
        let (earlier_index, stamp) = *self.files.get(&file.name)?;
        if stamp != file.stamp {
            return None;
        }
        let mut piece = *self.pieces.get(&Extent {
            file: earlier_index,
            ..extent
        })?;
        piece.extent = extent;
        Some(piece)
    }
}

/// The path of a model's data file, downloaded if need be.
pub fn data_file_of(hub: &Hub, model: &Location, name: &str) -> Result<PathBuf> {
    let location = model.sibling(name);
    location.fetch(hub)?.with_context(|| {
        if name.contains('\\') {
            return format!(
                "its data file is named `{name}`, with a backslash that only Windows reads as a folder; \
                 save the model again with `/` in its place"
            );
        }
        format!("its data file {location} is missing; it must come along with the model")
    })
}

/// Refuses a data file that is a link out of its model's folder. As in ONNX Runtime, it may lead to the
/// folder that the model's own link leads to: the hub's cache does that. It may also lead to the blobs
/// that the repositories of that cache share.
pub fn require_beside(model: &Path, data_file: &Path) -> Result<()> {
    let real = fs_err::canonicalize(data_file)?;
    let folder = fs_err::canonicalize(model.with_file_name("."))?;
    let is_beside = real.starts_with(&folder)
        || is_shared_blob_for(&folder, &real)
        || real.starts_with(fs_err::canonicalize(model)?.with_file_name(""));
    ensure!(
        is_beside,
        "its data file {} is a link to {}, outside the model's folder; put the file itself there",
        data_file.display(),
        real.display()
    );
    Ok(())
}
