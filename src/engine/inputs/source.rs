//! A source model or file, hashed piece by piece. Its bytes stay where they are, and later reads go there.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use fs_err::File;
use parking_lot::Mutex;
use prost::Message;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::engine::Session;
use crate::engine::report::Activity;
use crate::onnx::{Extent, ModelProto, Piece, SourceModel};
use crate::source::{Hub, Location};
use crate::store::{RecordKind, Stamp};

/// Raise this when the canonical form of a model changes.
const READER_VERSION: u32 = 1;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Model,
    Plain,
}

/// A model or file that lies in the cache.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Stored {
    pub kind: Kind,
    pub digest: Digest,
    pub bytes: u64,
}

pub struct Source {
    pub location: Location,
    pub kind: Kind,
    bytes: u64,
    /// The model's own file, then its data files. Empty for what lies in the cache.
    pub paths: Vec<PathBuf>,
    record: Record,
    extents: OnceLock<HashMap<Digest, Extent>>,
    /// Whether unchanged stamps prove that the content is what was hashed.
    is_settled: Mutex<bool>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    files: Vec<SeenFile>,
    /// The canonical graph of a model, or the content of a plain file.
    digest: Digest,
    /// A blob that says where each piece lies.
    extents: Digest,
    blobs: Vec<Digest>,
}

#[derive(Serialize, Deserialize)]
struct SeenFile {
    /// Relative to the model, and empty for the model itself.
    location: String,
    stamp: Stamp,
    is_settled: bool,
}

impl SeenFile {
    fn at(location: &str, path: &Path) -> Result<Self> {
        let stamp = Stamp::of(path)?;
        Ok(Self {
            location: location.to_owned(),
            stamp,
            is_settled: stamp.is_settled(),
        })
    }
}

impl Source {
    pub fn open(session: &Session, location: &Location, path: PathBuf, kind: Kind) -> Result<Self> {
        let stamp = Stamp::of(&path)?;
        let key = Digest::of_json(&(READER_VERSION, kind, stamp.device, stamp.inode))?;
        let mut earlier: Option<Record> = session.record(RecordKind::Sources, key);
        if let Some(paths) = earlier
            .as_ref()
            .and_then(|record| record.unchanged_paths(session, location, &path))
            && let Some(record) = earlier.take()
        {
            return Ok(Self {
                location: location.clone(),
                kind,
                bytes: record.bytes(),
                paths,
                record,
                extents: OnceLock::new(),
                is_settled: Mutex::new(true),
            });
        }
        let source = Self::import(session, location, path.clone(), kind, earlier);
        ensure!(
            Stamp::of(&path).is_ok_and(|now| now == stamp),
            changed(&path)
        );
        let source = source.with_context(|| format!("cannot read {location}"))?;
        // The record only saves hashing again, so a cache that cannot be written may refuse it.
        let _ = session
            .store
            .put_record(RecordKind::Sources, key, &source.record);
        Ok(source)
    }

    pub fn stored(
        location: &Location,
        Stored {
            kind,
            digest,
            bytes,
        }: Stored,
    ) -> Self {
        let record = Record {
            files: Vec::new(),
            digest,
            extents: digest,
            blobs: Vec::new(),
        };
        let (extents, is_settled) = (OnceLock::from(HashMap::new()), Mutex::new(true));
        Self {
            location: location.clone(),
            kind,
            bytes,
            paths: Vec::new(),
            record,
            extents,
            is_settled,
        }
    }

    /// Copies a model that is about to vanish into the cache. Returns its graph and its size.
    pub fn absorb(
        session: &Session,
        path: &Path,
        has: impl Fn(Digest) -> bool + Sync,
    ) -> Result<(ModelProto, u64)> {
        let source = Self::import(
            session,
            &Location::Local(path.to_owned()),
            path.to_owned(),
            Kind::Model,
            None,
        )?;
        let copy = |(digest, extent): (&Digest, &Extent)| {
            if !has(*digest) {
                let (mut file, mut bytes) = (
                    File::open(&source.paths[extent.file])?,
                    vec![0; extent.length as usize],
                );
                file.seek(SeekFrom::Start(extent.offset))?;
                file.read_exact(&mut bytes)?;
                ensure!(session.store.put(&bytes)? == *digest, changed(path));
            }
            Ok(())
        };
        session.pool.install(|| {
            source
                .extents
                .get()
                .into_par_iter()
                .flatten()
                .try_for_each(copy)
        })?;
        Ok((
            ModelProto::decode(&session.store.read(source.digest())?[..])?,
            source.bytes,
        ))
    }

