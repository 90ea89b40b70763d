//! Where the remote cache is, and how it may be used.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

#[derive(Clone)]
pub struct RemoteOptions {
    /// `s3://BUCKET[/PREFIX]`, or a folder.
    pub address: String,
    pub is_read_only: bool,
    pub timeout: Duration,
}

pub enum RemoteAddress<'a> {
    Folder(&'a Path),
    S3 { bucket: &'a str, prefix: &'a str },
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
                "a remote's address cannot hold credentials; set AWS_ACCESS_KEY_ID and \
                 AWS_SECRET_ACCESS_KEY"
            );
        }
        Ok(Self {
            address: address.to_owned(),
            is_read_only: false,
            timeout: Duration::from_secs(30),
        })
    }

    pub fn folder(&self) -> Option<&Path> {
        match self.parsed_address() {
            RemoteAddress::Folder(folder) => Some(folder),
            RemoteAddress::S3 { .. } => None,
        }
    }

    pub(super) fn parsed_address(&self) -> RemoteAddress<'_> {
        let Some(path) = self.address.strip_prefix("s3://") else {
            return RemoteAddress::Folder(Path::new(&self.address));
        };
        let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
        RemoteAddress::S3 { bucket, prefix }
    }
}
