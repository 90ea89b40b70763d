//! An array of numbers in any of numpy's real types, or of strings.

use std::fmt;

use anyhow::{Context, Result};
use half::f16;

use crate::onnx::DataType;

/// Items in C order, still in the file's type.
#[derive(Clone)]
pub struct Array {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dtype {
    kind: ItemKind,
    /// In bytes.
    pub size: usize,
    is_big_endian: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum ItemKind {
    Bool,
    Signed,
    Unsigned,
    Float,
    /// UTF-32, filled up with zeros.
    Unicode,
    /// Likewise bytes, which are taken for UTF-8.
    Bytes,
}

/// Holds a number of any `Dtype` exactly.
#[derive(Clone, Copy)]
pub enum Number {
    Whole(i128),
    Real(f64),
}

impl Array {
    pub fn from_ints(shape: Vec<usize>, values: &[i64]) -> Self {
        Self::from_numbers(ItemKind::Signed, shape, values)
    }

    pub fn from_floats(shape: Vec<usize>, values: &[f32]) -> Self {
        Self::from_numbers(ItemKind::Float, shape, values)
    }

    pub fn from_doubles(shape: Vec<usize>, values: &[f64]) -> Self {
        Self::from_numbers(ItemKind::Float, shape, values)
    }

    fn from_numbers<T: bytemuck::NoUninit>(
        kind: ItemKind,
        shape: Vec<usize>,
        values: &[T],
    ) -> Self {
        Self {
            dtype: Dtype::native(kind, size_of::<T>()),
            shape,
            bytes: bytemuck::cast_slice(values).to_vec(),
        }
    }

    pub fn from_strings(shape: Vec<usize>, strings: &[impl AsRef<str>]) -> Self {
        let lengths = strings.iter().map(|text| text.as_ref().chars().count());
        let size = 4 * lengths.max().unwrap_or(0).max(1);
        let mut bytes = Vec::new();
        for (index, text) in strings.iter().enumerate() {
            let letters = text.as_ref().chars();
            bytes.extend(letters.flat_map(|letter| u32::from(letter).to_ne_bytes()));
            bytes.resize((index + 1) * size, 0);
        }
        Self {
            dtype: Dtype::native(ItemKind::Unicode, size),
            shape,
            bytes,
        }
    }

    /// The array must not hold strings.
    pub fn numbers(&self) -> impl ExactSizeIterator<Item = Number> {
        self.items().map(|item| self.dtype.decode(item))
    }

    pub fn reals(&self) -> Vec<f64> {
        self.numbers().map(Number::real).collect()
    }

    /// The array must hold strings.
    pub fn strings(&self) -> Result<Vec<String>> {
        let mut strings = Vec::new();
        for item in self.items() {
            let text: Option<String> = if self.dtype.kind == ItemKind::Unicode {
                let codes = item
                    .chunks_exact(4)
                    .map(|code| self.dtype.bits_of(code) as u32);
                codes.map(char::from_u32).collect()
            } else {
                String::from_utf8(item.to_vec()).ok()
            };
            let text = text.context("one of its strings is not Unicode text")?;
            strings.push(text.trim_end_matches('\0').to_owned());
        }
        Ok(strings)
    }

    fn items(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.bytes.chunks_exact(self.dtype.size)
    }

    /// Reorders bytes in which the first axis varies fastest, so that the last one does.
    pub(super) fn fortran_to_c_order(&mut self) {
        let size = self.dtype.size;
        let c_strides: Vec<usize> = (0..self.shape.len())
            .map(|axis| self.shape[axis + 1..].iter().product())
            .collect();
        let mut reordered = vec![0; self.bytes.len()];
        for (fortran_index, item) in self.bytes.chunks_exact(size).enumerate() {
            let mut rest = fortran_index;
            let mut c_index = 0;
            for (length, stride) in self.shape.iter().zip(&c_strides) {
                c_index += rest % length * stride;
                rest /= length;
            }
            reordered[c_index * size..][..size].copy_from_slice(item);
        }
        self.bytes = reordered;
    }
}

impl Dtype {
    fn native(kind: ItemKind, size: usize) -> Self {
        Self {
            kind,
            size,
            is_big_endian: cfg!(target_endian = "big"),
        }
    }

