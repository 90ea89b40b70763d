//! What the file system says of a file: enough to know, without reading it, that it has not changed.

use std::fs::Metadata;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// The coarsest clock of a common file system ticks every two seconds.
const CLOCK_TICK_NANOS: i64 = 2_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    modified: i64,
    /// Programs can set the modification time back, but not this one.
    changed: i64,
}

impl Stamp {
    pub fn of(path: &Path) -> std::io::Result<Self> {
        Ok(Self::from(&fs_err::metadata(path)?))
    }

    /// Two numbers that tell the file at `path`, whose stamp this is, from all others.
    pub fn identity(&self, path: &Path) -> (u64, u64) {
        if cfg!(unix) {
            return (self.device, self.inode);
        }
        // Files that were unpacked together can agree in their sizes and in all their times.
        let mut hasher = DefaultHasher::new();
        std::path::absolute(path).ok().hash(&mut hasher);
        (hasher.finish(), self.inode)
    }

    /// Whether any later write must change the stamp. One within the same clock tick might not.
    pub fn is_settled(&self) -> bool {
        nanos(SystemTime::now()).saturating_sub(self.changed) > CLOCK_TICK_NANOS
    }
}

impl From<&Metadata> for Stamp {
    #[cfg(unix)]
    fn from(metadata: &Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        let changed = metadata
            .ctime()
            .saturating_mul(1_000_000_000)
            .saturating_add(metadata.ctime_nsec());
        let modified = metadata.modified().map_or(0, nanos);
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.len(),
            modified,
            changed,
        }
    }

    /// Without inodes, the time of creation tells files apart.
    #[cfg(not(unix))]
    fn from(metadata: &Metadata) -> Self {
        let created = metadata.created().map_or(0, nanos);
        let modified = metadata.modified().map_or(0, nanos);
        Self {
            device: 0,
            inode: created as u64,
            size: metadata.len(),
            modified,
            changed: modified,
        }
    }
}

fn nanos(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH)
        .map_or(0, |age| age.as_nanos() as i64)
}

/// Differs after a restart, when files that were never flushed may be torn behind an intact stamp.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| read_boot_id().unwrap_or_default());
    ID.trim()
}

fn read_boot_id() -> Option<String> {
    if cfg!(target_os = "macos") {
        let mut sysctl = Command::new("/usr/sbin/sysctl");
        let answer = sysctl.args(["-n", "kern.bootsessionuuid"]).output().ok()?;
        return String::from_utf8(answer.stdout).ok();
    }
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()
}
