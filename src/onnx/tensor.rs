//! Element types, sizes and small values of tensors.

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};

use super::{DataType, TensorProto};

impl DataType {
    /// `None` for strings, which have no raw form.
    fn bits(self) -> Option<u64> {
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
    pub fn inline(element: DataType, dims: &[usize], bytes: Vec<u8>) -> Self {
        let dims = dims.iter().map(|size| *size as i64).collect();
        Self {
            dims,
            data_type: Some(element.into()),
            raw_data: Some(bytes),
            ..Self::default()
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
        Self::inline(
            DataType::Int64,
            &[values.len()],
            values
                .iter()
                .flat_map(|value| value.to_le_bytes())
                .collect(),
        )
    }

    pub fn element(&self) -> DataType {
        DataType::try_from(self.data_type()).unwrap_or(DataType::Undefined)
    }

    /// Reading has checked that dimensions are not negative and that their product fits.
    pub fn shape(&self) -> Vec<usize> {
        self.dims.iter().map(|size| *size as usize).collect()
    }

    pub fn element_count(&self) -> usize {
        self.shape().iter().product()
    }

    pub fn byte_length(&self) -> u64 {
        (self.element_count() as u64 * self.element().bits().unwrap_or(0)).div_ceil(8)
    }

    /// The values of a small float or integer tensor.
    pub fn small_values(&self) -> Option<Vec<f32>> {
        let bytes = self.raw_data.as_deref()?;
        Some(match self.element() {
            DataType::Float => bytes
                .as_chunks()
                .0
                .iter()
                .map(|raw| f32::from_le_bytes(*raw))
                .collect(),
            DataType::Double => bytes
                .as_chunks()
                .0
                .iter()
                .map(|raw| f64::from_le_bytes(*raw) as f32)
                .collect(),
            DataType::Int32 => bytes
                .as_chunks()
                .0
                .iter()
                .map(|raw| i32::from_le_bytes(*raw) as f32)
                .collect(),
            DataType::Int64 => bytes
                .as_chunks()
                .0
                .iter()
                .map(|raw| i64::from_le_bytes(*raw) as f32)
                .collect(),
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
        // Empty tensors too must have dimensions whose partial products fit.
        let fits = self.dims.iter().try_fold(128u64, |bits, size| {
            bits.checked_mul(u64::try_from(*size).ok()?.max(1))
        });
        fits.with_context(|| format!("its dimensions {:?} are negative or overflow", self.dims))?;
        Ok(self.element().bits().map(|_| self.byte_length()))
    }

    /// Empties the typed data fields, and returns what they held in raw form.
    pub(super) fn take_typed_data(&mut self) -> Result<Vec<u8>> {
        use std::mem::take;
        let bits = self.element().bits().unwrap_or(8) as usize;
        let mut bytes: Vec<u8> = take(&mut self.float_data)
            .into_iter()
            .flat_map(f32::to_le_bytes)
            .collect();
        bytes.extend(
            take(&mut self.double_data)
                .into_iter()
                .flat_map(f64::to_le_bytes),
        );
        bytes.extend(
            take(&mut self.int64_data)
                .into_iter()
                .flat_map(i64::to_le_bytes),
        );
        if bits == 6 && !self.int32_data.is_empty() {
            bail!("it holds 6-bit floats in int32_data; save it as raw_data");
        }
        // Narrower types take the low bytes of each entry, and those below eight bits are packed already.
        let narrow = take(&mut self.int32_data)
            .into_iter()
            .map(|value| value as u64)
            .chain(take(&mut self.uint64_data));
        bytes.extend(
            narrow.flat_map(|value| value.to_le_bytes().into_iter().take(bits.div_ceil(8))),
        );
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
