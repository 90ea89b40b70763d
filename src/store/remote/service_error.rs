//! What S3 says of a request that failed, and what the user can do about it.

use std::fmt;

use serde::Deserialize;
use ureq::http::{Method, StatusCode, header, request, response};

use super::variables::AwsVariables;

const MAX_MESSAGE_CHARACTERS: usize = 300;

#[derive(Debug, thiserror::Error)]
pub struct ServiceError {
    status: StatusCode,
    /// Empty if the answer had no XML, as that to a HEAD request never has.
    code: String,
    message: String,
    /// The bucket's.
    region: Option<String>,
    method: Method,
    was_signed: bool,
}

/// The other elements are left out, since they may quote the signed request.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorXml {
    code: String,
    message: String,
    region: Option<String>,
    /// The service that gives out a role's keys nests its error.
    error: Option<Box<ErrorXml>>,
}

impl ServiceError {
    /// `None` for an answer that the client has to see: a miss, or a refusal by something other
    /// than S3.
    pub fn new(request: &request::Parts, response: &response::Parts, body: &[u8]) -> Option<Self> {
        let mut xml: ErrorXml = quick_xml::de::from_reader(body).unwrap_or_default();
        if let Some(nested) = xml.error {
            xml = *nested;
        }
        let region_header = response.headers.get("x-amz-bucket-region");
        let region_header = region_header.and_then(|region| region.to_str().ok());
        let error = Self {
            status: response.status,
            code: xml.code,
            message: hide(xml.message, secrets_of(request)),
            region: xml.region.or(region_header.map(str::to_owned)),
            method: request.method.clone(),
            was_signed: request.headers.contains_key(header::AUTHORIZATION),
        };
        let is_ours = match error.status {
            StatusCode::NOT_FOUND => matches!(&*error.code, "NoSuchBucket" | "NoSuchUpload"),
            StatusCode::FORBIDDEN => !error.code.is_empty() || error.method == Method::HEAD,
            _ => true,
        };
        is_ours.then_some(error)
    }

    pub fn may_pass(&self) -> bool {
        self.status.is_server_error() && self.status != StatusCode::NOT_IMPLEMENTED
            || self.status == StatusCode::TOO_MANY_REQUESTS
            || self.status == StatusCode::REQUEST_TIMEOUT
            // These come with status 400.
            || matches!(&*self.code, "RequestTimeout" | "SlowDown" | "Throttling")
    }

    fn advice(&self) -> Option<String> {
        let advice = match self.code.as_str() {
            "ExpiredToken" | "TokenRefreshRequired" => {
                "get new values for AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN"
            }
            "InvalidToken" => "check that AWS_SESSION_TOKEN belongs to AWS_ACCESS_KEY_ID",
            "InvalidAccessKeyId" => {
                "check AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL; a temporary key needs its \
                 AWS_SESSION_TOKEN"
            }
            "SignatureDoesNotMatch" => "check AWS_SECRET_ACCESS_KEY",
            "ExpiredTokenException" | "InvalidIdentityToken" => {
                "check the token in AWS_WEB_IDENTITY_TOKEN_FILE"
            }
            "RequestTimeTooSkewed" => "set this machine's clock",
            "NoSuchBucket" => "check the bucket's name and AWS_ENDPOINT_URL",
            _ if self.is_wrong_region() => {
                let region = self.region.as_deref().unwrap_or("the bucket's region");
                return Some(format!("set AWS_REGION to {region}"));
            }
            _ if self.may_pass() => "trying again did not help",
            _ if !matches!(self.status.as_u16(), 401 | 403) => return None,
            _ if !self.was_signed => {
                "the request had no keys, so set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
                 check AWS_ROLE_ARN"
            }
            _ if self.method.is_safe() => {
                "check that the AWS_* keys have the rights s3:GetObject and s3:ListBucket"
            }
            _ => "give the AWS_* keys the right s3:PutObject, or pass `--remote-read-only`",
        };
        Some(advice.to_owned())
    }

    fn is_wrong_region(&self) -> bool {
        // Refusals for other reasons may name the region too.
        match self.code.as_str() {
            "IllegalLocationConstraintException" | "InvalidRegion" | "InvalidRegionName" => true,
            "AuthorizationHeaderMalformed" => self.message.contains("region"),
            _ => self.status.is_redirection(),
        }
    }
}

impl fmt::Display for ServiceError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if self.code.is_empty() {
            write!(formatter, "it answered {}", self.status)?;
        } else {
            write!(formatter, "it answered {}", self.code)?;
        }
        if !self.message.is_empty() {
            let message = self.message.trim_end_matches('.');
            write!(formatter, " ({message:.MAX_MESSAGE_CHARACTERS$})")?;
        }
        if let Some(advice) = self.advice() {
            write!(formatter, "; {advice}")?;
        }
        Ok(())
    }
}

pub fn service_error(error: &anyhow::Error) -> Option<&ServiceError> {
    error.root_cause().downcast_ref()
}

/// Why a request failed, on one line and without secrets.
pub fn reason_for(error: &anyhow::Error) -> String {
    if let Some(error) = service_error(error) {
        return error.to_string();
    }
    if let Some(object_store::Error::PermissionDenied { .. }) = error.downcast_ref() {
        return "access was denied, with no reason given; check the AWS_* keys and any proxy"
            .to_owned();
    }
    // An error that comes with status 200 is XML, which may quote the signed request. The query of
    // an address may hold a web identity's token.
    let cause = error.root_cause().to_string();
    let summary = cause.split(['<', '?']).next().unwrap_or_default();
    hide(summary.trim_end_matches([' ', ':']).to_owned(), Vec::new())
}

/// A role's keys are in no variable, so they are taken from the request that they signed.
fn secrets_of(request: &request::Parts) -> Vec<&str> {
    let header = |name| request.headers.get(name)?.to_str().ok();
    let mut secrets = Vec::from_iter(header("x-amz-security-token"));
    for text in [header("authorization"), request.uri.query()] {
        for label in ["Credential=", "Signature=", "WebIdentityToken="] {
            if let Some((_, rest)) = text.unwrap_or_default().split_once(label) {
                secrets.extend(rest.split(['/', ',', '&', '%']).next());
            }
        }
    }
    secrets
}

/// Hides these secrets and those of the environment, and puts the text on one line.
fn hide(mut text: String, secrets: Vec<&str>) -> String {
    let variables = AwsVariables::from_env();
    for secret in [variables.secrets(), secrets].concat() {
        if !secret.is_empty() {
            text = text.replace(secret, "***");
        }
    }
    Vec::from_iter(text.split_whitespace()).join(" ")
}

#[cfg(test)]
mod tests {
    use ureq::http::{Request, Response};

    use super::*;

    #[test]
    fn a_refused_web_identity_is_explained_without_its_token() {
        let request = Request::post("/?Version=1&WebIdentityToken=head.claims%0A");
        let (request, ()) = request.body(()).unwrap().into_parts();
        let response = Response::builder().status(400).body(()).unwrap();
        let (response, ()) = response.into_parts();
        let body = "<ErrorResponse><Error><Code>InvalidIdentityToken</Code>\
                    <Message>Bad:\n head.claims.</Message></Error></ErrorResponse>";
        let error = ServiceError::new(&request, &response, body.as_bytes()).unwrap();
        assert_eq!(
            error.to_string(),
            "it answered InvalidIdentityToken (Bad: ***); check the token in \
             AWS_WEB_IDENTITY_TOKEN_FILE"
        );
    }
}
