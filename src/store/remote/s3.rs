//! Sets up an S3 client.

use std::time::Duration;

use anyhow::{Result, ensure};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{BackoffConfig, RetryConfig};

use super::connector::UreqConnector;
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

pub fn open_bucket(bucket: &str, timeout: Duration) -> Result<AmazonS3> {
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
    // Left to itself, the client would ask a cloud's metadata address for keys, on any machine.
    if !variables.has_credentials()? {
        builder = builder.with_skip_signature(true);
    }
    Ok(builder
        .with_bucket_name(bucket)
        .with_retry(RETRIES)
        .with_http_connector(UreqConnector { timeout })
        .build()?)
}