    fn import(
        session: &Session,
        location: &Location,
        path: PathBuf,
        kind: Kind,
        earlier: Option<Record>,
    ) -> Result<Self> {
        let activity = Activity::start(
            session.observer,
            format!("reading {}", path.file_name().unwrap_or_default().display()),
        );
        let (mut files, mut paths) = (vec![SeenFile::at("", &path)?], vec![path.clone()]);
        let blobs = Mutex::new(Vec::new());
        let put = |bytes: &[u8]| {
            session
                .store
                .put(bytes)
                .inspect(|digest| blobs.lock().push(*digest))
        };
        let mut data_file = |relative: &str| {
            let found = find_data_file(&session.hub, location, &path, relative)?;
            files.push(SeenFile::at(relative, &found)?);
            paths.push(found.clone());
            Ok(found)
        };
        let model = (kind == Kind::Model)
            .then(|| SourceModel::read(&path, &mut data_file, &put))
            .transpose()?;
        let whole = Extent {
            file: 0,
            offset: 0,
            length: files[0].stamp.size,
        };
        let extents = model
            .as_ref()
            .map_or(vec![whole], |model| model.extents.clone());

        let known = earlier
            .map(|record| record.digests_in(session, &files))
            .unwrap_or_default();
        let (total, done) = (
            extents.iter().map(|extent| extent.length).sum(),
            AtomicU64::new(0),
        );
        let digest = |buffer: &mut Vec<u8>, extent: &Extent| {
            let digest = known
                .get(extent)
                .copied()
                .map_or_else(|| hash(&paths[extent.file], extent, buffer), Ok);
            activity.progress(
                done.fetch_add(extent.length, Ordering::Relaxed) + extent.length,
                total,
            );
            digest
        };
        let digests: Vec<Digest> = session.pool.install(|| {
            extents
                .par_iter()
                .with_max_len(8)
                .map_init(Vec::new, digest)
                .collect::<Result<_>>()
        })?;
        let digest = model.map_or_else(
            || Ok(digests[0]),
            |model| put(&model.with_digests(&digests).encode_to_vec()),
        )?;
        let located: Vec<(Digest, Extent)> = digests.into_iter().zip(extents).collect();
        let extents = put(&serde_json::to_vec(&located)?)?;

        let is_settled = Mutex::new(files.iter().all(|file| file.is_settled));
        let record = Record {
            files,
            digest,
            extents,
            blobs: blobs.lock().clone(),
        };
        let source = Self {
            location: location.clone(),
            kind,
            bytes: record.bytes(),
            paths,
            record,
            extents: OnceLock::from(HashMap::from_iter(located)),
            is_settled,
        };
        source.require_same_stamps().map(|()| source)
    }

