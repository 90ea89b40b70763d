//! The forms that sample data takes, the files that each reads of a folder, and picking some of them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::audio::AudioOptions;
use super::image::ImageOptions;
use super::text::{GeneratedRows, LineOptions, TextRows};
use crate::paths::has_any_extension;

/// Its JSON is a part of cache keys and of the manifest.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum SampleForm {
    /// One `.npz` file whose first axis counts samples.
    Stacked,
    /// One feed in each `.npz` file.
    Folder,
    /// One `.npy` file whose first axis counts samples.
    StackedNpy,
    /// `.npy` files: one for each input, or else one for each sample.
    NpyFolder,
    /// Rows that are cut from a running text.
    Text(TextRows),
    /// Rows that the fp32 model writes.
    Generated(GeneratedRows),
    Lines(LineOptions),
    Images(ImageOptions),
    Audio(AudioOptions),
}

/// What the files of a form hold.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum FileKind {
    Arrays,
    Text,
    Images,
    Audio,
}

impl SampleForm {
    pub fn file_kind(&self) -> FileKind {
        match self {
            Self::Stacked | Self::Folder | Self::StackedNpy | Self::NpyFolder => FileKind::Arrays,
            Self::Text(_) | Self::Generated(_) | Self::Lines(_) => FileKind::Text,
            Self::Images(_) => FileKind::Images,
            Self::Audio(_) => FileKind::Audio,
        }
    }
}

impl FileKind {
    /// The glob that finds a folder's candidates. `None` if the data is always one file.
    pub fn glob(self) -> Option<&'static str> {
        match self {
            Self::Arrays => Some("*.[nN][pP][zZyY]"),
            Self::Text => None,
            Self::Images | Self::Audio => Some("**/*"),
        }
    }

    /// Whether each file is one sample, whose subfolder may be its label.
    pub fn is_media(self) -> bool {
        matches!(self, Self::Images | Self::Audio)
    }

    /// Whether a file that the glob has found is read.
    pub fn reads(self, name: &str) -> bool {
        let extensions: &[&str] = match self {
            Self::Arrays | Self::Text => return true,
            Self::Images => &[".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp"],
            Self::Audio => &[".wav", ".wave", ".flac", ".mp3"],
        };
        has_any_extension(name, extensions)
    }

    /// Whether a file is surely meant as a sample, but has a format that is not read.
    pub fn cannot_read(self, name: &str) -> bool {
        let extensions: &[&str] = match self {
            Self::Arrays | Self::Text => &[],
            Self::Images => &[
                ".heic", ".heif", ".avif", ".jxl", ".gif", ".bmp", ".tif", ".tiff", ".dng",
            ],
            Self::Audio => &[
                ".m4a", ".aac", ".ogg", ".opus", ".webm", ".wma", ".aif", ".aiff", ".amr", ".sph",
            ],
        };
        has_any_extension(name, extensions)
    }

    pub fn formats(self) -> &'static str {
        match self {
            Self::Arrays => ".npz or .npy",
            Self::Text => "text",
            Self::Images => "JPEG, PNG or WebP",
            Self::Audio => "WAV, FLAC or MP3",
        }
    }
}

/// Which of a folder's files or a file's lines are used.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Picking {
    pub split: Option<Split>,
    /// At most so many, spread evenly.
    pub count: Option<usize>,
}

/// Every other sample, counted from zero, so that one folder can both calibrate and judge.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Split {
    Even,
    Odd,
}

impl Split {
    pub fn other(self) -> Self {
        match self {
            Self::Even => Self::Odd,
            Self::Odd => Self::Even,
        }
    }
}

impl Picking {
    /// In rising order.
    pub fn positions(self, total: usize) -> impl Iterator<Item = usize> {
        let (first, step) = match self.split {
            None => (0, 1),
            Some(Split::Even) => (0, 2),
            Some(Split::Odd) => (1, 2),
        };
        let available = total.saturating_sub(first).div_ceil(step);
        let count = self.count.unwrap_or(available).min(available);
        (0..count).map(move |index| first + step * (index * available / count))
    }

    pub fn may_overlap(self, other: Self) -> bool {
        self.split.is_none() || other.split.is_none() || self.split == other.split
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picks_are_spread_over_their_half() {
        let picked =
            |split, count, total| Vec::from_iter(Picking { split, count }.positions(total));
        assert_eq!(picked(None, None, 3), [0, 1, 2]);
        assert_eq!(picked(None, Some(3), 9), [0, 3, 6]);
        assert_eq!(picked(Some(Split::Even), Some(9), 5), [0, 2, 4]);
        assert_eq!(picked(Some(Split::Odd), Some(2), 9), [1, 5]);
        assert!(picked(Some(Split::Odd), None, 1).is_empty());
    }
}
