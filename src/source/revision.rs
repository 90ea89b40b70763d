//! What counts as a commit, and when the network may be asked which commit a branch or tag means.

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Network {
    /// A branch or tag stays at the commit that the lock file, or else a cache, knows.
    #[default]
    AsNeeded,
    /// Asks where each branch or tag is now.
    Refresh,
    Offline,
}

/// Whether this is the full SHA-1 name of a commit.
pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && is_hexadecimal(revision)
}

pub fn is_sha256_commit(revision: &str) -> bool {
    revision.len() == 64 && is_hexadecimal(revision)
}

/// Whether this is the full name of a commit in a repository of either hash function.
pub fn is_git_commit(revision: &str) -> bool {
    is_commit(revision) || is_sha256_commit(revision)
}

pub fn is_hexadecimal(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
