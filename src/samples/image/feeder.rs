//! Gives each input of a vision model its part of an image, in the model's layout.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::RgbImage;

use super::decode::read_image;
use super::preprocessor::read_preprocessor;
use super::settings::{ChannelOrder, FixedSize, ImageLayout, ImageOptions, ImageSettings};
use super::timm::read_timm_config;
use crate::onnx::DataType;
use crate::samples::array::Array;
use crate::samples::input::InputSpec;
use crate::samples::source::{SampleFiles, SideFile};

pub struct ImageFeeder<'a> {
    inputs: Vec<(&'a InputSpec, ImageRole)>,
    settings: ImageSettings,
    layout: ImageLayout,
    is_grey: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum ImageRole {
    Pixels,
    /// All ones, since a single image has no padding.
    Mask,
}

impl<'a> ImageFeeder<'a> {
    pub fn new(
        source: &SampleFiles,
        options: &ImageOptions,
        inputs: &'a [InputSpec],
    ) -> Result<Self> {
        let inputs = assign_roles(source, inputs)?;
        let pixel_input = inputs.iter().find(|(_, role)| *role == ImageRole::Pixels);
        let (input, _) = pixel_input.context("the model has no input for an image")?;

        let size = |from_end: usize| input.fixed_size_from_end(from_end);
        let is_channels = |from_end: usize| matches!(size(from_end), Some(1 | 3));
        let layout = match options.layout {
            Some(layout) => layout,
            None if is_channels(1) && !is_channels(3) => ImageLayout::Nhwc,
            None => ImageLayout::Nchw,
        };
        let [channels, height, width] = match layout {
            ImageLayout::Nchw => [3, 2, 1].map(size),
            ImageLayout::Nhwc => [1, 3, 2].map(size),
        };
        let fixed = FixedSize {
            height: height.map(|size| size as u32),
            width: width.map(|size| size as u32),
        };

        let mut settings = stated_settings(source, options)?.unwrap_or(ImageSettings::plain(fixed));
        // A model that takes whole numbers normalizes them itself.
        if !input.is_real() {
            settings.scale = 1.0;
            settings.mean = [if input.data_type() == DataType::Int8 {
                128.0
            } else {
                0.0
            }; 3];
            settings.std = [1.0; 3];
        }
        settings.override_with(options, fixed)?;
        let is_grey = match options.channels {
            Some(order) => order == ChannelOrder::Grey,
            None => channels == Some(1),
        };
        Ok(Self {
            inputs,
            settings,
            layout,
            is_grey,
        })
    }

    pub fn feed(&self, path: &Path) -> Result<Vec<Array>> {
        let image = self.settings.geometry.apply(read_image(path)?)?;
        let mut feeds = Vec::new();
        for (input, role) in &self.inputs {
            let array = match role {
                ImageRole::Pixels => self.pixels(&image, input),
                ImageRole::Mask => mask(&image, input),
            };
            ensure!(
                input.accepts_row(&array.shape),
                "it is prepared as {:?}, which does not fit the input {input}; check `size`, `channels` and `layout`",
                array.shape
            );
            feeds.push(array);
        }
        Ok(feeds)
    }

    fn pixels(&self, image: &RgbImage, input: &InputSpec) -> Array {
        let height = image.height() as usize;
        let width = image.width() as usize;
        let channels = if self.is_grey { 1 } else { 3 };
        let settings = &self.settings;
        let mut values = vec![0.0; channels * height * width];
        for (index, pixel) in image.pixels().enumerate() {
            let mut levels = pixel.0.map(f32::from);
            if self.is_grey {
                // The weights of BT.601, which PIL and OpenCV use.
                levels[0] = (0.299 * levels[0] + 0.587 * levels[1] + 0.114 * levels[2]).round();
            } else if settings.is_bgr {
                levels.reverse();
            }
            for (channel, level) in levels.iter().enumerate().take(channels) {
                let position = match self.layout {
                    ImageLayout::Nchw => channel * height * width + index,
                    ImageLayout::Nhwc => index * channels + channel,
                };
                values[position] =
                    (level * settings.scale - settings.mean[channel]) / settings.std[channel];
            }
        }
        let mut shape = match self.layout {
            ImageLayout::Nchw => vec![1, channels, height, width],
            ImageLayout::Nhwc => vec![1, height, width, channels],
        };
        if input.shape.len() == 3 {
            shape.remove(0);
        }
        Array::from_floats(shape, &values)
    }
}

/// Those of the preprocessor, or else of a timm model's config.
fn stated_settings(source: &SampleFiles, options: &ImageOptions) -> Result<Option<ImageSettings>> {
    let preprocessor = source.side_files.get(&SideFile::Preprocessor);
    let config = if options.are_complete() {
        None
    } else {
        source.side_files.get(&SideFile::ModelConfig)
    };
    let Some(file) = preprocessor.or(config) else {
        return Ok(None);
    };
    let settings = match read_timm_config(&file.path) {
        Ok(None) if preprocessor.is_some() => read_preprocessor(&file.path).map(Some),
        settings => settings,
    };
    settings.with_context(|| format!("cannot use {}", file.shown))
}

/// An exporter may have fixed the mask at a size of its own, which the model then scales.
fn mask(image: &RgbImage, input: &InputSpec) -> Array {
    let height = input.fixed_size(1).unwrap_or(image.height() as usize);
    let width = input.fixed_size(2).unwrap_or(image.width() as usize);
    Array::from_ints(vec![1, height, width], &vec![1; height * width])
}

/// Unless the recipe says which input takes the image, it is the first that could.
fn assign_roles<'a>(
    source: &SampleFiles,
    inputs: &'a [InputSpec],
) -> Result<Vec<(&'a InputSpec, ImageRole)>> {
    let is_named = |input: &InputSpec| matches!(source.role_of(input), "pixel_values" | "image");
    let mut needs_image = !inputs.iter().any(is_named);
    let mut roles = Vec::new();
    for input in inputs {
        let role = source.role_of(input);
        if is_named(input) {
            roles.push((input, ImageRole::Pixels));
        } else if role == "pixel_mask" {
            roles.push((input, ImageRole::Mask));
        } else if needs_image && (matches!(input.shape.len(), 3 | 4) || inputs.len() == 1) {
            needs_image = false;
            roles.push((input, ImageRole::Pixels));
        } else {
            bail!(
                "images cannot feed the input {input}; they give pixel_values and pixel_mask\n  \
                 `inputs = {{ INPUT = \"pixel_values\" }}` maps other names, `values = {{ INPUT = 1 }}` gives a constant, \
                 and a decoder needs `encoder = \"MODEL\"`"
            );
        }
    }
    Ok(roles)
}
