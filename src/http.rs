//! The HTTP client's settings that the hub and the remote cache have in common.

use std::sync::Arc;

use ureq::Agent;
use ureq::config::{ConfigBuilder, RedirectAuthHeaders};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::AgentScope;

/// Trusts the system's certificates, returns every status as a response, and sends credentials to
/// no host but the one that was asked. The caller adds its time limits.
pub fn client_config() -> ConfigBuilder<AgentScope> {
    Agent::config_builder()
        .tls_config(tls_config(Certificates::Verify))
        .http_status_as_error(false)
        .redirect_auth_headers(RedirectAuthHeaders::SameHost)
        .user_agent(concat!("qbuild/", env!("CARGO_PKG_VERSION")))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Certificates {
    Verify,
    AcceptAny,
}

pub fn tls_config(certificates: Certificates) -> TlsConfig {
    // ring builds in seconds and needs no CMake. It is deprecated only for lacking post-quantum key
    // exchange.
    #[allow(deprecated)]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    TlsConfig::builder()
        .unversioned_rustls_crypto_provider(crypto)
        .root_certs(RootCerts::PlatformVerifier)
        .disable_verification(certificates == Certificates::AcceptAny)
        .build()
}
