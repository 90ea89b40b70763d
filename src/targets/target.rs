//! The value of a step's `target`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::suggest;

/// The oldest version of ONNX Runtime that has been measured. Every version is 1.x, and goes by its x.
pub const OLDEST_VERSION: u32 = 21;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    Cpu,
    Wasm,
    Webgpu,
    Cuda,
    Tensorrt,
    Qnn,
}

impl Platform {
    const ALL: [Self; 6] = [
        Self::Cpu,
        Self::Wasm,
        Self::Webgpu,
        Self::Cuda,
        Self::Tensorrt,
        Self::Qnn,
    ];
    pub const NAMES: [&str; 6] = ["cpu", "wasm", "webgpu", "cuda", "tensorrt", "qnn"];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    /// Whether it has integer arithmetic of its own, for which the kernels of a CPU cannot stand in.
    pub fn is_accelerator(self) -> bool {
        matches!(self, Self::Tensorrt | Self::Qnn)
    }

    /// The newest version of ONNX Runtime that the table knows for it.
    pub(super) fn newest_version(self) -> u32 {
        match self {
            Self::Wasm | Self::Webgpu => 31,
            Self::Cpu | Self::Cuda | Self::Tensorrt | Self::Qnn => 32,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub platform: Platform,
    /// Without one, a file must run in the newest version, and should in all.
    pub(super) version: Option<u32>,
}

impl From<Platform> for Target {
    fn from(platform: Platform) -> Self {
        Self {
            platform,
            version: None,
        }
    }
}

impl FromStr for Target {
    /// What to write instead.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, version) = match text.split_once('@') {
            Some((name, version)) => (name, Some(read_version(version)?)),
            None => (text, None),
        };
        match Platform::ALL
            .into_iter()
            .find(|platform| platform.name() == name)
        {
            Some(platform) => Ok(Self { platform, version }),
            None => Err(suggest::hint(name, Platform::NAMES)),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.platform.name())?;
        match self.version {
            Some(version) => write!(formatter, "@1.{version}"),
            None => Ok(()),
        }
    }
}

fn read_version(text: &str) -> Result<u32, String> {
    let numbers: Result<Vec<u32>, _> = text.split('.').map(str::parse).collect();
    match numbers.as_deref() {
        Ok([1, minor] | [1, minor, _]) if *minor >= OLDEST_VERSION => Ok(*minor),
        _ => Err(format!(
            "after the `@` comes a version of ONNX Runtime from 1.{OLDEST_VERSION} on, as in \"wasm@1.22\""
        )),
    }
}
