//! Resizing, cropping and padding, with the rounding of transformers' image processors.

use anyhow::{Result, ensure};
use image::imageops::{self, FilterType};
use image::{Rgb, RgbImage};

/// Of an image after any step. A thin strip can grow a great deal when its short edge is scaled.
const MAX_PIXELS: u64 = 120_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageSize {
    pub height: u32,
    pub width: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    Keep,
    Stretch(ImageSize),
    /// All below keep the proportions.
    ShortestEdge {
        shortest: u32,
        longest: Option<u32>,
    },
    /// As large as fits into this size.
    Within(ImageSize),
    /// As small as covers this size.
    Cover(ImageSize),
    Height(u32),
}

#[derive(Clone)]
pub struct Geometry {
    pub scaling: Scaling,
    pub filter: FilterType,
    /// The image is then centred on a canvas of this size, which crops or pads it.
    pub canvas: Option<ImageSize>,
    pub centring: Centring,
    /// The canvas's shade of grey.
    pub background: u8,
}

/// How an offset of half a pixel is rounded.
#[derive(Clone, Copy)]
pub enum Centring {
    /// As transformers does.
    Down,
    /// As torchvision does.
    ToEven,
}

impl ImageSize {
    pub fn square(edge: u32) -> Self {
        Self {
            height: edge,
            width: edge,
        }
    }

    fn checked(self) -> Result<Self> {
        let Self { height, width } = self;
        ensure!(
            (1..=MAX_PIXELS).contains(&(u64::from(height) * u64::from(width))),
            "it would be resized to {width} by {height} pixels, and the limit is 1 to 120 million"
        );
        Ok(self)
    }
}

impl Geometry {
    pub fn apply(&self, mut image: RgbImage) -> Result<RgbImage> {
        let original = ImageSize {
            height: image.height(),
            width: image.width(),
        };
        let size = self.scaling.size_for(original).checked()?;
        if size != original {
            // The height changes first.
            let halfway = ImageSize {
                width: original.width,
                ..size
            };
            halfway.checked()?;
            image = imageops::resize(&image, size.width, size.height, self.filter);
        }
        let Some(canvas) = self.canvas else {
            return Ok(image);
        };
        let canvas = canvas.checked()?;
        let offset = |inner: u32, outer: u32| {
            let margin = (f64::from(inner) - f64::from(outer)) / 2.0;
            match self.centring {
                Centring::Down => -margin.floor() as i64,
                Centring::ToEven => -margin.round_ties_even() as i64,
            }
        };
        let mut centred =
            RgbImage::from_pixel(canvas.width, canvas.height, Rgb([self.background; 3]));
        let left = offset(size.width, canvas.width);
        let top = offset(size.height, canvas.height);
        imageops::replace(&mut centred, &image, left, top);
        Ok(centred)
    }
}

impl Scaling {
    fn size_for(self, original: ImageSize) -> ImageSize {
        let height = f64::from(original.height);
        let width = f64::from(original.width);
        let scaled = |factor: f64| ImageSize {
            height: (height * factor).round().max(1.0) as u32,
            width: (width * factor).round().max(1.0) as u32,
        };
        match self {
            Self::Keep => original,
            Self::Stretch(size) => size,
            Self::ShortestEdge { shortest, longest } => {
                by_shortest_edge(original, shortest, longest)
            }
            Self::Within(size) => scaled(f64::min(
                f64::from(size.height) / height,
                f64::from(size.width) / width,
            )),
            Self::Cover(size) => scaled(f64::max(
                f64::from(size.height) / height,
                f64::from(size.width) / width,
            )),
            Self::Height(wanted) => scaled(f64::from(wanted) / height),
        }
    }
}

fn by_shortest_edge(original: ImageSize, shortest: u32, longest: Option<u32>) -> ImageSize {
    let short = f64::from(original.height.min(original.width));
    let long = f64::from(original.height.max(original.width));
    let mut exact_short = f64::from(shortest);
    if let Some(longest) = longest.map(f64::from)
        && long / short * exact_short > longest
    {
        exact_short = longest * short / long;
    }
    let new_short = exact_short.round_ties_even();
    if new_short == short {
        return original;
    }
    let new_short = new_short.max(1.0) as u32;
    let new_long = (exact_short * long / short) as u32;
    if original.width < original.height {
        ImageSize {
            height: new_long,
            width: new_short,
        }
    } else {
        ImageSize {
            height: new_short,
            width: new_long,
        }
    }
}
