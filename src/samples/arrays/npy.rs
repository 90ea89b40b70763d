//! numpy's `.npy` format, read one sample at a time.

use std::fmt;
use std::io::Read;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use crate::samples::array::{Array, Dtype};

/// numpy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;
const MAX_SAMPLE_BYTES: usize = 4 << 30;
const CUT_SHORT: &str = "it is cut short";
const QUOTES: [char; 2] = ['\'', '"'];

#[derive(Clone, Debug)]
pub struct Header {
    contents: NpyContents,
    pub shape: Vec<usize>,
    pub is_fortran: bool,
}

#[derive(Clone, Debug)]
enum NpyContents {
    Items(Dtype),
    PythonObjects,
    /// With numpy's name for the type.
    Other(String),
}

impl Header {
    /// Leaves `input` at the start of the data. `length` is the size of the whole `.npy`.
    pub fn read(input: &mut impl Read, length: u64) -> Result<Self> {
        // The file starts with six fixed bytes, a version of two, and the size of the header's text.
        let mut start = [0; 8];
        input.read_exact(&mut start).context(CUT_SHORT)?;
        let major_version = start[6];
        ensure!(
            start.starts_with(b"\x93NUMPY") && matches!(major_version, 1..=3),
            "it is not in numpy's format"
        );
        let size_bytes = if major_version == 1 { 2 } else { 4 };
        let mut size = [0; 4];
        input
            .read_exact(&mut size[..size_bytes])
            .context(CUT_SHORT)?;
        let size = u32::from_le_bytes(size) as usize;
        ensure!(
            size <= MAX_HEADER_BYTES,
            "its header has {size} bytes, and the limit is {MAX_HEADER_BYTES}"
        );

        let mut text = vec![0; size];
        input.read_exact(&mut text).context(CUT_SHORT)?;
        let header =
            Self::parse(&String::from_utf8_lossy(&text)).context("its header is damaged")?;
        let data_start = start.len() + size_bytes + size;
        header.check_size(length.saturating_sub(data_start as u64))?;
        Ok(header)
    }

    /// The text is a Python dict with three known keys.
    fn parse(text: &str) -> Option<Self> {
        Some(Self {
            contents: parse_contents(text_after_key(text, "descr")?),
            shape: parse_shape(text_after_key(text, "shape")?)?,
            is_fortran: text_after_key(text, "fortran_order")?.starts_with("True"),
        })
    }

    fn check_size(&self, stored: u64) -> Result<()> {
        let NpyContents::Items(dtype) = self.contents else {
            return Ok(());
        };
        // Empty axes count as one here, so that no product of some of the axes can overflow later.
        let mut bound = dtype.size;
        for size in &self.shape {
            bound = bound
                .checked_mul((*size).max(1))
                .context("its shape overflows")?;
        }
        let needed = self.shape.iter().product::<usize>() * dtype.size;
        ensure!(
            needed as u64 == stored,
            "{self} takes {needed} bytes, but it has {stored}"
        );
        Ok(())
    }

    /// Fails unless the array holds real numbers or strings.
    pub fn dtype(&self) -> Result<Dtype> {
        match &self.contents {
            NpyContents::Items(dtype) => Ok(*dtype),
            NpyContents::PythonObjects => bail!(
                "it holds pickled Python objects, which qbuild never loads; save numbers of one shape, or strings after `.astype(str)`"
            ),
            NpyContents::Other(code) => bail!("it holds `{code}` values, not real numbers"),
        }
    }

    /// Reads `rows` of the first axis, or the whole array as one row if that is `None`.
    ///
    /// In C order `input` is at the first of these rows; in Fortran order it is at the start of the
    /// data.
    pub fn read_rows(
        &self,
        input: &mut impl Read,
        rows: Option<Range<usize>>,
    ) -> Result<Vec<Array>> {
        let dtype = self.dtype()?;
        let (all_rows, row_shape) = match rows {
            Some(_) => (self.shape[0], &self.shape[1..]),
            None => (1, &self.shape[..]),
        };
        let rows = rows.unwrap_or(0..1);
        let row_length: usize = row_shape.iter().product();
        ensure!(
            row_length * dtype.size <= MAX_SAMPLE_BYTES,
            "one sample of it passes the limit of 4 GiB"
        );

        let mut arrays = Vec::new();
        arrays.resize_with(rows.len(), || Array {
            dtype,
            shape: row_shape.to_vec(),
            bytes: Vec::new(),
        });
        if !self.is_fortran || all_rows == 1 {
            for array in &mut arrays {
                read_exactly(input, row_length * dtype.size, &mut array.bytes)?;
            }
        } else if !arrays.is_empty() {
            // The first axis varies fastest, so each stretch of the file has one number of every row.
            let mut stretch = Vec::new();
            for _ in 0..row_length {
                read_exactly(input, all_rows * dtype.size, &mut stretch)?;
                let items = stretch.chunks_exact(dtype.size).skip(rows.start);
                for (array, item) in arrays.iter_mut().zip(items) {
                    array.bytes.extend_from_slice(item);
                }
            }
        }
        if self.is_fortran {
            for array in &mut arrays {
                array.fortran_to_c_order();
            }
        }
        Ok(arrays)
    }
}

