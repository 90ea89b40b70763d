//! Sets up an S3 client from the `AWS_*` variables, and keeps their secrets out of messages.

use std::env;
use std::time::Duration;

use anyhow::Result;
use object_store::RetryConfig;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};

use super::connector::UreqConnector;

pub fn open_bucket(bucket: &str, timeout: Duration) -> Result<AmazonS3> {
    let retry = RetryConfig {
        max_retries: 2,
        retry_timeout: timeout,
        ..RetryConfig::default()
    };
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        .with_retry(retry)
        .with_http_connector(UreqConnector { timeout });
    if has_plain_http_endpoint(&builder) {
        builder = builder.with_allow_http(true);
    }
    // Left to itself, the client would ask a cloud's metadata address for keys, on any machine.
    if !has_credentials(&builder) {
        builder = builder.with_skip_signature(true);
    }
    Ok(builder.build()?)
}

fn has_plain_http_endpoint(builder: &AmazonS3Builder) -> bool {
    builder
        .get_config_value(&AmazonS3ConfigKey::S3Endpoint)
        .or_else(|| builder.get_config_value(&AmazonS3ConfigKey::Endpoint))
        .is_some_and(|endpoint| endpoint.starts_with("http://"))
}

/// Whether the environment has keys, or says where to get them.
fn has_credentials(builder: &AmazonS3Builder) -> bool {
    let sources = [
        AmazonS3ConfigKey::AccessKeyId,
        AmazonS3ConfigKey::WebIdentityTokenFile,
        AmazonS3ConfigKey::ContainerCredentialsRelativeUri,
        AmazonS3ConfigKey::ContainerCredentialsFullUri,
    ];
    let names_a_source = sources
        .iter()
        .any(|key| builder.get_config_value(key).is_some());
    let wants_instance_role =
        env::var("AWS_EC2_METADATA_DISABLED").is_ok_and(|value| value == "false");
    names_a_source || wants_instance_role
}

/// Hides keys, and cuts the message before a server's XML, which may quote the signed request.
pub fn without_secrets(mut message: String) -> String {
    for secret in secrets() {
        if !secret.is_empty() {
            message = message.replace(&secret, "***");
        }
    }
    let summary = message.split(['<', '\n']).next().unwrap_or_default();
    summary.trim_end_matches([' ', ':']).to_owned()
}

fn secrets() -> Vec<String> {
    let mut secrets = Vec::new();
    for name in [
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
    ] {
        if let Ok(secret) = env::var(name) {
            secrets.push(secret);
        }
    }
    for name in ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT"] {
        if let Ok(url) = env::var(name)
            && let Some((_scheme, rest)) = url.split_once("://")
            && let Some((login, _host)) = rest.rsplit_once('@')
        {
            secrets.push(login.to_owned());
        }
    }
    secrets
}
