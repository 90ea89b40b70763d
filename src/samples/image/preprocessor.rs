//! Reads the `preprocessor_config.json` of a transformers image processor.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::imageops::FilterType;
use serde::Deserialize;
use serde_json::Value;

use super::geometry::{Centring, Geometry, ImageSize, Scaling};
use super::settings::{ImageSettings, PerChannel};
use crate::samples::json::read_json;

/// The processors for which a single number is the shortest edge. For the others it is a square.
const BY_SHORTEST_EDGE: [&str; 8] = [
    "Bit",
    "CLIP",
    "ChineseCLIP",
    "MobileNet",
    "MobileViT",
    "Detr",
    "Yolos",
    "ConditionalDetr",
];
/// Switches that change nothing for one image that is read as RGB.
const HARMLESS: [&str; 3] = [
    "do_convert_rgb",
    "do_convert_annotations",
    "do_reduce_labels",
];
/// Other keys that change the pixels, if they are true or have a value.
const UNSUPPORTED: [&str; 7] = [
    "keep_aspect_ratio",
    "size_divisor",
    "pad_size",
    "rescale_offset",
    "include_top",
    "image_grid_pinpoints",
    "max_pixels",
];
/// From this size on, ConvNeXt's processor stretches an image and does not crop it.
const CONVNEXT_STRETCH_EDGE: u32 = 384;

#[derive(Default, Deserialize)]
#[serde(default)]
struct ProcessorConfig {
    image_processor_type: Option<String>,
    feature_extractor_type: Option<String>,
    do_resize: Option<bool>,
    size: Option<ConfigSize>,
    max_size: Option<u32>,
    resample: Option<u32>,
    crop_pct: Option<f64>,
    do_center_crop: Option<bool>,
    crop_size: Option<ConfigSize>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f32>,
    do_normalize: Option<bool>,
    image_mean: Option<PerChannel>,
    image_std: Option<PerChannel>,
    do_flip_channel_order: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected a size in pixels")]
enum ConfigSize {
    Edge(u32),
    Pair([u32; 2]),
    Exact {
        height: u32,
        width: u32,
    },
    Shortest {
        shortest_edge: u32,
        longest_edge: Option<u32>,
    },
    Longest {
        longest_edge: u32,
    },
    Bounds {
        max_height: u32,
        max_width: u32,
    },
}

pub fn read_preprocessor(path: &Path) -> Result<ImageSettings> {
    let config: ProcessorConfig = read_json(path)?;
    ensure!(
        config.size.is_some()
            || config.image_mean.is_some()
            || config.image_processor_type.is_some(),
        "it describes no images: it has neither `size` nor `image_mean`"
    );
    config.refuse_unknown_steps()?;
    let mut settings = ImageSettings {
        geometry: config.geometry()?,
        scale: 1.0,
        mean: [0.0; 3],
        std: [1.0; 3],
        is_bgr: config
            .do_flip_channel_order
            .unwrap_or(config.kind().starts_with("MobileViT")),
    };
    if config.do_rescale != Some(false) {
        settings.scale = config.rescale_factor.unwrap_or(1.0 / 255.0);
    }
    if config.do_normalize.unwrap_or(config.image_mean.is_some()) {
        let missing = "it says `do_normalize`, but lacks `image_mean` or `image_std`";
        settings.mean = config.image_mean.context(missing)?.values();
        settings.std = config.image_std.context(missing)?.values();
    }
    // The processor flips the channels last.
    if settings.is_bgr {
        settings.mean.reverse();
        settings.std.reverse();
    }
    Ok(settings)
}

impl ProcessorConfig {
    fn kind(&self) -> &str {
        let kind = self
            .image_processor_type
            .as_ref()
            .or(self.feature_extractor_type.as_ref());
        kind.map_or("", String::as_str)
    }

    fn is_detector(&self) -> bool {
        self.kind().contains("Detr") || self.others.contains_key("format")
    }

