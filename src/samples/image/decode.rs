//! From an image file to upright RGB pixels.

use std::io::Cursor;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};

/// The largest phone cameras take 108 million, unless they are told otherwise.
const MAX_PIXELS: u64 = 120_000_000;
const MAX_FILE_BYTES: u64 = 512 << 20;

const START_OF_SCAN: u8 = 0xda;
const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];

/// Alpha is dropped, as PIL drops it. The content tells the format, since downloads often have the wrong extension.
pub fn read_image(path: &Path) -> Result<RgbImage> {
    ensure!(
        fs_err::metadata(path)?.len() <= MAX_FILE_BYTES,
        "it passes the limit of 512 MiB"
    );
    let bytes = fs_err::read(path)?;
    let format = match image::guess_format(&bytes) {
        Ok(format @ (ImageFormat::Jpeg | ImageFormat::Png | ImageFormat::WebP)) => format,
        _ => bail!("it is no JPEG, PNG or WebP image"),
    };
    let reader = ImageReader::with_format(Cursor::new(&bytes), format);
    let mut decoder = reader.into_decoder().context("it is damaged")?;
    let (width, height) = decoder.dimensions();
    ensure!(
        (1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))),
        "it has {width} by {height} pixels, and the limit is 120 million"
    );
    // The decoder would paint what is missing grey.
    ensure!(
        format != ImageFormat::Jpeg || has_jpeg_end(&bytes),
        "it is cut short"
    );

    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut image = DynamicImage::from_decoder(decoder).context("it is damaged")?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// A thumbnail has an end of its own, so the search starts after the segments that come before the pixels.
fn has_jpeg_end(bytes: &[u8]) -> bool {
    let mut rest = &bytes[2..];
    while let [0xff, marker, high, low, ..] = *rest
        && marker != START_OF_SCAN
    {
        let is_fill_byte = marker == 0xff;
        let length = if is_fill_byte {
            1
        } else {
            2 + usize::from(u16::from_be_bytes([high, low]))
        };
        rest = rest.get(length..).unwrap_or_default();
    }
    rest.windows(2).any(|pair| pair == END_OF_IMAGE)
}
