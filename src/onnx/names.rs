//! Hands out names that no scope has used.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hasher};

/// It keeps a 64-bit hash in place of each name. Should two names ever share one, the second only gets a suffix that
/// it did not need.
#[derive(Clone, Default)]
pub struct Names {
    taken: HashSet<u64>,
    /// The last suffix that was tried on a name, so that many requests for it do not each count from one.
    last_suffixes: HashMap<u64, usize>,
}

impl Names {
    /// Marks a name as used, and says whether it was free.
    pub fn reserve(&mut self, name: &str) -> bool {
        self.taken.insert(fingerprint(name))
    }

    /// Reserves `wanted`, or else the first free one of `wanted_1`, `wanted_2` and so on.
    pub fn fresh(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while !self.reserve(&name) {
            let suffix = self.last_suffixes.entry(fingerprint(wanted)).or_default();
            *suffix += 1;
            name = format!("{wanted}_{suffix}");
        }
        name
    }
}

fn fingerprint(name: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name.as_bytes());
    hasher.finish()
}
