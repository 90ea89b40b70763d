//! A cache that a team shares: a folder or an S3 bucket. Once it fails, it is left alone for the rest of the run.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures_util::StreamExt;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::local::LocalFileSystem;
use object_store::path::Path as Name;
use object_store::{ClientConfigKey, Error, ObjectStore, ObjectStoreExt, RetryConfig};
use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::time::{Instant, timeout_at};

/// The unit of a large upload. Each such amount, up or down, must pass within the time limit.
const PART_BYTES: usize = 8 << 20;

/// Never dropped, since that would wait for a read from a folder that hangs.
static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
});

#[derive(Clone)]
pub struct RemoteOptions {
    /// `s3://BUCKET[/PREFIX]`, or a folder.
    pub address: String,
    pub is_read_only: bool,
    pub timeout: Duration,
}

/// With the prefix of all names.
type Bucket = (Box<dyn ObjectStore>, Name);

pub struct Remote {
    pub options: RemoteOptions,
    objects: OnceLock<Result<Bucket, String>>,
    is_down: AtomicBool,
    warnings: Mutex<Vec<String>>,
}

impl RemoteOptions {
    /// The error does not repeat the address, which may hold a secret.
    pub fn new(address: &str) -> Result<Self> {
        if let Some((scheme, rest)) = address.split_once("://") {
            ensure!(
                scheme == "s3" && !rest.starts_with('/') && !rest.is_empty(),
                "a remote is `s3://BUCKET/PREFIX` or a folder"
            );
            ensure!(
                !rest.contains(['@', '?']),
                "a remote's address cannot hold credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            );
        }
        Ok(Self {
            address: address.to_owned(),
            is_read_only: false,
            timeout: Duration::from_secs(30),
        })
    }

    pub fn folder(&self) -> Option<&Path> {
        (!self.address.starts_with("s3://")).then(|| Path::new(&self.address))
    }
}

impl Remote {
    pub fn new(options: RemoteOptions) -> Self {
        Self {
            options,
            objects: OnceLock::new(),
            is_down: AtomicBool::new(false),
            warnings: Mutex::default(),
        }
    }

    /// Whether the object came down whole.
    pub fn download(&self, name: &str, target: &mut impl Write) -> bool {
        let download = |objects: &dyn ObjectStore, name: &Name| {
            let mut stream = self
                .wait(self.deadline(), objects.get(name))??
                .into_stream();
            let (mut deadline, mut received) = (self.deadline(), 0);
            while let Some(chunk) = self.wait(deadline, stream.next())?.transpose()? {
                target.write_all(&chunk)?;
                received += chunk.len();
                if received >= PART_BYTES {
                    (deadline, received) = (self.deadline(), 0);
                }
            }
            Ok(())
        };
        self.attempt(name, download)
    }

    pub fn has(&self, name: &str) -> bool {
        self.attempt(name, |objects, name| {
            Ok(self.wait(self.deadline(), objects.head(name))?.map(drop)?)
        })
    }

