//! Where inputs come from: the file system, the Hugging Face Hub or git, and the lock file that pins
//! the last two.

mod fetch;
mod git;
mod git_address;
mod git_checkout;
mod git_fetch;
mod git_gaps;
mod hub;
mod hub_cache;
mod hub_client;
mod hub_download;
mod hub_errors;
mod hub_events;
mod hub_retries;
mod hub_settings;
mod location;
mod lock;
mod revision;

pub use git::GitSource;
pub use git_checkout::Checkout;
pub use hub::{Hub, NotDownloaded, Unconfirmed};
pub use hub_cache::is_shared_blob_for;
pub use hub_events::HubEvent;
pub use hub_settings::DEFAULT_ENDPOINT;
pub use location::{HubFile, Location};
pub use lock::{LockFile, Pin, Pins};
pub use revision::Network;
