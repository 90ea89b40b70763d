//! How images are prepared, and the keys of a recipe that say so.

use anyhow::{Result, bail, ensure};
use image::imageops::FilterType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::geometry::{Centring, Geometry, ImageSize, Scaling};

/// YOLO's.
const LETTERBOX_GREY: u8 = 114;

/// Each key wins over the `preprocessor`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ImageOptions {
    /// One number, or the height and the width. The default is the model's fixed size, or else each image's own.
    pub size: Option<SizeOption>,
    /// How an image gets that size. The default is to stretch it.
    pub resize: Option<ResizeMode>,
    /// What pixels from 0 to 255 are multiplied with first. The default is 1/255.
    pub scale: Option<f32>,
    /// What is then subtracted: one number, or one for each channel.
    pub mean: Option<PerChannel>,
    /// What they are then divided by.
    pub std: Option<PerChannel>,
    pub channels: Option<ChannelOrder>,
    /// Needed only if the model's input does not show it.
    pub layout: Option<ImageLayout>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a whole number, or [height, width]")]
pub enum SizeOption {
    Square(u32),
    HeightAndWidth([u32; 2]),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ResizeMode {
    Stretch,
    Crop,
    Letterbox,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a number, or a list of three")]
pub enum PerChannel {
    All(f32),
    Grey([f32; 1]),
    Each([f32; 3]),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChannelOrder {
    #[serde(alias = "RGB")]
    Rgb,
    #[serde(alias = "BGR")]
    Bgr,
    #[serde(alias = "gray")]
    Grey,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ImageLayout {
    Nchw,
    Nhwc,
}

pub struct ImageSettings {
    pub geometry: Geometry,
    pub scale: f32,
    /// In the order of the model's channels.
    pub mean: [f32; 3],
    pub std: [f32; 3],
    pub is_bgr: bool,
}

/// The axes of its image input that a model fixes.
#[derive(Clone, Copy)]
pub struct FixedSize {
    pub height: Option<u32>,
    pub width: Option<u32>,
}

impl ImageOptions {
    /// Whether they say all that the files beside a model would: its size, and its range of values.
    pub fn are_complete(&self) -> bool {
        let has_size = self.size.is_some() || self.resize.is_some();
        has_size && (self.scale.is_some() || self.mean.is_some() || self.std.is_some())
    }
}

impl PerChannel {
    pub fn values(self) -> [f32; 3] {
        match self {
            Self::All(value) | Self::Grey([value]) => [value; 3],
            Self::Each(values) => values,
        }
    }
}

impl FixedSize {
    fn whole(self) -> Option<ImageSize> {
        Some(ImageSize {
            height: self.height?,
            width: self.width?,
        })
    }
}

impl ImageSettings {
    /// Without a preprocessor, images get the size that the model fixes and values from 0 to 1.
    pub fn plain(fixed: FixedSize) -> Self {
        let scaling = match (fixed.whole(), fixed.height) {
            (Some(size), _) => Scaling::Stretch(size),
            (None, Some(height)) => Scaling::Height(height),
            (None, None) => Scaling::Keep,
        };
        Self {
            geometry: Geometry {
                scaling,
                filter: FilterType::Triangle,
                canvas: None,
                centring: Centring::Down,
                background: 0,
            },
            scale: 1.0 / 255.0,
            mean: [0.0; 3],
            std: [1.0; 3],
            is_bgr: false,
        }
    }

    pub fn override_with(&mut self, options: &ImageOptions, fixed: FixedSize) -> Result<()> {
        if options.size.is_some() || options.resize.is_some() {
            let size = match options.size {
                Some(SizeOption::Square(edge)) => Some(ImageSize::square(edge)),
                Some(SizeOption::HeightAndWidth([height, width])) => {
                    Some(ImageSize { height, width })
                }
                None => fixed.whole(),
            };
            let Some(size) = size else {
                bail!("`resize` needs a `size`, since the model takes images of any size");
            };
            self.geometry.scaling = match options.resize.unwrap_or(ResizeMode::Stretch) {
                ResizeMode::Stretch => Scaling::Stretch(size),
                ResizeMode::Crop => Scaling::Cover(size),
                ResizeMode::Letterbox => Scaling::Within(size),
            };
            self.geometry.canvas = Some(size);
            self.geometry.background = LETTERBOX_GREY;
        }
        if let Some(scale) = options.scale {
            self.scale = scale;
        }
        if let Some(mean) = options.mean {
            self.mean = mean.values();
        }
        if let Some(std) = options.std {
            self.std = std.values();
        }
        if let Some(channels) = options.channels {
            self.is_bgr = channels == ChannelOrder::Bgr;
        }
        ensure!(
            self.std.iter().all(|std| *std != 0.0),
            "`std` must not be zero"
        );
        ensure!(
            self.mean
                .iter()
                .all(|mean| *mean <= 1.001 * 255.0 * self.scale.abs()),
            "`mean` is above the brightest pixel; for pixels from 0 to 255, add `scale = 1`"
        );
        Ok(())
    }
}