    /// The object appears whole or not at all. Returns whether it did.
    pub fn upload(&self, name: &str, mut content: impl Read) -> bool {
        let mut next_part = || {
            let mut part = Vec::new();
            content
                .by_ref()
                .take(PART_BYTES as u64)
                .read_to_end(&mut part)
                .map(|_| part)
        };
        let upload = |objects: &dyn ObjectStore, name: &Name| {
            let mut part = next_part()?;
            if part.len() < PART_BYTES {
                return Ok(self
                    .wait(self.deadline(), objects.put(name, part.into()))?
                    .map(drop)?);
            }
            let mut parts = self.wait(self.deadline(), objects.put_multipart(name))??;
            let send = || {
                while !part.is_empty() {
                    self.wait(self.deadline(), async { parts.put_part(part.into()).await })??;
                    part = next_part()?;
                }
                anyhow::Ok(self.wait(self.deadline(), parts.complete())?.map(drop)?)
            };
            send().inspect_err(|_| _ = self.wait(self.deadline(), parts.abort()))
        };
        let is_there = self.attempt(name, upload);
        if !is_there {
            self.give_up("there is no such bucket");
        }
        is_there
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

    /// False if there is no such object, or on any failure.
    fn attempt(
        &self,
        name: &str,
        work: impl FnOnce(&dyn ObjectStore, &Name) -> Result<()>,
    ) -> bool {
        if self.is_down() {
            return false;
        }
        let done = match self
            .objects
            .get_or_init(|| self.connect().map_err(|error| error.to_string()))
        {
            Ok((objects, prefix)) => work(
                objects.as_ref(),
                &prefix.parts().chain(Name::from(name).parts()).collect(),
            ),
            Err(error) => Err(anyhow!("{error}")),
        };
        match done.as_ref().map_err(|error| (error.downcast_ref(), error)) {
            Err((_, error)) if error.to_string().contains("NoSuchBucket") => self.give_up("there is no such bucket"),
            Ok(()) | Err((Some(Error::NotFound { .. }), _)) => {}
            // The server's own words would repeat the key and the signed request.
            Err((Some(Error::PermissionDenied { .. } | Error::Unauthenticated { .. }), _)) => self.give_up(
                "access was denied; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or pass `--remote-read-only`",
            ),
            Err((_, error)) => self.give_up(&without_secrets(error.root_cause().to_string())),
        }
        done.is_ok()
    }

    fn give_up(&self, cause: &str) {
        if !self.is_down.swap(true, Ordering::Relaxed) {
            self.warn(&format!("is not used for the rest of this build: {cause}"));
        }
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.options.timeout
    }

    fn wait<T>(&self, deadline: Instant, work: impl Future<Output = T>) -> Result<T> {
        let runtime = RUNTIME.as_ref().map_err(|error| anyhow!("{error}"))?;
        let done = runtime.block_on(async { timeout_at(deadline, work).await });
        done.map_err(|_| anyhow!("it is too slow; `--remote-timeout` sets how long to wait"))
    }

    fn connect(&self) -> Result<Bucket> {
        if let Some(folder) = self.options.folder() {
            if !self.options.is_read_only {
                fs_err::create_dir_all(folder)?;
            }
            return Ok((
                Box::new(LocalFileSystem::new_with_prefix(folder)?),
                Name::default(),
            ));
        }
        #[allow(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let path = &self.options.address["s3://".len()..];
        let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
        let retry = RetryConfig {
            max_retries: 2,
            retry_timeout: self.options.timeout,
            ..RetryConfig::default()
        };
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name(bucket)
            .with_retry(retry);
        let endpoint = [Key::S3Endpoint, Key::Endpoint]
            .iter()
            .find_map(|key| builder.get_config_value(key));
        if endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")) {
            builder = builder.with_allow_http(true);
        }
        // Left to itself, the client would ask a cloud's metadata address for keys, on any machine.
        let keys = [
            Key::AccessKeyId,
            Key::WebIdentityTokenFile,
            Key::ContainerCredentialsRelativeUri,
            Key::ContainerCredentialsFullUri,
        ];
        let has_role =
            std::env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|value| value == "false");
        if !has_role
            && keys
                .iter()
                .all(|key| builder.get_config_value(key).is_none())
        {
            builder = builder.with_skip_signature(true);
        }
        // The client's limit is on a whole transfer, whatever its size.
        let builder = builder.with_config(Key::Client(ClientConfigKey::Timeout), "1 day");
        Ok((Box::new(builder.build()?), Name::parse(prefix)?))
    }
}

fn without_secrets(message: String) -> String {
    let names = [
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
    ];
    let endpoints = ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"]
        .into_iter()
        .flat_map(std::env::var);
    let logins =
        endpoints.filter_map(|url| Some(url.split_once("://")?.1.rsplit_once('@')?.0.to_owned()));
    let secrets = names
        .into_iter()
        .flat_map(std::env::var)
        .chain(logins)
        .filter(|secret| !secret.is_empty());
    let message = secrets.fold(message, |message, secret| message.replace(&secret, "***"));
    message
        .split(['<', '\n'])
        .next()
        .unwrap_or_default()
        .trim_end_matches([' ', ':'])
        .to_owned()
}
