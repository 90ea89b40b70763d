//! Downloads one file of the hub, going on from where an earlier attempt or run stopped, and checks it.

use std::io::{self, Read, Seek, Write};
use std::path::Path;

use anyhow::{Result, bail};
use fs_err::{File, OpenOptions};
use sha1::Sha1;
use sha2::{Digest as _, Sha256};
use ureq::Body;
use ureq::http::{Response, StatusCode};

use super::hub_client::{self, HubMetadata};
use super::hub_errors::{HubError, header};
use super::hub_events::{HubEvent, OnHubEvent};
use super::hub_retries::{ATTEMPTS, pause_or_give_up};
use super::location::HubFile;
use super::revision::is_hexadecimal;
use crate::cancel::CancelToken;
use crate::digest::hash_stream;

const BUFFER_BYTES: usize = 1 << 18;

pub struct HubDownload<'a> {
    pub file: &'a HubFile,
    pub commit: &'a str,
    pub metadata: &'a HubMetadata,
    pub notify: &'a OnHubEvent<'a>,
    pub cancel: &'a CancelToken,
}

/// The ETag of a large file is its SHA-256, and that of a small one its name in git.
#[derive(Clone, Copy, PartialEq)]
enum EtagKind {
    Sha256,
    GitBlob,
    /// A mirror may give ETags of its own.
    Opaque,
}

impl HubDownload<'_> {
    /// Completes the file at `path`, and returns its SHA-256. After a failure, what came stays there
    /// for the next run, unless it is known to be wrong.
    pub fn complete(&self, path: &Path) -> Result<String> {
        let mut partial = PartialFile::open(path)?;
        // Without a checksum, nothing would show that what another run left is damaged.
        if self.etag_kind() == EtagKind::Opaque {
            partial.clear()?;
        }
        for _ in 0..ATTEMPTS {
            self.receive_with_retries(&mut partial)?;
            if self.is_sound(&mut partial)? {
                // Nothing checks the cache's files later, so a power cut must not leave a torn one.
                partial.file.sync_all()?;
                self.report(partial.length, partial.length);
                return Ok(partial.sha256());
            }
            partial.clear()?;
        }
        bail!("the download has the wrong size or checksum")
    }

    fn receive_with_retries(&self, partial: &mut PartialFile) -> Result<()> {
        let mut furthest = partial.length;
        let mut failures = 0;
        while let Err(error) = self.receive_rest(partial) {
            // A connection may drop any number of times, as long as the file keeps growing.
            if partial.length > furthest {
                furthest = partial.length;
                failures = 0;
            }
            failures += 1;
            pause_or_give_up(error.downcast()?, failures, self.notify, self.cancel)?;
        }
        Ok(())
    }

    /// The network's errors are a `HubError`, and the disk's are not.
    fn receive_rest(&self, partial: &mut PartialFile) -> Result<()> {
        let has_all = self
            .metadata
            .size
            .is_some_and(|size| partial.length >= size);
        // An empty file is fetched all the same, since a mirror may announce every size as zero.
        if has_all && partial.length > 0 {
            return Ok(());
        }
        let response = hub_client::get(self.file, self.commit, partial.length)?;
        let size = self.prepare_for(&response, partial)?;

        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            self.cancel.check()?;
            let count = match body.read(&mut buffer) {
                Ok(0) => break,
                Ok(count) => count,
                Err(error) => bail!(HubError::from(ureq::Error::from(error))),
            };
            partial.append(&buffer[..count])?;
            self.report(partial.length, size.unwrap_or(0));
        }
        if size.is_some_and(|size| partial.length < size) {
            let complaint = format!("the download ended after {} bytes", partial.length);
            bail!(HubError::transient(complaint));
        }
        Ok(())
    }

    /// Makes the file end where this response's body starts, and returns its final size if known.
    fn prepare_for(
        &self,
        response: &Response<Body>,
        partial: &mut PartialFile,
    ) -> Result<Option<u64>> {
        let etag = header(response, "etag").map(str::to_owned);
        // A checksum would show a mix of two versions. Without one, only the ETag does.
        let has_changed = self.etag_kind() == EtagKind::Opaque && etag != partial.served_etag;
        let range = ServedRange::of(response)
            .filter(|range| range.start == 0 || (range.start == partial.length && !has_changed));
        let Some(range) = range else {
            partial.clear()?;
            bail!(HubError::transient(
                "the server sent the wrong part of the file"
            ));
        };
        if let (Some(served), Some(announced)) = (range.file_size, self.metadata.size)
            && served != announced
        {
            let complaint = format!("the server has {served} bytes of a file of {announced}");
            bail!(HubError::transient(complaint));
        }
        if range.start == 0 {
            partial.clear()?;
            partial.served_etag = etag;
        }
        Ok(self.metadata.size.or(range.file_size))
    }

    fn is_sound(&self, partial: &mut PartialFile) -> io::Result<bool> {
        if self
            .metadata
            .size
            .is_some_and(|size| size != partial.length)
        {
            return Ok(false);
        }
        let sum = match self.etag_kind() {
            EtagKind::Sha256 => partial.sha256(),
            EtagKind::GitBlob => partial.git_blob_name()?,
            EtagKind::Opaque => return Ok(true),
        };
        Ok(sum.eq_ignore_ascii_case(&self.metadata.etag))
    }

    fn etag_kind(&self) -> EtagKind {
        let etag = &self.metadata.etag;
        match etag.len() {
            64 if is_hexadecimal(etag) => EtagKind::Sha256,
            40 if is_hexadecimal(etag) => EtagKind::GitBlob,
            _ => EtagKind::Opaque,
        }
    }

    fn report(&self, done: u64, total: u64) {
        let file = &self.file.to_string();
        (self.notify)(HubEvent::Progress { file, done, total });
    }
}

