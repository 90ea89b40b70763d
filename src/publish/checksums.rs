//! A list of SHA-256 sums, as `sha256sum -c` reads it.

use std::collections::BTreeMap;
use std::path::Path;

/// Each file's sum, by its name.
pub(super) type Checksums = BTreeMap<String, String>;

pub(super) fn checksum_text(sums: &Checksums) -> String {
    let lines = sums.iter().map(|(name, sum)| format!("{sum}  {name}\n"));
    lines.collect()
}

/// Empty if there is no such list.
pub(super) fn read_checksums(path: &Path) -> Checksums {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    let lines = text.lines().filter_map(|line| line.split_once("  "));
    lines
        .map(|(sum, name)| (name.to_owned(), sum.to_owned()))
        .collect()
}
