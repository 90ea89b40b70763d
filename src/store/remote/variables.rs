//! Reads and checks the `AWS_*` variables, and keeps their secrets out of messages.

use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use object_store::aws::AmazonS3ConfigKey as Key;
use ureq::http::{HeaderValue, Uri};
use url::Url;

/// Each of these is of no use without the other.
struct Pair {
    first: Key,
    second: Key,
}

const KEYS: Pair = Pair {
    first: Key::AccessKeyId,
    second: Key::SecretAccessKey,
};
const WEB_IDENTITY: Pair = Pair {
    first: Key::WebIdentityTokenFile,
    second: Key::RoleArn,
};
const POD_IDENTITY: Pair = Pair {
    first: Key::ContainerCredentialsFullUri,
    second: Key::ContainerAuthorizationTokenFile,
};

/// Where the keys that sign requests come from.
#[derive(Debug, PartialEq)]
pub enum KeySource {
    Variables,
    WebIdentity,
    Container,
    Instance,
}

impl KeySource {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Variables => "the AWS_* variables",
            Self::WebIdentity => "STS, for AWS_ROLE_ARN",
            Self::Container => "the container's service (AWS_CONTAINER_CREDENTIALS_*)",
            Self::Instance => "the instance's metadata service",
        }
    }
}

/// The client's settings. An empty variable is unset, since that is how CI gives a fork its secrets.
pub struct AwsVariables {
    pub settings: IndexMap<Key, String>,
    wants_instance_role: bool,
}

impl AwsVariables {
    pub fn from_env() -> Self {
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self::new(variables)
    }

    fn new(variables: impl Iterator<Item = (String, String)>) -> Self {
        let mut settings = IndexMap::new();
        let mut wants_instance_role = false;
        for (name, value) in variables {
            // A secret that was pasted or read from a file often ends in a newline.
            let value = value.trim().to_owned();
            if !name.starts_with("AWS_") || value.is_empty() {
                continue;
            }
            if name == "AWS_EC2_METADATA_DISABLED" {
                wants_instance_role = value.eq_ignore_ascii_case("false");
            } else if name == "AWS_EC2_METADATA_SERVICE_ENDPOINT" {
                // Amazon's own name for what `object_store` calls AWS_METADATA_ENDPOINT.
                let endpoint = value.trim_end_matches('/').to_owned();
                settings.entry(Key::MetadataEndpoint).or_insert(endpoint);
            } else if let Ok(key) = name.to_lowercase().parse() {
                settings.insert(key, value);
            }
        }
        Self {
            settings,
            wants_instance_role,
        }
    }

    /// Refuses the values that no request can carry, on which the client would panic. The error
    /// repeats no value, since any may hold a secret.
    pub fn check_values(&self) -> Result<()> {
        for (key, value) in &self.settings {
            let name = name_of(*key);
            match key {
                Key::AccessKeyId | Key::Token => ensure!(
                    value.chars().all(|letter| letter.is_ascii_graphic()),
                    "{name} has a space, a line break or a character outside ASCII"
                ),
                Key::Region | Key::DefaultRegion => ensure!(
                    is_plain_name(value),
                    "{name} is not the name of a region, such as eu-west-1"
                ),
                Key::Endpoint
                | Key::S3Endpoint
                | Key::StsEndpoint
                | Key::MetadataEndpoint
                | Key::ContainerCredentialsFullUri => ensure!(
                    is_http_url(value),
                    "{name} is not an address that starts with http:// or https://"
                ),
                Key::ContainerCredentialsRelativeUri => ensure!(
                    value.starts_with('/') && value.parse::<Uri>().is_ok(),
                    "{name} is not a path that starts with /"
                ),
                _ => {}
            }
        }
        Ok(())
    }

    /// The source that the client takes, or `None` for unsigned requests. Half of a source is an
    /// error, because the client would pass over it and ask the cloud's metadata address.
    pub fn key_source(&self) -> Result<Option<KeySource>> {
        let skips_signature = self.settings.get(&Key::SkipSignature);
        if skips_signature.is_some_and(|value| is_true(value)) {
            return Ok(None);
        }
        if self.has(KEYS.first) || self.has(KEYS.second) {
            self.require(&KEYS)?;
            return Ok(Some(KeySource::Variables));
        }
        if self.has_both(&WEB_IDENTITY) {
            return Ok(Some(KeySource::WebIdentity));
        }
        if self.has(Key::ContainerCredentialsRelativeUri) {
            return Ok(Some(KeySource::Container));
        }
        if self.has_both(&POD_IDENTITY) {
            // The client puts the file into a header as it is, and panics if it cannot.
            let token = fs_err::read(&self.settings[&POD_IDENTITY.second])?;
            ensure!(
                HeaderValue::from_bytes(&token).is_ok(),
                "the token in {} has a line break",
                name_of(POD_IDENTITY.second)
            );
            return Ok(Some(KeySource::Container));
        }
        // A role or a token alone names no source of keys, and is often set for other programs.
        for pair in [WEB_IDENTITY, POD_IDENTITY] {
            if self.has(pair.first) {
                self.require(&pair)?;
            }
        }
        Ok(self.wants_instance_role.then_some(KeySource::Instance))
    }

