//! An array of numbers, in any of numpy's real types.

use std::fmt;

use half::f16;

/// Numbers in C order, still in the file's type.
pub struct Array {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dtype {
    kind: NumberKind,
    /// In bytes.
    pub size: usize,
    is_big_endian: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum NumberKind {
    Bool,
    Signed,
    Unsigned,
    Float,
}

/// Holds a value of any `Dtype` exactly.
#[derive(Clone, Copy)]
pub enum Number {
    Whole(i128),
    Real(f64),
}

impl Array {
    pub fn from_ints(shape: Vec<usize>, values: &[i64]) -> Self {
        let dtype = Dtype {
            kind: NumberKind::Signed,
            size: 8,
            is_big_endian: false,
        };
        let bytes = values.iter().flat_map(|value| value.to_le_bytes());
        Self {
            dtype,
            shape,
            bytes: bytes.collect(),
        }
    }

    pub fn numbers(&self) -> impl ExactSizeIterator<Item = Number> {
        self.bytes
            .chunks_exact(self.dtype.size)
            .map(|item| self.dtype.decode(item))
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
    /// From numpy's code, such as `<f4`. `None` for anything but real numbers of up to 64 bits.
    pub(super) fn parse(code: &str) -> Option<Self> {
        let [order @ (b'<' | b'>' | b'|' | b'='), letter, digit] = *code.as_bytes() else {
            return None;
        };
        let kind = match (letter, digit) {
            (b'b', b'1') => NumberKind::Bool,
            (b'i', b'1' | b'2' | b'4' | b'8') => NumberKind::Signed,
            (b'u', b'1' | b'2' | b'4' | b'8') => NumberKind::Unsigned,
            (b'f', b'2' | b'4' | b'8') => NumberKind::Float,
            _ => return None,
        };
        Some(Self {
            kind,
            size: usize::from(digit - b'0'),
            is_big_endian: order == b'>',
        })
    }

    fn decode(self, item: &[u8]) -> Number {
        let append = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        let bits = if self.is_big_endian {
            item.iter().fold(0, append)
        } else {
            item.iter().rev().fold(0, append)
        };
        match (self.kind, self.size) {
            (NumberKind::Float, 2) => Number::Real(f16::from_bits(bits as u16).into()),
            (NumberKind::Float, 4) => Number::Real(f32::from_bits(bits as u32).into()),
            (NumberKind::Float, _) => Number::Real(f64::from_bits(bits)),
            (NumberKind::Signed, _) => {
                // Shifting up and back down extends the sign.
                let unused = 64 - 8 * self.size;
                Number::Whole(((bits << unused) as i64 >> unused).into())
            }
            (NumberKind::Bool | NumberKind::Unsigned, _) => Number::Whole(bits.into()),
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = 8 * self.size;
        match self.kind {
            NumberKind::Bool => write!(f, "bool"),
            NumberKind::Signed => write!(f, "int{bits}"),
            NumberKind::Unsigned => write!(f, "uint{bits}"),
            NumberKind::Float => write!(f, "float{bits}"),
        }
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
