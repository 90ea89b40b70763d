//! Element types, sizes and small values of tensors.

use std::mem::take;

use anyhow::{Result, bail, ensure};
use half::{bf16, f16};

use super::proto::{DataType, TensorProto};

impl DataType {
    /// `None` for strings, which have no raw form.
    pub fn bits(self) -> Option<u64> {
        use DataType::*;
        Some(match self {
            Undefined | String => return None,
            Uint2 | Int2 => 2,
            Uint4 | Int4 | Float4e2m1 => 4,
            Float6e2m3 | Float6e3m2 => 6,
            Uint8 | Int8 | Bool | Float8e4m3fn | Float8e4m3fnuz | Float8e5m2 | Float8e5m2fnuz
            | Float8e8m0 => 8,
            Uint16 | Int16 | Float16 | Bfloat16 => 16,
            Float | Int32 | Uint32 => 32,
            Int64 | Uint64 | Double | Complex64 => 64,
            Complex128 => 128,
        })
    }

    /// As numpy spells it.
    pub fn label(self) -> String {
        match self {
            Self::Float => "float32".to_owned(),
            Self::Double => "float64".to_owned(),
            other => other.as_str_name().to_lowercase(),
        }
    }

    /// Whether float32 holds every value of this floating-point type.
    pub fn widens_to_float(self) -> bool {
        matches!(self, Self::Float | Self::Float16 | Self::Bfloat16)
    }

    pub fn is_integer(self) -> bool {
        use DataType::*;
        matches!(
            self,
            Uint8 | Int8 | Uint16 | Int16 | Uint32 | Int32 | Uint64 | Int64
        )
    }

    /// The raw form of `values` in this type, which is boolean or an integer of whole bytes.
    pub fn encode_integers(self, values: &[i64]) -> Vec<u8> {
        let width = self.bits().unwrap_or(8) as usize / 8;
        let bytes = values.iter().map(|value| value.to_le_bytes());
        bytes
            .flat_map(|bytes| bytes.into_iter().take(width))
            .collect()
    }

    /// The raw form of `values` in this type, which widens to float.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        match self {
            Self::Float16 => values
                .iter()
                .flat_map(|value| f16::from_f32(*value).to_le_bytes())
                .collect(),
            Self::Bfloat16 => values
                .iter()
                .flat_map(|value| bf16::from_f32(*value).to_le_bytes())
                .collect(),
            _ => values
                .iter()
                .flat_map(|value| value.to_le_bytes())
                .collect(),
        }
    }
}

impl TensorProto {
    /// A tensor with a type and a shape, and no bytes yet.
    pub fn outline(element: DataType, dims: &[usize]) -> Self {
        Self {
            dims: dims.iter().map(|size| *size as i64).collect(),
            data_type: Some(element.into()),
            ..Self::default()
        }
    }

    pub fn inline(element: DataType, dims: &[usize], bytes: Vec<u8>) -> Self {
        Self {
            raw_data: Some(bytes),
            ..Self::outline(element, dims)
        }
    }

    pub fn scalar(element: DataType, value: f32) -> Self {
        Self::inline(element, &[], element.encode(&[value]))
    }

    pub fn from_floats(values: &[f32]) -> Self {
        Self::inline(
            DataType::Float,
            &[values.len()],
            DataType::Float.encode(values),
        )
    }

    pub fn from_ints(values: &[i64]) -> Self {
        Self::from_integers(DataType::Int64, &[values.len()], values)
    }

    /// Of an integer type of whole bytes, or of booleans. The type must hold the values.
    pub fn from_integers(element: DataType, dims: &[usize], values: &[i64]) -> Self {
        Self::inline(element, dims, element.encode_integers(values))
    }

    /// The same values under other dimensions.
    pub fn reshaped(&self, dims: &[usize]) -> Self {
        Self {
            dims: dims.iter().map(|size| *size as i64).collect(),
            ..self.clone()
        }
    }

    /// An int64 scalar.
    pub fn from_int(value: i64) -> Self {
        Self::inline(DataType::Int64, &[], value.to_le_bytes().into())
    }

    pub fn element(&self) -> DataType {
        DataType::try_from(self.data_type()).unwrap_or(DataType::Undefined)
    }

    /// Reading has checked that dimensions are not negative and that their product fits.
    pub fn shape(&self) -> Vec<usize> {
        self.dims.iter().map(|size| *size as usize).collect()
    }

    pub fn element_count(&self) -> usize {
        self.dims.iter().map(|size| *size as usize).product()
    }

    pub fn byte_length(&self) -> u64 {
        (self.element_count() as u64 * self.element().bits().unwrap_or(0)).div_ceil(8)
    }

