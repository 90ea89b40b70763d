//! Reads how a timm model's `config.json` prepares images.

use std::path::Path;

use anyhow::Result;
use image::imageops::FilterType;
use serde::Deserialize;
use serde_json::Value;

use super::geometry::{Centring, Geometry, ImageSize, Scaling};
use super::settings::{ImageSettings, PerChannel};
use crate::samples::json::read_json;

const DEFAULT_CROP_SHARE: f64 = 0.875;

#[derive(Deserialize)]
struct TimmConfig {
    /// Channels, height and width.
    input_size: [u32; 3],
    mean: PerChannel,
    std: PerChannel,
    interpolation: Option<String>,
    crop_pct: Option<f64>,
    crop_mode: Option<String>,
}

/// `None` if it is the config of another kind of model.
pub fn read_timm_config(path: &Path) -> Result<Option<ImageSettings>> {
    let file: Value = read_json(path)?;
    // Optimum's export moves these keys to the top.
    let keys = file.get("pretrained_cfg").unwrap_or(&file);
    if !keys["input_size"].is_array() || keys["mean"].is_null() {
        return Ok(None);
    }
    let config = TimmConfig::deserialize(keys)?;
    let [_, height, width] = config.input_size;
    let before_crop =
        |edge: u32| (f64::from(edge) / config.crop_pct.unwrap_or(DEFAULT_CROP_SHARE)) as u32;
    let resized = ImageSize {
        height: before_crop(height),
        width: before_crop(width),
    };
    let scaling = match config.crop_mode.as_deref() {
        Some("squash") => Scaling::Stretch(resized),
        Some("border") => Scaling::Within(resized),
        _ if height == width => Scaling::ShortestEdge {
            shortest: resized.height,
            longest: None,
        },
        _ => Scaling::Cover(resized),
    };
    let filter = match config.interpolation.as_deref() {
        Some("bicubic") => FilterType::CatmullRom,
        Some("lanczos") => FilterType::Lanczos3,
        Some("nearest") => FilterType::Nearest,
        _ => FilterType::Triangle,
    };
    let mean = config.mean.values();
    Ok(Some(ImageSettings {
        geometry: Geometry {
            scaling,
            filter,
            canvas: Some(ImageSize { height, width }),
            centring: Centring::ToEven,
            background: (255.0 * mean[1]).round() as u8,
        },
        scale: 1.0 / 255.0,
        mean,
        std: config.std.values(),
        is_bgr: false,
    }))
}