    fn refuse_unknown_steps(&self) -> Result<()> {
        for (key, value) in &self.others {
            let is_on = !matches!(value, Value::Null | Value::Bool(false));
            // A detector pads only to the largest image of a batch.
            let is_harmless =
                HARMLESS.contains(&key.as_str()) || key == "do_pad" && self.is_detector();
            let changes_pixels =
                key.starts_with("do_") && !is_harmless || UNSUPPORTED.contains(&key.as_str());
            ensure!(
                !(is_on && changes_pixels),
                "qbuild cannot do what its `{key}` asks; give `size`, `resize`, `mean` and `std` in its place"
            );
        }
        Ok(())
    }

    fn geometry(&self) -> Result<Geometry> {
        let is_bicubic = ["Bit", "CLIP", "DeiT", "Beit", "Siglip"]
            .iter()
            .any(|name| self.kind().starts_with(name));
        // The numbers are PIL's.
        let filter = match self.resample {
            Some(0) => FilterType::Nearest,
            Some(1) => FilterType::Lanczos3,
            Some(3) => FilterType::CatmullRom,
            None if is_bicubic => FilterType::CatmullRom,
            Some(2) | None => FilterType::Triangle,
            Some(other) => bail!("qbuild has no filter for `resample` {other}; it has 0 to 3"),
        };
        let mut geometry = Geometry {
            scaling: Scaling::Keep,
            filter,
            canvas: None,
            centring: Centring::Down,
            background: 0,
        };
        if let Some(size) = self.crop_size
            && self.do_center_crop != Some(false)
        {
            let canvas = exact_size(size).context("its `crop_size` is no height and width")?;
            geometry.canvas = Some(canvas);
        }
        if self.do_resize == Some(false) {
            return Ok(geometry);
        }
        let Some(size) = self.size else {
            return Ok(geometry);
        };
        geometry.scaling = self.scaling(size);
        if let ConfigSize::Edge(edge)
        | ConfigSize::Shortest {
            shortest_edge: edge,
            ..
        } = size
            && let Some(share) = self.crop_share()
        {
            let is_stretched = edge >= CONVNEXT_STRETCH_EDGE && self.kind().starts_with("ConvNext");
            geometry.canvas = geometry.canvas.or(Some(ImageSize::square(edge)));
            geometry.scaling = if is_stretched {
                Scaling::Stretch(ImageSize::square(edge))
            } else {
                Scaling::ShortestEdge {
                    shortest: (f64::from(edge) / share) as u32,
                    longest: None,
                }
            };
        }
        Ok(geometry)
    }

    /// The part of the resized image's short edge that ConvNeXt's processor keeps.
    fn crop_share(&self) -> Option<f64> {
        match self.crop_pct {
            None if self.kind().starts_with("ConvNext") => Some(0.875),
            share => share,
        }
    }

    fn scaling(&self, size: ConfigSize) -> Scaling {
        let is_by_edge = self.max_size.is_some()
            || BY_SHORTEST_EDGE
                .iter()
                .any(|name| self.kind().starts_with(name));
        match size {
            ConfigSize::Edge(shortest) if is_by_edge => Scaling::ShortestEdge {
                shortest,
                longest: self.max_size,
            },
            ConfigSize::Edge(edge) => Scaling::Stretch(ImageSize::square(edge)),
            ConfigSize::Pair([height, width]) | ConfigSize::Exact { height, width } => {
                Scaling::Stretch(ImageSize { height, width })
            }
            ConfigSize::Shortest {
                shortest_edge,
                longest_edge,
            } => Scaling::ShortestEdge {
                shortest: shortest_edge,
                longest: longest_edge,
            },
            ConfigSize::Longest { longest_edge } => {
                Scaling::Within(ImageSize::square(longest_edge))
            }
            ConfigSize::Bounds {
                max_height,
                max_width,
            } => Scaling::Within(ImageSize {
                height: max_height,
                width: max_width,
            }),
        }
    }
}

fn exact_size(size: ConfigSize) -> Option<ImageSize> {
    match size {
        ConfigSize::Edge(edge) => Some(ImageSize::square(edge)),
        ConfigSize::Pair([height, width]) | ConfigSize::Exact { height, width } => {
            Some(ImageSize { height, width })
        }
        _ => None,
    }
}
