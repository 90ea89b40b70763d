//! The HTTP client that the hub and the remote cache share, with its proxies and certificates.

mod certificates;
mod client;
mod proxy;

pub use certificates::Trust;
pub use client::{Client, Redirect};
pub use proxy::ProxyRules;
