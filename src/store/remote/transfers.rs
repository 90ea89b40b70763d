//! Moves objects to and from the remote. Once it fails, it is left alone for the rest of the run.

use std::io::{self, Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, OnceLock};

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use object_store::local::LocalFileSystem;
use object_store::path::Path as ObjectPath;
use object_store::{MultipartUpload, ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::options::{RemoteAddress, RemoteOptions};
use super::s3;
use super::service_error::{reason_for, service_error};

/// The unit of a large upload. Each such amount, up or down, must pass within the time limit.
const PART_BYTES: usize = 8 << 20;

/// It has no workers: each transfer is polled by the thread that waits for it. It is never dropped,
/// since that would wait for a read from a folder that hangs.
static TOKIO: LazyLock<io::Result<tokio::runtime::Runtime>> = LazyLock::new(|| {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
});

pub struct Remote {
    pub options: RemoteOptions,
    /// Opened at the first transfer.
    bucket: OnceLock<Result<Bucket, String>>,
    is_down: AtomicBool,
    warnings: Mutex<Vec<String>>,
}

struct Bucket {
    objects: Box<dyn ObjectStore>,
    /// What all names start with.
    prefix: ObjectPath,
}

impl Bucket {
    fn open(options: &RemoteOptions) -> Result<Self> {
        match options.parsed_address() {
            RemoteAddress::Folder(folder) => {
                if !options.is_read_only {
                    fs_err::create_dir_all(folder)?;
                }
                Ok(Self {
                    objects: Box::new(LocalFileSystem::new_with_prefix(folder)?),
                    prefix: ObjectPath::default(),
                })
            }
            RemoteAddress::S3 { bucket, prefix } => {
                let deadline = Instant::now() + options.timeout;
                let client = wait_until(deadline, s3::open_bucket(bucket, options.timeout))??;
                Ok(Self {
                    objects: Box::new(client),
                    prefix: ObjectPath::parse(prefix)?,
                })
            }
        }
    }

    fn path_of(&self, name: &str) -> ObjectPath {
        let name = ObjectPath::from(name);
        self.prefix.parts().chain(name.parts()).collect()
    }
}

impl Remote {
    pub fn new(options: RemoteOptions) -> Self {
        Self {
            options,
            bucket: OnceLock::new(),
            is_down: AtomicBool::new(false),
            warnings: Mutex::default(),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.attempt(name, |objects, path| {
            let Err(error) = self.wait(objects.head(path)) else {
                return Ok(());
            };
            // The answer to HEAD has no body, so only a GET can tell why it was refused.
            if service_error(&error).is_some_and(|refusal| !refusal.may_pass()) {
                self.wait(objects.get(path))?;
                return Ok(());
            }
            Err(error)
        })
    }

    /// Returns whether the object came down whole.
    pub fn download(&self, name: &str, target: &mut impl Write) -> bool {
        self.attempt(name, |objects, path| self.get(objects, path, target))
    }

    /// The object appears whole or not at all. Returns whether it did.
    pub fn upload(&self, name: &str, mut content: impl Read) -> bool {
        let is_uploaded = self.attempt(name, |objects, path| self.put(objects, path, &mut content));
        if !is_uploaded {
            // Any other failure has been reported, and "not found" can only mean the bucket here.
            self.give_up("there is no such bucket");
        }
        is_uploaded
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    pub fn warn(&self, trouble: &str) {
        let warning = format!("the remote {} {trouble}", self.options.address);
        self.warnings.lock().push(warning);
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }

    fn get(
        &self,
        objects: &dyn ObjectStore,
        path: &ObjectPath,
        target: &mut dyn Write,
    ) -> Result<()> {
        let mut chunks = self.wait(objects.get(path))?.into_stream();
        let mut deadline = self.deadline();
        let mut received = 0;
        while let Some(chunk) = wait_until(deadline, chunks.next())? {
            let chunk = chunk?;
            target.write_all(&chunk)?;
            received += chunk.len();
            if received >= PART_BYTES {
                deadline = self.deadline();
                received = 0;
            }
        }
        Ok(())
    }

    fn put(
        &self,
        objects: &dyn ObjectStore,
        path: &ObjectPath,
        content: &mut dyn Read,
    ) -> Result<()> {
        let first_part = read_part(content)?;
        if first_part.len() < PART_BYTES {
            self.wait(objects.put(path, first_part.into()))?;
            return Ok(());
        }
        let mut upload = self.wait(objects.put_multipart(path))?;
        let sent = self.put_parts(upload.as_mut(), first_part, content);
        if sent.is_err() {
            // The first error is the one to report.
            let _ = self.wait(upload.abort());
        }
        sent
    }

    fn put_parts(
        &self,
        upload: &mut dyn MultipartUpload,
        mut part: Vec<u8>,
        rest: &mut dyn Read,
    ) -> Result<()> {
        while !part.is_empty() {
            // A folder's `put_part` starts its work at once, so it must be called inside tokio.
            self.wait(async { upload.put_part(part.into()).await })?;
            part = read_part(rest)?;
        }
        self.wait(upload.complete())?;
        Ok(())
    }

    /// Runs a transfer of the object `name`. False if there is no such object, or on any failure.
    fn attempt(
        &self,
        name: &str,
        transfer: impl FnOnce(&dyn ObjectStore, &ObjectPath) -> Result<()>,
    ) -> bool {
        if self.is_down() {
            return false;
        }
        let bucket = self
            .bucket
            .get_or_init(|| Bucket::open(&self.options).map_err(|error| error.to_string()));
        let result = match bucket {
            Ok(bucket) => transfer(bucket.objects.as_ref(), &bucket.path_of(name)),
            Err(error) => Err(anyhow!("{error}")),
        };
        let Err(error) = result else {
            return true;
        };
        let is_miss = matches!(
            error.downcast_ref(),
            Some(object_store::Error::NotFound { .. })
        );
        if !is_miss {
            self.give_up(&reason_for(&error));
        }
        false
    }

    fn give_up(&self, reason: &str) {
        let was_down = self.is_down.swap(true, Ordering::Relaxed);
        if !was_down {
            self.warn(&format!("is not used for the rest of this build: {reason}"));
        }
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.options.timeout
    }

    /// Waits for one request, for at most the time limit.
    fn wait<T>(&self, request: impl Future<Output = object_store::Result<T>>) -> Result<T> {
        Ok(wait_until(self.deadline(), request)??)
    }
}

fn wait_until<T>(deadline: Instant, work: impl Future<Output = T>) -> Result<T> {
    let tokio = TOKIO.as_ref().map_err(|error| anyhow!("{error}"))?;
    tokio
        .block_on(async { timeout_at(deadline, work).await })
        .map_err(|_| anyhow!("it is too slow; `--remote-timeout` sets how long to wait"))
}

fn read_part(content: &mut dyn Read) -> io::Result<Vec<u8>> {
    let mut part = Vec::new();
    content.take(PART_BYTES as u64).read_to_end(&mut part)?;
    Ok(part)
}
