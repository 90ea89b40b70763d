//! Decides which certificate authorities are trusted.

use std::env;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// Each names a PEM file or a folder of them.
const BUNDLE_VARIABLES: [&str; 4] = [
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
];

#[derive(Debug)]
pub struct Trust {
    pub(super) tls: TlsConfig,
    /// A bundle without certificates matters only once a server's certificate is refused.
    pub(super) empty_bundles: Vec<String>,
}

impl Trust {
    /// The system's authorities, or those of `SSL_CERT_FILE` and `SSL_CERT_DIR` in their place, and
    /// those of every other bundle that a variable names.
    ///
    /// Python's `requests` reads only the first two variables and its `httpx` only the last two.
    /// Taking them all lets qbuild work wherever either does.
    pub fn from_variables(more_variables: &[&str]) -> Self {
        let mut named = Vec::new();
        let mut empty_bundles = Vec::new();
        for variable in more_variables.iter().chain(&BUNDLE_VARIABLES) {
            let Some(paths) = env::var_os(variable).filter(|paths| !paths.is_empty()) else {
                continue;
            };
            for path in env::split_paths(&paths) {
                let certificates = read_bundle(&path);
                if certificates.is_empty() {
                    empty_bundles.push(format!("{} ({variable})", path.display()));
                }
                named.extend(certificates);
            }
        }

        let mut roots = RootCerts::PlatformVerifier;
        if !named.is_empty() {
            named.extend(rustls_native_certs::load_native_certs().certs);
            // The variables often all name the system's own bundle.
            named.sort_by(|a, b| a.as_ref().cmp(b.as_ref()));
            named.dedup();
            let certificates = named
                .iter()
                .map(|der| Certificate::from_der(der).to_owned());
            roots = certificates.into();
        }
        Self {
            tls: tls_config(Some(roots)),
            empty_bundles,
        }
    }

    /// Accepts any certificate.
    pub fn anyone() -> Self {
        Self {
            tls: tls_config(None),
            empty_bundles: Vec::new(),
        }
    }
}

fn read_bundle(path: &Path) -> Vec<CertificateDer<'static>> {
    if path.is_dir() {
        rustls_native_certs::load_certs_from_paths(None, Some(path)).certs
    } else {
        rustls_native_certs::load_certs_from_paths(Some(path), None).certs
    }
}

/// Without roots, nothing is verified.
fn tls_config(roots: Option<RootCerts>) -> TlsConfig {
    // ring builds in seconds and needs no CMake. It is deprecated only for lacking post-quantum key
    // exchange.
    #[allow(deprecated)]
    let crypto = Arc::new(rustls::crypto::ring::default_provider());
    let config = TlsConfig::builder().unversioned_rustls_crypto_provider(crypto);
    match roots {
        Some(roots) => config.root_certs(roots).build(),
        None => config.disable_verification(true).build(),
    }
}
