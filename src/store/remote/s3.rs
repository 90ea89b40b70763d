//! Sets up an S3 client.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{BackoffConfig, RetryConfig};

use super::connector::UreqConnector;
use super::service_error::reason_for;
use super::variables::{AwsVariables, is_plain_name};

/// The client's own limits count from a request's start, so they would deny a long transfer its
/// second try. They are therefore wide, and `Outage` says when to stop.
const RETRIES: RetryConfig = RetryConfig {
    backoff: BackoffConfig {
        init_backoff: Duration::from_millis(200),
        max_backoff: Duration::from_millis(1500),
        base: 3.0,
    },
    max_retries: 40,
    retry_timeout: Duration::from_secs(3600),
};

pub async fn open_bucket(bucket: &str, timeout: Duration) -> Result<AmazonS3> {
    ensure!(is_plain_name(bucket), "no bucket can have that name");
    let variables = AwsVariables::from_env();
    variables.check_values()?;

    let mut builder = AmazonS3Builder::new();
    for (key, value) in &variables.settings {
        builder = builder.with_config(*key, value);
    }
    if variables.has_plain_http_endpoint() {
        builder = builder.with_allow_http(true);
    }
    let key_source = variables.key_source()?;
    // Left to itself, the client would ask a cloud's metadata address for keys, on any machine.
    if key_source.is_none() {
        builder = builder.with_skip_signature(true);
    }
    let client = builder
        .with_bucket_name(bucket)
        .with_retry(RETRIES)
        .with_http_connector(UreqConnector { timeout })
        .build()?;
    // The client keeps the keys. If it fetched them in a transfer, a failure would seem the bucket's.
    if let Some(source) = key_source
        && let Err(error) = client.credentials().get_credential().await
    {
        let reason = reason_for(&error.into());
        bail!("no keys came from {}: {reason}", source.name());
    }
    Ok(client)
}
