//! numpy's `.npy` format, read one sample at a time.

use std::fmt;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use half::f16;

/// numpy's own limit.
const MAX_HEADER_BYTES: usize = 10_000;
const MAX_SAMPLE_BYTES: usize = 4 << 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Element {
    /// numpy's letter: `b`, `i`, `u` or `f`.
    kind: u8,
    pub size: usize,
    is_big_endian: bool,
}

#[derive(Clone, Debug)]
pub struct Header {
    /// numpy's name for a type that is not a number.
    pub element: Result<Element, String>,
    pub shape: Vec<usize>,
    pub is_fortran: bool,
}

/// Numbers in C order, still in the file's type.
pub struct Array {
    pub element: Element,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy)]
pub enum Number {
    Whole(i128),
    Real(f64),
}

impl Header {
    /// `length` is the size of the whole `.npy`.
    pub fn read(input: &mut impl Read, length: u64) -> Result<Self> {
        let mut start = [0; 8];
        input.read_exact(&mut start).context("it is cut short")?;
        ensure!(
            start.starts_with(b"\x93NUMPY") && matches!(start[6], 1..=3),
            "it is not in numpy's format"
        );
        let (mut size, size_bytes) = ([0; 4], if start[6] == 1 { 2 } else { 4 });
        input
            .read_exact(&mut size[..size_bytes])
            .context("it is cut short")?;
        let size = u32::from_le_bytes(size) as usize;
        ensure!(
            size <= MAX_HEADER_BYTES,
            "its header has {size} bytes, and the limit is {MAX_HEADER_BYTES}"
        );
        let mut text = vec![0; size];
        input.read_exact(&mut text).context("it is cut short")?;
        let header =
            Self::parse(&String::from_utf8_lossy(&text)).context("its header is damaged")?;
        if let Ok(element) = header.element {
            let fits = header.shape.iter().try_fold(element.size, |bytes, size| {
                bytes.checked_mul((*size).max(1))
            });
            fits.context("its shape overflows")?;
            let (needed, stored) = (
                header.shape.iter().product::<usize>() * element.size,
                length.saturating_sub((8 + size_bytes + size) as u64),
            );
            ensure!(
                needed as u64 == stored,
                "{header} takes {needed} bytes, but it has {stored}"
            );
        }
        Ok(header)
    }

    /// The header is a Python dict with three known keys.
    fn parse(text: &str) -> Option<Self> {
        let after = |key: &str| {
            Some(
                text.rsplit_once(key)?
                    .1
                    .trim_start_matches(['\'', '"'])
                    .trim_start()
                    .strip_prefix(':')?
                    .trim_start(),
            )
        };
        let (dims, _) = after("shape")?.strip_prefix('(')?.split_once(')')?;
        let dims = dims
            .split(',')
            .map(|size| size.trim().trim_end_matches('L'))
            .filter(|size| !size.is_empty());
        let element = match after("descr")?
            .strip_prefix(['\'', '"'])
            .and_then(|rest| rest.split(['\'', '"']).next())
        {
            Some(code) => Element::parse(code)
                .ok_or_else(|| code.trim_start_matches(['<', '>', '|', '=']).to_owned()),
            None => Err("record".to_owned()),
        };
        Some(Self {
            element,
            shape: dims.map(|size| size.parse().ok()).collect::<Option<_>>()?,
            is_fortran: after("fortran_order")?.starts_with("True"),
        })
    }

    pub fn numbers(&self) -> Result<Element> {
        match &self.element {
            Ok(element) => Ok(*element),
            Err(code) if code.starts_with('O') => {
                bail!(
                    "it holds pickled Python objects, which qbuild never loads; save numbers of one shape"
                )
            }
            Err(code) => bail!("it holds `{code}` values, not real numbers"),
        }
    }