/// Replaces what `bytes` holds. It grows with what is really there, whatever a header claims.
fn read_exactly(input: &mut impl Read, length: usize, bytes: &mut Vec<u8>) -> Result<()> {
    bytes.clear();
    bytes.reserve(length.min(1 << 26));
    input.take(length as u64).read_to_end(bytes)?;
    ensure!(bytes.len() == length, CUT_SHORT);
    Ok(())
}

/// The rest of a dict's text, from the value of `key` on.
fn text_after_key<'a>(dict: &'a str, key: &str) -> Option<&'a str> {
    let (_, rest) = dict.rsplit_once(key)?;
    let rest = rest.trim_start_matches(QUOTES).trim_start();
    Some(rest.strip_prefix(':')?.trim_start())
}

fn parse_shape(text: &str) -> Option<Vec<usize>> {
    let (sizes, _) = text.strip_prefix('(')?.split_once(')')?;
    // Python 2 wrote an `L` after long integers.
    sizes
        .split(',')
        .map(|size| size.trim().trim_end_matches('L'))
        .filter(|size| !size.is_empty())
        .map(|size| size.parse().ok())
        .collect()
}

fn parse_contents(text: &str) -> NpyContents {
    // Only a record's type is not a string.
    let Some(rest) = text.strip_prefix(QUOTES) else {
        return NpyContents::Other("record".to_owned());
    };
    let code = rest.split(QUOTES).next().unwrap_or_default();
    if let Some(dtype) = Dtype::parse(code) {
        return NpyContents::Items(dtype);
    }
    let name = code.trim_start_matches(['<', '>', '|', '=']);
    if name.starts_with('O') {
        NpyContents::PythonObjects
    } else {
        NpyContents::Other(name.to_owned())
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.contents {
            NpyContents::Items(dtype) => write!(f, "{dtype}")?,
            NpyContents::PythonObjects => f.write_str("object")?,
            NpyContents::Other(code) => f.write_str(code)?,
        }
        write!(f, "{:?}", self.shape)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn npy(code: &str, is_fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
        let order = if is_fortran { "True" } else { "False" };
        let text = format!("{{'descr': '{code}', 'fortran_order': {order}, 'shape': {shape}, }}");
        let size = (text.len() as u16).to_le_bytes();
        [b"\x93NUMPY\x01\x00", &size[..], text.as_bytes(), data].concat()
    }

    fn read(mut file: &[u8], rows: Option<Range<usize>>) -> Result<Vec<Vec<f64>>> {
        let length = file.len() as u64;
        let arrays = Header::read(&mut file, length)?.read_rows(&mut file, rows)?;
        Ok(arrays.iter().map(Array::reals).collect())
    }

    #[test]
    fn each_type_and_byte_order_is_decoded() {
        let cases: [(&str, &[u8], f64); 6] = [
            ("|b1", &[1], 1.0),
            ("<i2", &[0xfe, 0xff], -2.0),
            (">u2", &[0xff, 0xfe], 65534.0),
            ("<f2", &[0x00, 0xbc], -1.0),
            (">f4", &1.5f32.to_be_bytes(), 1.5),
            ("<f8", &0.1f64.to_le_bytes(), 0.1),
        ];
        for (code, data, value) in cases {
            assert_eq!(
                read(&npy(code, false, "()", data), None).unwrap(),
                [[value]]
            );
        }
    }

    #[test]
    fn fortran_order_gives_the_rows_of_c_order() {
        let file = npy("|u1", true, "(2, 2, 2)", &[0, 4, 2, 6, 1, 5, 3, 7]);
        assert_eq!(read(&file, Some(1..2)).unwrap(), [[4.0, 5.0, 6.0, 7.0]]);
        let all: Vec<f64> = (0..8).map(f64::from).collect();
        assert_eq!(read(&file, None).unwrap(), [all]);
    }

    #[test]
    fn an_empty_fortran_array_is_not_walked() {
        let file = npy(">i1", true, "(0, 60000, 60000)", &[]);
        assert!(read(&file, Some(0..0)).unwrap().is_empty());
    }

    #[test]
    fn bad_files_are_explained() {
        let huge = "(0, 4294967296, 4294967296)";
        for (file, complaint) in [
            (b"\x93NUM".to_vec(), "it is cut short"),
            (b"PK\x03\x04 and so on".to_vec(), "not in numpy's format"),
            (npy("<f4", false, "(-1,)", &[]), "its header is damaged"),
            (npy("<f4", false, huge, &[]), "its shape overflows"),
            (npy("<f4", false, "(2,)", &[0]), "float32[2] takes 8 bytes"),
            (npy("|O", false, "(2,)", &[]), "pickled Python objects"),
            (npy("<c8", false, "(2,)", &[]), "`c8` values"),
        ] {
            let error = read(&file, None).unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