    pub fn has_plain_http_endpoint(&self) -> bool {
        self.settings
            .get(&Key::S3Endpoint)
            .or_else(|| self.settings.get(&Key::Endpoint))
            .is_some_and(|endpoint| endpoint.starts_with("http://"))
    }

    pub fn secrets(&self) -> Vec<&str> {
        let mut secrets = Vec::new();
        for (key, value) in &self.settings {
            if matches!(key, Key::AccessKeyId | Key::SecretAccessKey | Key::Token) {
                secrets.push(value.as_str());
            } else if let Some((_scheme, rest)) = value.split_once("://")
                && let Some((login, _host)) = rest.rsplit_once('@')
            {
                secrets.push(login);
            }
        }
        secrets
    }

    fn has(&self, key: Key) -> bool {
        self.settings.contains_key(&key)
    }

    fn has_both(&self, pair: &Pair) -> bool {
        self.has(pair.first) && self.has(pair.second)
    }

    fn require(&self, pair: &Pair) -> Result<()> {
        for (present, missing) in [(pair.first, pair.second), (pair.second, pair.first)] {
            if !self.has(missing) {
                bail!(
                    "{} is set, but {} is missing or empty; set both or neither",
                    name_of(present),
                    name_of(missing)
                );
            }
        }
        Ok(())
    }
}

fn name_of(key: Key) -> String {
    match key {
        Key::Endpoint => "AWS_ENDPOINT_URL".to_owned(),
        _ => key.as_ref().to_uppercase(),
    }
}

/// As the client reads a switch.
pub fn is_true(value: &str) -> bool {
    ["1", "true", "on", "yes", "y"].contains(&value.to_lowercase().as_str())
}

/// Whether the text can stand in a host's name or a path as it is.
pub fn is_plain_name(text: &str) -> bool {
    text.chars()
        .all(|letter| letter.is_ascii_alphanumeric() || "-_.:".contains(letter))
}

/// The client parses an address in both of these ways.
fn is_http_url(text: &str) -> bool {
    let is_http = |uri: Uri| matches!(uri.scheme_str(), Some("http" | "https"));
    text.parse().is_ok_and(is_http) && Url::parse(text).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From `NAME=value` pairs between commas, whose names lack the `AWS_`.
    fn variables(text: &str) -> AwsVariables {
        let pairs = text.split(',').filter_map(|pair| pair.split_once('='));
        AwsVariables::new(pairs.map(|(name, value)| (format!("AWS_{name}"), value.to_owned())))
    }

    #[test]
    fn empty_variables_are_unset() {
        let empty = variables(
            "ACCESS_KEY_ID=,SECRET_ACCESS_KEY= ,SESSION_TOKEN=\n,REGION=,ENDPOINT_URL=,\
             CONTAINER_CREDENTIALS_RELATIVE_URI=,WEB_IDENTITY_TOKEN_FILE=,ALLOW_HTTP=",
        );
        assert!(empty.settings.is_empty());
        assert_eq!(empty.key_source().unwrap(), None);
    }

    #[test]
    fn only_a_whole_source_counts_as_credentials() {
        for (whole, source) in [
            (
                "ACCESS_KEY_ID=a,SECRET_ACCESS_KEY=b,WEB_IDENTITY_TOKEN_FILE=c",
                KeySource::Variables,
            ),
            (
                "WEB_IDENTITY_TOKEN_FILE=a,ROLE_ARN=b",
                KeySource::WebIdentity,
            ),
            (
                "WEB_IDENTITY_TOKEN_FILE=a,CONTAINER_CREDENTIALS_RELATIVE_URI=/b",
                KeySource::Container,
            ),
            ("EC2_METADATA_DISABLED=False", KeySource::Instance),
        ] {
            assert_eq!(variables(whole).key_source().unwrap(), Some(source));
        }
        for none in [
            "ROLE_ARN=a",
            "CONTAINER_AUTHORIZATION_TOKEN_FILE=a",
            "SESSION_TOKEN=a",
            "EC2_METADATA_DISABLED=true",
            "SKIP_SIGNATURE=true,WEB_IDENTITY_TOKEN_FILE=a",
        ] {
            assert_eq!(variables(none).key_source().unwrap(), None, "{none}");
        }
    }

    #[test]
    fn the_metadata_address_has_amazon_s_name_too() {
        let named = variables("EC2_METADATA_SERVICE_ENDPOINT=http://role.test/");
        assert_eq!(named.settings[&Key::MetadataEndpoint], "http://role.test");
    }

    #[test]
    fn a_value_that_no_request_can_carry_is_named_and_not_shown() {
        for bad in [
            "ACCESS_KEY_ID=one\ntwo",
            "SESSION_TOKEN=one\u{7f}",
            "REGION=eu west",
            "ENDPOINT_URL=store.test:9000",
            "ENDPOINT_URL_S3=http://store.test:99999",
            "ENDPOINT_URL_STS=http://store test",
            "CONTAINER_CREDENTIALS_RELATIVE_URI=@elsewhere.test/",
        ] {
            let (name, value) = bad.split_once('=').unwrap();
            let error = variables(bad).check_values().unwrap_err().to_string();
            assert!(error.contains(name) && !error.contains(value), "{error}");
        }
    }
}