    /// Reads `rows` of the first axis, or the whole array as one row if that is `None`.
    /// In C order `input` is at the first of these rows; in Fortran order it is at the start of the data.
    pub fn read_rows(
        &self,
        input: &mut impl Read,
        rows: Option<std::ops::Range<usize>>,
    ) -> Result<Vec<Array>> {
        let element = self.numbers()?;
        let (total, shape) = if rows.is_some() {
            (self.shape[0], &self.shape[1..])
        } else {
            (1, &self.shape[..])
        };
        let (rows, count) = (rows.unwrap_or(0..1), shape.iter().product::<usize>());
        ensure!(
            count * element.size <= MAX_SAMPLE_BYTES,
            "one sample of it passes the limit of 4 GiB"
        );
        // Buffers grow with what is really there, whatever the header claims.
        let mut take = |length: usize, bytes: &mut Vec<u8>| {
            bytes.clear();
            bytes.reserve(length.min(1 << 26));
            input.take(length as u64).read_to_end(bytes)?;
            ensure!(bytes.len() == length, "it is cut short");
            Ok(())
        };
        let mut arrays: Vec<Array> = rows
            .clone()
            .map(|_| Array {
                element,
                shape: shape.to_vec(),
                bytes: Vec::new(),
            })
            .collect();
        if !self.is_fortran || total == 1 {
            arrays
                .iter_mut()
                .try_for_each(|array| take(count * element.size, &mut array.bytes))?;
        } else if !arrays.is_empty() {
            let mut line = Vec::new();
            for _ in 0..count {
                take(total * element.size, &mut line)?;
                let items = line.chunks_exact(element.size).skip(rows.start);
                arrays
                    .iter_mut()
                    .zip(items)
                    .for_each(|(array, item)| array.bytes.extend_from_slice(item));
            }
        }
        if self.is_fortran {
            arrays.iter_mut().for_each(Array::reverse_axes);
        }
        Ok(arrays)
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.element {
            Ok(Element { kind: b'b', .. }) => f.write_str("bool")?,
            Ok(Element { kind, size, .. }) => write!(
                f,
                "{}{}",
                match kind {
                    b'i' => "int",
                    b'u' => "uint",
                    _ => "float",
                },
                size * 8
            )?,
            Err(code) => f.write_str(if code.starts_with('O') {
                "object"
            } else {
                code
            })?,
        }
        write!(f, "{:?}", self.shape)
    }
}

impl Element {
    fn parse(code: &str) -> Option<Self> {
        let [order @ (b'<' | b'>' | b'|' | b'='), kind, size] = *code.as_bytes() else {
            return None;
        };
        let is_known = matches!(
            (kind, size),
            (b'b', b'1') | (b'i' | b'u', b'1' | b'2' | b'4' | b'8') | (b'f', b'2' | b'4' | b'8')
        );
        is_known.then(|| Self {
            kind,
            size: usize::from(size - b'0'),
            is_big_endian: order == b'>',
        })
    }

    fn decode(self, item: &[u8]) -> Number {
        let push = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        let bits = if self.is_big_endian {
            item.iter().fold(0, push)
        } else {
            item.iter().rev().fold(0, push)
        };
        let unused = 64 - 8 * self.size;
        match (self.kind, self.size) {
            (b'f', 2) => Number::Real(f16::from_bits(bits as u16).into()),
            (b'f', 4) => Number::Real(f32::from_bits(bits as u32).into()),
            (b'f', _) => Number::Real(f64::from_bits(bits)),
            (b'i', _) => Number::Whole(((bits << unused) as i64 >> unused).into()),
            _ => Number::Whole(bits.into()),
        }
    }
}

impl Array {
    pub fn from_ints(shape: Vec<usize>, values: &[i64]) -> Self {
        let element = Element {
            kind: b'i',
            size: 8,
            is_big_endian: false,
        };
        Self {
            element,
            shape,
            bytes: values
                .iter()
                .flat_map(|value| value.to_le_bytes())
                .collect(),
        }
    }

    pub fn numbers(&self) -> impl Iterator<Item = Number> {
        self.bytes
            .chunks_exact(self.element.size)
            .map(|item| self.element.decode(item))
    }

    /// From Fortran order to C order.
    fn reverse_axes(&mut self) {
        let (size, mut bytes) = (self.element.size, vec![0; self.bytes.len()]);
        let strides: Vec<usize> = (0..self.shape.len())
            .map(|axis| self.shape[axis + 1..].iter().product())
            .collect();
        for (mut index, item) in self.bytes.chunks_exact(size).enumerate() {
            let mut position = 0;
            for (length, stride) in self.shape.iter().zip(&strides) {
                position += index % length * stride;
                index /= length;
            }
            bytes[position * size..][..size].copy_from_slice(item);
        }
        self.bytes = bytes;
    }
}

impl Number {
    pub fn real(self) -> f64 {
        match self {
            Self::Whole(number) => number as f64,
            Self::Real(number) => number,
        }
    }

    /// Drops any fraction, as numpy does. `None` if the number does not fit.
    pub fn whole<T: TryFrom<i128>>(self) -> Option<T> {
        match self {
            Self::Whole(number) => number.try_into().ok(),
            Self::Real(number) => (number as i128)
                .try_into()
                .ok()
                .filter(|_| number.is_finite()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Header;

    #[test]
    fn an_empty_fortran_array_is_not_walked() {
        let header =
            Header::parse("{'descr': '>i1', 'fortran_order': True, 'shape': (0, 60000, 60000), }")
                .unwrap();
        assert!(
            header
                .read_rows(&mut std::io::empty(), Some(0..0))
                .unwrap()
                .is_empty()
        );
    }
}
