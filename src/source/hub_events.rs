//! What the hub's client tells its caller while it works.

use std::path::Path;

pub enum HubEvent<'a> {
    Progress {
        file: &'a str,
        done: u64,
        /// Zero if it is not known.
        total: u64,
    },
    /// A file has entered the hub cache, and was hashed on its way.
    Downloaded {
        path: &'a Path,
        sha256: &'a str,
    },
    Warning(&'a str),
}

pub type OnHubEvent<'a> = dyn Fn(HubEvent) + Sync + 'a;
