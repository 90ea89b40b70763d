//! An input or an output of a model's run, as it passes between processes and waits on disk.

use std::io::{self, Read, Write};
use std::sync::Arc;

use bytemuck::Pod;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::onnx::DataType;
use crate::samples::{Array, Dtype};

/// Clones share their content.
#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    /// `Undefined` for what is neither a tensor of numbers nor a feed of strings. Such a value has no shape and no content here.
    pub element: DataType,
    pub shape: Vec<usize>,
    /// Whole words, so that the content is aligned for any element type.
    words: Arc<Vec<u64>>,
    pub(super) strings: Vec<String>,
}

/// What comes before a tensor's content in a stream.
#[derive(Serialize, Deserialize)]
struct TensorHeader {
    name: String,
    element: i32,
    shape: Vec<usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    strings: Vec<String>,
}

impl Tensor {
    /// `content` has the elements in this machine's byte order.
    pub(super) fn new<T: bytemuck::NoUninit>(
        name: &str,
        element: DataType,
        shape: Vec<usize>,
        content: &[T],
    ) -> Self {
        let mut tensor = Self::zeroed(name.to_owned(), element, shape);
        let bytes = bytemuck::cast_slice(content);
        tensor.bytes_mut().copy_from_slice(bytes);
        tensor
    }

    pub(super) fn of_strings(name: &str, shape: Vec<usize>, strings: Vec<String>) -> Self {
        Self {
            strings,
            ..Self::zeroed(name.to_owned(), DataType::String, shape)
        }
    }

    pub(super) fn opaque(name: &str) -> Self {
        Self::zeroed(name.to_owned(), DataType::Undefined, Vec::new())
    }

    fn zeroed(name: String, element: DataType, shape: Vec<usize>) -> Self {
        let mut tensor = Self {
            name,
            element,
            shape,
            words: Arc::default(),
            strings: Vec::new(),
        };
        tensor.words = Arc::new(vec![0; tensor.byte_length().div_ceil(8)]);
        tensor
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    fn byte_length(&self) -> usize {
        self.element_count() * self.element.bits().unwrap_or(0) as usize / 8
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        let length = self.byte_length();
        &mut bytemuck::cast_slice_mut(Arc::make_mut(&mut self.words).as_mut_slice())[..length]
    }

    /// `T` must be the element type.
    pub fn elements<T: Pod>(&self) -> &[T] {
        let bytes: &[u8] = bytemuck::cast_slice(&self.words);
        bytemuck::cast_slice(&bytes[..self.byte_length()])
    }

    /// Empty unless this is a float32 tensor.
    pub fn floats(&self) -> &[f32] {
        match self.element {
            DataType::Float => self.elements(),
            _ => &[],
        }
    }

    pub fn has_numbers(&self) -> bool {
        !matches!(self.element, DataType::Undefined | DataType::String)
    }

    pub fn renamed(&self, name: &str) -> Self {
        Self {
            name: name.to_owned(),
            ..self.clone()
        }
    }

    /// Whether one is a clone of the other.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.words, &other.words)
            && self.name == other.name
            && self.shape == other.shape
    }

    /// One entry of the first axis, as a batch of one.
    pub fn row(&self, index: usize) -> Self {
        let mut shape = self.shape.clone();
        shape[0] = 1;
        let row_bytes = self.byte_length() / self.shape[0];
        let content = &self.elements::<u8>()[index * row_bytes..][..row_bytes];
        Self::new(&self.name, self.element, shape, content)
    }

    /// One entry of the second of three axes. A tensor that has no such entry stays whole.
    pub fn at_position(self, position: usize) -> Self {
        let [rows, length, width] = self.shape[..] else {
            return self;
        };
        if position >= length || self.byte_length() == 0 {
            return self;
        }
        let entries = self
            .elements::<u8>()
            .chunks(self.byte_length() / (rows * length));
        let picked: Vec<&[u8]> = entries.skip(position).step_by(length).collect();
        Self::new(
            &self.name,
            self.element,
            vec![rows, 1, width],
            &picked.concat(),
        )
    }

    /// In its own type, unless numpy lacks that.
    pub fn to_array(&self) -> Array {
        let shape = self.shape.clone();
        match Dtype::of(self.element) {
            Some(dtype) => Array {
                dtype,
                shape,
                bytes: self.elements().to_vec(),
            },
            None if self.element == DataType::String => Array::from_strings(shape, &self.strings),
            None => Array::from_doubles(shape, &self.numbers()),
        }
    }

    pub fn encode_all(tensors: &[Self]) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for tensor in tensors {
            tensor.write_to(&mut bytes)?;
        }
        Ok(bytes)
    }

    pub fn decode_all(mut bytes: &[u8]) -> io::Result<Vec<Self>> {
        let mut tensors = Vec::new();
        while !bytes.is_empty() {
            tensors.push(Self::read_from(&mut bytes)?);
        }
        Ok(tensors)
    }

    pub fn is_real(&self) -> bool {
        self.element.widens_to_float() || self.element == DataType::Double
    }

    /// Empty for what is not a tensor of numbers.
    pub fn numbers(&self) -> Vec<f64> {
        use DataType::*;
        match self.element {
            Float => self.widen::<f32>(f64::from),
            Double => self.widen::<f64>(f64::from),
            Float16 => self.widen::<f16>(f64::from),
            Bfloat16 => self.widen::<bf16>(f64::from),
            Int8 => self.widen::<i8>(f64::from),
            Int16 => self.widen::<i16>(f64::from),
            Int32 => self.widen::<i32>(f64::from),
            Int64 => self.widen(|number: i64| number as f64),
            Uint8 | Bool => self.widen::<u8>(f64::from),
            Uint16 => self.widen::<u16>(f64::from),
            Uint32 => self.widen::<u32>(f64::from),
            Uint64 => self.widen(|number: u64| number as f64),
            _ => Vec::new(),
        }
    }

    fn widen<T: Pod>(&self, convert: impl Fn(T) -> f64) -> Vec<f64> {
        self.elements().iter().copied().map(convert).collect()
    }

    pub(super) fn write_to(&self, stream: &mut dyn Write) -> io::Result<()> {
        let header = TensorHeader {
            name: self.name.clone(),
            element: self.element.into(),
            shape: self.shape.clone(),
            strings: self.strings.clone(),
        };
        write_json(stream, &header)?;
        stream.write_all(self.elements())
    }

    pub(super) fn read_from(stream: &mut dyn Read) -> io::Result<Self> {
        let header: TensorHeader = read_json(stream)?;
        let element = DataType::try_from(header.element).map_err(io::Error::other)?;
        let mut tensor = Self::zeroed(header.name, element, header.shape);
        tensor.strings = header.strings;
        stream.read_exact(tensor.bytes_mut())?;
        Ok(tensor)
    }
}

pub fn named<'a>(tensors: &'a [Tensor], name: &str) -> Option<&'a Tensor> {
    tensors.iter().find(|tensor| tensor.name == name)
}

/// The JSON follows its length.
pub(super) fn write_json(stream: &mut dyn Write, value: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(value)?;
    stream.write_all(&(json.len() as u64).to_le_bytes())?;
    stream.write_all(&json)
}

pub(super) fn read_json<T: serde::de::DeserializeOwned>(stream: &mut dyn Read) -> io::Result<T> {
    let mut length = [0; 8];
    stream.read_exact(&mut length)?;
    Ok(serde_json::from_reader(
        stream.take(u64::from_le_bytes(length)),
    )?)
}