/// Where a response's body lies in the file.
struct ServedRange {
    start: u64,
    file_size: Option<u64>,
}

impl ServedRange {
    fn of(response: &Response<Body>) -> Option<Self> {
        match response.status() {
            StatusCode::RANGE_NOT_SATISFIABLE => None,
            StatusCode::PARTIAL_CONTENT => {
                // `bytes START-END/SIZE`, where the size may be `*`.
                let range = header(response, "content-range")?.strip_prefix("bytes ")?;
                let (start, rest) = range.split_once('-')?;
                let (_end, size) = rest.split_once('/')?;
                Some(Self {
                    start: start.trim().parse().ok()?,
                    file_size: size.parse().ok(),
                })
            }
            _ => Some(Self {
                start: 0,
                file_size: response.body().content_length(),
            }),
        }
    }
}

/// The start of a file, hashed as it grows.
struct PartialFile {
    file: File,
    length: u64,
    hasher: Sha256,
    /// That of the response with its first bytes.
    served_etag: Option<String>,
}

impl PartialFile {
    fn open(path: &Path) -> io::Result<Self> {
        let mut file = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(path)?;
        let mut hasher = Sha256::new();
        hash_stream(&mut file, &mut hasher)?;
        Ok(Self {
            length: file.stream_position()?,
            file,
            hasher,
            served_etag: None,
        })
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.hasher.update(bytes);
        self.length += bytes.len() as u64;
        Ok(())
    }

    fn clear(&mut self) -> io::Result<()> {
        self.file.set_len(0)?;
        self.file.rewind()?;
        self.hasher = Sha256::new();
        self.length = 0;
        Ok(())
    }

    fn sha256(&self) -> String {
        hex::encode(self.hasher.clone().finalize())
    }

    /// Git's hash starts with the size, which the hub does not always give beforehand. Only small
    /// files are kept in git, so reading one back costs little.
    fn git_blob_name(&mut self) -> io::Result<String> {
        let mut hasher = Sha1::new_with_prefix(format!("blob {}\0", self.length));
        self.file.rewind()?;
        hash_stream(&mut self.file, &mut hasher)?;
        Ok(hex::encode(hasher.finalize()))
    }
}