    pub fn digest(&self) -> Digest {
        self.record.digest
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Where a plain file can be read.
    pub fn path(&self, session: &Session) -> Result<PathBuf> {
        self.paths.first().cloned().map_or_else(
            || Ok(session.store.open_blob(self.digest())?.path().to_owned()),
            Ok,
        )
    }

    pub fn as_stored(&self) -> Stored {
        Stored {
            kind: self.kind,
            digest: self.digest(),
            bytes: self.bytes,
        }
    }

    /// The name of each of its files, from the model's folder.
    pub fn file_names(&self) -> impl Iterator<Item = &str> {
        self.record.files.iter().map(|file| file.location.as_str())
    }

    /// A plain file is one piece.
    pub fn as_piece(&self) -> Piece {
        Piece::new(self.digest(), self.bytes())
    }

    /// The file and offset of a piece, if this source has it.
    pub fn locate(&self, session: &Session, piece: Digest) -> Result<Option<(&Path, u64)>> {
        let extents = match self.extents.get() {
            Some(extents) => extents,
            None => {
                let located = self.record.located(session)?;
                self.extents.get_or_init(|| located.into_iter().collect())
            }
        };
        Ok(extents
            .get(&piece)
            .map(|extent| (self.paths[extent.file].as_path(), extent.offset)))
    }

    /// Runs `work`, which reads this source, and fails if the source did not stay the same throughout.
    pub fn while_unchanged<T>(
        &self,
        session: &Session,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let result = work();
        self.require_same_stamps()?;
        let mut is_settled = self.is_settled.lock();
        if !*is_settled {
            let again = Self::open(session, &self.location, self.paths[0].clone(), self.kind)?;
            self.require_same_stamps()?;
            ensure!(again.digest() == self.digest(), changed(&self.paths[0]));
            *is_settled = *again.is_settled.lock();
        }
        result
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

impl Record {
    fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.stamp.size).sum()
    }

    /// The paths of the files, if this record is still true of them all.
    fn unchanged_paths(
        &self,
        session: &Session,
        location: &Location,
        path: &Path,
    ) -> Option<Vec<PathBuf>> {
        if session.is_wary()
            && !self
                .blobs
                .iter()
                .all(|blob| session.store.open_blob(*blob).is_ok())
        {
            return None;
        }
        let unchanged = |file: &SeenFile| {
            let found = match location {
                _ if file.location.is_empty() => path.to_owned(),
                Location::Local(_) => path.with_file_name(&file.location),
                _ => location
                    .sibling(&file.location)
                    .fetch(&session.hub)
                    .ok()??,
            };
            (file.is_settled && Stamp::of(&found).ok()? == file.stamp).then_some(found)
        };
        self.files.iter().map(unchanged).collect()
    }

    fn located(&self, session: &Session) -> Result<Vec<(Digest, Extent)>> {
        Ok(serde_json::from_slice(&session.store.read(self.extents)?)?)
    }

    /// The digests that still hold, so that an edit to one data file hashes only that one again.
    fn digests_in(&self, session: &Session, files: &[SeenFile]) -> HashMap<Extent, Digest> {
        let now: HashMap<&str, (usize, Stamp)> = files
            .iter()
            .enumerate()
            .map(|(i, file)| (file.location.as_str(), (i, file.stamp)))
            .collect();
        let still_true = |(digest, extent): (Digest, Extent)| {
            let then = self.files.get(extent.file).filter(|file| file.is_settled)?;
            let (file, stamp) = *now.get(then.location.as_str())?;
            (stamp == then.stamp).then_some((Extent { file, ..extent }, digest))
        };
        self.located(session)
            .unwrap_or_default()
            .into_iter()
            .filter_map(still_true)
            .collect()
    }
}

pub fn find_data_file(
    hub: &Hub,
    model: &Location,
    model_path: &Path,
    relative: &str,
) -> Result<PathBuf> {
    let location = model.sibling(relative);
    let path = location.fetch(hub)?;
    let path = path.with_context(|| {
        format!("its data file {location} is missing; it must come along with the model")
    })?;
    // As in ONNX Runtime, a link may also lead to the folder that the model's own link leads to: the hub cache does that.
    let real = fs_err::canonicalize(&path)?;
    let folders = [
        fs_err::canonicalize(model_path.with_file_name("."))?,
        fs_err::canonicalize(model_path)?.with_file_name(""),
    ];
    ensure!(
        folders.iter().any(|folder| real.starts_with(folder)),
        "its data file {location} is a link to {}, outside the model's folder; put the file itself there",
        real.display()
    );
    Ok(path)
}

fn hash(path: &Path, extent: &Extent, buffer: &mut Vec<u8>) -> Result<Digest> {
    // Small enough to stay in the CPU's cache between the read and the hash.
    const STEP: usize = 128 << 10;
    let (mut file, mut hasher) = (File::open(path)?, blake3::Hasher::new());
    file.seek(SeekFrom::Start(extent.offset))?;
    buffer.resize(STEP, 0);
    for start in (0..extent.length).step_by(STEP) {
        let chunk = &mut buffer[..(extent.length - start).min(STEP as u64) as usize];
        file.read_exact(chunk).map_err(|error| match error.kind() {
            std::io::ErrorKind::UnexpectedEof => anyhow::anyhow!(changed(path)),
            _ => error.into(),
        })?;
        hasher.update(chunk);
    }
    Ok(hasher.finalize().into())
}

fn changed(path: &Path) -> String {
    format!(
        "{} changed during the build; run qbuild again once it is written",
        path.display()
    )
}