    /// From numpy's code, such as `<f4`. `None` for anything but strings and real numbers of up to 64 bits.
    pub(super) fn parse(code: &str) -> Option<Self> {
        let [order @ (b'<' | b'>' | b'|' | b'='), letter, ..] = *code.as_bytes() else {
            return None;
        };
        let length = code.get(2..)?.parse::<u32>().ok()? as usize;
        let (kind, size) = match (letter, length) {
            (b'b', 1) => (ItemKind::Bool, length),
            (b'i', 1 | 2 | 4 | 8) => (ItemKind::Signed, length),
            (b'u', 1 | 2 | 4 | 8) => (ItemKind::Unsigned, length),
            (b'f', 2 | 4 | 8) => (ItemKind::Float, length),
            (b'U', 1..) => (ItemKind::Unicode, length.checked_mul(4)?),
            (b'S', 1..) => (ItemKind::Bytes, length),
            _ => return None,
        };
        Some(Self {
            kind,
            size,
            is_big_endian: order == b'>',
        })
    }

    /// The opposite of `parse`.
    pub(super) fn code(self) -> String {
        let order = if self.is_big_endian { '>' } else { '<' };
        let (letter, length) = match self.kind {
            ItemKind::Bool => ('b', 1),
            ItemKind::Signed => ('i', self.size),
            ItemKind::Unsigned => ('u', self.size),
            ItemKind::Float => ('f', self.size),
            ItemKind::Unicode => ('U', self.size / 4),
            ItemKind::Bytes => ('S', self.size),
        };
        format!("{order}{letter}{length}")
    }

    /// `None` for a type that numpy lacks, and for strings.
    pub fn of(element: DataType) -> Option<Self> {
        use DataType::*;
        let kind = match element {
            Bool => ItemKind::Bool,
            Int8 | Int16 | Int32 | Int64 => ItemKind::Signed,
            Uint8 | Uint16 | Uint32 | Uint64 => ItemKind::Unsigned,
            Float16 | Float | Double => ItemKind::Float,
            _ => return None,
        };
        Some(Self::native(kind, element.bits()? as usize / 8))
    }

    pub fn is_string(self) -> bool {
        matches!(self.kind, ItemKind::Unicode | ItemKind::Bytes)
    }

    fn bits_of(self, item: &[u8]) -> u64 {
        let append = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        if self.is_big_endian {
            item.iter().fold(0, append)
        } else {
            item.iter().rev().fold(0, append)
        }
    }

    fn decode(self, item: &[u8]) -> Number {
        let bits = self.bits_of(item);
        match (self.kind, self.size) {
            (ItemKind::Float, 2) => Number::Real(f16::from_bits(bits as u16).into()),
            (ItemKind::Float, 4) => Number::Real(f32::from_bits(bits as u32).into()),
            (ItemKind::Float, _) => Number::Real(f64::from_bits(bits)),
            (ItemKind::Signed, _) => {
                // Shifting up and back down extends the sign.
                let unused = 64 - 8 * self.size;
                Number::Whole(((bits << unused) as i64 >> unused).into())
            }
            (ItemKind::Bool | ItemKind::Unsigned, _) => Number::Whole(bits.into()),
            (ItemKind::Unicode | ItemKind::Bytes, _) => Number::Real(f64::NAN),
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = 8 * self.size;
        match self.kind {
            ItemKind::Bool => write!(f, "bool"),
            ItemKind::Signed => write!(f, "int{bits}"),
            ItemKind::Unsigned => write!(f, "uint{bits}"),
            ItemKind::Float => write!(f, "float{bits}"),
            ItemKind::Unicode | ItemKind::Bytes => write!(f, "string"),
        }
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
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
            Self::Real(number) if number.is_finite() => (number as i128).try_into().ok(),
            Self::Real(_) => None,
        }
    }
}