    /// The values of a small float or integer tensor.
    pub fn small_values(&self) -> Option<Vec<f32>> {
        let bytes = self.raw_data.as_deref()?;
        Some(match self.element() {
            DataType::Float => decode_each(bytes, f32::from_le_bytes),
            DataType::Double => decode_each(bytes, |raw| f64::from_le_bytes(raw) as f32),
            DataType::Int32 => decode_each(bytes, |raw| i32::from_le_bytes(raw) as f32),
            DataType::Int64 => decode_each(bytes, |raw| i64::from_le_bytes(raw) as f32),
            _ => return None,
        })
    }

    /// The exact values of an integer or boolean tensor whose bytes are in the graph.
    pub fn small_ints(&self) -> Option<Vec<i64>> {
        use DataType::*;
        let bytes = self.raw_data.as_deref()?;
        if bytes.len() as u64 != self.checked_byte_length().ok()?? {
            return None;
        }
        let count = self.element_count();
        Some(match self.element() {
            Bool => decode_each(bytes, |[byte]| (byte != 0).into()),
            Int8 => decode_each(bytes, |raw| i8::from_le_bytes(raw).into()),
            Uint8 => decode_each(bytes, |raw| u8::from_le_bytes(raw).into()),
            Int16 => decode_each(bytes, |raw| i16::from_le_bytes(raw).into()),
            Uint16 => decode_each(bytes, |raw| u16::from_le_bytes(raw).into()),
            Int32 => decode_each(bytes, |raw| i32::from_le_bytes(raw).into()),
            Uint32 => decode_each(bytes, |raw| u32::from_le_bytes(raw).into()),
            Int64 => decode_each(bytes, i64::from_le_bytes),
            Uint64 => {
                let values = decode_each(bytes, i64::from_le_bytes);
                // What reads as negative is too large for an i64.
                if values.iter().any(|value| *value < 0) {
                    return None;
                }
                values
            }
            Int4 => unpack(bytes, count, 4, true),
            Uint4 => unpack(bytes, count, 4, false),
            Int2 => unpack(bytes, count, 2, true),
            Uint2 => unpack(bytes, count, 2, false),
            _ => return None,
        })
    }

    /// The bytes that the type and dimensions call for, or `None` for strings.
    pub(super) fn checked_byte_length(&self) -> Result<Option<u64>> {
        ensure!(
            self.segment.is_none(),
            "it is a segment of a larger tensor, which no runtime reads"
        );
        ensure!(
            self.element() != DataType::Undefined,
            "its element type {} is unknown",
            self.data_type()
        );
        ensure!(
            self.has_valid_dims(),
            "its dimensions {:?} are negative or overflow",
            self.dims
        );
        Ok(self.element().bits().map(|_| self.byte_length()))
    }

    /// Whether the tensor's size in bits fits 64 bits even at the widest type. An axis of size zero counts as one,
    /// so that any partial product of the dimensions fits too.
    fn has_valid_dims(&self) -> bool {
        let mut bits: u64 = 128;
        for size in &self.dims {
            match bits.checked_mul(size.unsigned_abs().max(1)) {
                Some(product) if *size >= 0 => bits = product,
                _ => return false,
            }
        }
        true
    }

    /// Empties the typed data fields, and returns what they held in raw form.
    pub(super) fn take_typed_data(&mut self) -> Result<Vec<u8>> {
        let bits = self.element().bits().unwrap_or(8) as usize;
        if bits == 6 && !self.int32_data.is_empty() {
            bail!("it holds 6-bit floats in int32_data; save it as raw_data");
        }
        let mut bytes = Vec::new();
        for value in take(&mut self.float_data) {
            bytes.extend(value.to_le_bytes());
        }
        for value in take(&mut self.double_data) {
            bytes.extend(value.to_le_bytes());
        }
        for value in take(&mut self.int64_data) {
            bytes.extend(value.to_le_bytes());
        }
        // Narrower types take the low bytes of each entry, and those below eight bits are packed already.
        let width = bits.div_ceil(8).min(8);
        for value in take(&mut self.int32_data) {
            bytes.extend(&i64::from(value).to_le_bytes()[..width]);
        }
        for value in take(&mut self.uint64_data) {
            bytes.extend(&value.to_le_bytes()[..width]);
        }
        Ok(bytes)
    }
}

fn decode_each<const WIDTH: usize, T>(bytes: &[u8], decode: impl Fn([u8; WIDTH]) -> T) -> Vec<T> {
    bytes.as_chunks().0.iter().map(|raw| decode(*raw)).collect()
}

/// Integers narrower than a byte, of which the first lies in the lowest bits.
fn unpack(bytes: &[u8], count: usize, bits: usize, is_signed: bool) -> Vec<i64> {
    let mut values = Vec::with_capacity(count);
    for start in (0..count * bits).step_by(bits) {
        let code = i64::from(bytes[start / 8] >> (start % 8)) & ((1 << bits) - 1);
        let is_negative = is_signed && code >> (bits - 1) == 1;
        values.push(if is_negative {
            code - (1 << bits)
        } else {
            code
        });
    }
    values
}
