//! The functions by which a tensor can derive from others.
//!
//! A function's results are cut into parts of about 4 MiB. A part is the unit of parallel work and of
//! memory use, and each can be computed alone.

use anyhow::{Context, Result, ensure};
use half::f16;
use serde::{Deserialize, Serialize};

use super::matrix::{Matrix, MatrixView, OpenTensor, TensorBytes};
use super::scaled::ScaledBytes;
use crate::kernels::bnb4::{self, CodeBook};
use crate::kernels::int8::Quantizer;
use crate::kernels::nbits::{Format, Packed, Strip};
use crate::kernels::range::Channels;
use crate::kernels::{Region, Simd, float16, table};
use crate::onnx::{DataType, PIECE_BYTES, TensorProto};

/// Raise this, and the versions of the ops concerned, whenever a function's bytes change. Caches
/// hold expressions, and the same expression must always mean the same bytes.
const VERSION: u32 = 1;

/// Narrower strips of a tall matrix would take a read for every few bytes.
const MIN_STRIP_COLUMNS: usize = 256;

pub const NOT_FINITE: &str =
    "it holds NaN or infinite values; export the model again, or add it to `exclude`";

/// The first operand is always the float tensor to convert.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Function {
    /// The same values in half precision.
    Float16,
    /// Float32 values times the factors in the second operand. Each factor applies to `run` neighbouring values, and
    /// the factors repeat.
    Scale { run: usize },
    /// The further operands are the scales and the zero points.
    Int8(Int8Codes),
    /// Codes, scales and, unless the format is symmetric, zero points, as MatMulNBits reads them.
    Blocks(BlockFormat),
    /// The same three, in the 4-bit form of GatherBlockQuantized.
    Table(BlockFormat),
    /// Codes, and each block's largest magnitude, as MatMulBnb4 reads them.
    Bnb4 {
        view: MatrixView,
        book: CodeBook,
        block_size: usize,
        #[serde(with = "type_number")]
        peak_type: DataType,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Int8Codes {
    /// Their codes follow each other, as do their scales.
    pub matrices: Vec<MatrixView>,
    pub channels: Channels,
    /// How many neighbouring channels share a scale.
    pub group: usize,
    pub signed: bool,
    pub shape: Vec<usize>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BlockFormat {
    pub view: MatrixView,
    pub format: Format,
    #[serde(with = "type_number")]
    pub scale_type: DataType,
}

/// One part of each of a function's results.
pub struct Part {
    /// What it reads of the first operand.
    pub view: MatrixView,
    pub region: Region,
    /// Which of the function's matrices that is.
    matrix: usize,
    /// Its size in each result.
    pub lengths: Vec<u64>,
}

impl Function {
    /// The form that a stored graph holds.
    pub(super) fn encode(&self) -> Result<String> {
        Ok(serde_json::to_string(&(VERSION, self))?)
    }

    pub(super) fn decode(text: &str) -> Result<Self> {
        const FOREIGN: &str = "another version of qbuild stored this result; pass `--force`";
        let (version, function): (u32, Self) = serde_json::from_str(text).context(FOREIGN)?;
        ensure!(version == VERSION, FOREIGN);
        Ok(function)
    }

    /// Each result's type and shape, without any bytes.
    pub(super) fn results(&self, source: &TensorProto) -> Vec<TensorProto> {
        match self {
            Self::Float16 => vec![TensorProto::outline(DataType::Float16, &source.shape())],
            Self::Scale { .. } => vec![TensorProto::outline(DataType::Float, &source.shape())],
            Self::Int8(codes) => vec![TensorProto::outline(codes.element(), &codes.shape)],
            Self::Blocks(blocks) => blocks.results(blocks.view.columns),
            Self::Table(table) => table.table_results(table.view.rows),
            Self::Bnb4 {
                block_size,
                peak_type,
                ..
            } => bnb4_results(source.element_count(), *block_size, *peak_type),
        }
    }

    /// The cuts are part of the cache's format: a command's key holds the digest of each part.
    pub(super) fn parts(&self, source: &TensorProto) -> Vec<Part> {
        let mut parts = Vec::new();
        for (matrix, view) in self.matrices(source).into_iter().enumerate() {
            for region in self.regions(view) {
                let lengths = self.part_lengths(&region);
                parts.push(Part {
                    view,
                    region,
                    matrix,
                    lengths,
                });
            }
        }
        parts
    }

    fn matrices(&self, source: &TensorProto) -> Vec<MatrixView> {
        match self {
            Self::Float16 | Self::Scale { .. } => vec![MatrixView::new(source, 1)],
            Self::Int8(codes) => codes.matrices.clone(),
            Self::Blocks(blocks) | Self::Table(blocks) => vec![blocks.view],
            Self::Bnb4 { view, .. } => vec![*view],
        }
    }

    fn regions(&self, view: MatrixView) -> Vec<Region> {
        let whole = view.whole();
        let band_height = (PIECE_BYTES / 4).div_ceil(view.columns.max(1));
        match self {
            Self::Float16 => whole.split_contiguous(PIECE_BYTES / 2),
            Self::Scale { .. } => whole.split_contiguous(PIECE_BYTES / 4),
            Self::Int8(_) => whole.split_contiguous(PIECE_BYTES),
            // The results are column-major, so a strip of columns is a run of each.
            Self::Blocks(blocks) => {
                let column_bytes = blocks.blocks_per_column() * blocks.format.block_bytes();
                whole.split(
                    view.rows,
                    (PIECE_BYTES / column_bytes).max(MIN_STRIP_COLUMNS),
                )
            }
            // With an even number of rows, each band ends on a whole byte.
            Self::Table(_) => whole.split(band_height.next_multiple_of(2), view.columns),
            // Blocks run across the ends of rows, and a band must not cut one.
            Self::Bnb4 { block_size, .. } => {
                whole.split(band_height.next_multiple_of(*block_size), view.columns)
            }
        }
    }

    fn part_lengths(&self, region: &Region) -> Vec<u64> {
        let results = match self {
            Self::Float16 => return vec![2 * region.area() as u64],
            Self::Scale { .. } => return vec![4 * region.area() as u64],
            Self::Int8(_) => return vec![region.area() as u64],
            Self::Blocks(blocks) => blocks.results(region.columns.len()),
            Self::Table(table) => table.table_results(region.rows.len()),
            Self::Bnb4 {
                block_size,
                peak_type,
                ..
            } => bnb4_results(region.area(), *block_size, *peak_type),
        };
        results.iter().map(TensorProto::byte_length).collect()
    }

    /// The bytes that `part` has in each result. `spare` is memory to use again, whatever it holds.
    pub(super) fn evaluate(
        &self,
        tensors: &dyn OpenTensor,
        operands: &[TensorProto],
        part: &Part,
        mut spare: Vec<u8>,
    ) -> Result<Vec<Vec<u8>>> {
        let mut matrix = Matrix::open(tensors, &operands[0], part.view)?;
        let region = &part.region;
        match self {
            Self::Float16 => {
                spare.resize(2 * region.area(), 0);
                narrow(&mut matrix, region, &mut spare)?;
                Ok(vec![spare])
            }
            Self::Scale { run } => {
                spare.resize(4 * region.area(), 0);
                let first = 4 * region.columns.start as u64;
                ScaledBytes::open(tensors, operands, *run)?.read(first, &mut spare)?;
                Ok(vec![spare])
            }
            Self::Int8(codes) => {
                let quantizer = codes.quantizer(tensors, operands, part)?;
                spare.resize(region.area(), 0);
                matrix.for_each_tile(region, 1, |tile| {
                    quantizer.quantize(Simd::best(), tile, region, &mut spare);
                })?;
                Ok(vec![spare])
            }
            Self::Blocks(blocks) => {
                let mut strip = Strip::new(blocks.format, part.view.rows, region.columns.clone());
                matrix.for_each_tile(region, blocks.format.block_size, |tile| {
                    strip.add(Simd::best(), tile);
                })?;
                blocks.result_bytes(strip.finish())
            }
            Self::Table(blocks) => {
                let values = matrix.read(region)?;
                blocks.result_bytes(table::quantize(blocks.format, &values, part.view.columns))
            }
            Self::Bnb4 {
                book,
                block_size,
                peak_type,
                ..
            } => {
                let values = matrix.read(region)?;
                let (codes, peaks) = bnb4::quantize(Simd::best(), *book, *block_size, &values);
                Ok(vec![codes, peak_type.encode(&peaks)])
            }
        }
    }
}

/// Writes a run of one row in half precision.
pub(super) fn narrow(matrix: &mut Matrix, region: &Region, target: &mut [u8]) -> Result<()> {
    let halves: &mut [f16] = bytemuck::cast_slice_mut(target);
    matrix.for_each_tile(region, 1, |tile| {
        let start = tile.region.columns.start - region.columns.start;
        let target = &mut halves[start..start + tile.values.len()];
        float16::narrow(Simd::best(), tile.values, target);
    })
}

impl Int8Codes {
    fn element(&self) -> DataType {
        if self.signed {
            DataType::Int8
        } else {
            DataType::Uint8
        }
    }

    /// A quantizer with the scale and zero point of each channel of the part's matrix.
    fn quantizer(
        &self,
        tensors: &dyn OpenTensor,
        operands: &[TensorProto],
        part: &Part,
    ) -> Result<Quantizer> {
        let count = operands[1].element_count() / self.matrices.len();
        let first = (part.matrix * count) as u64;
        let mut scales = vec![0f32; count];
        let mut zero_points = vec![0u8; count];
        tensors
            .open(&operands[1])?
            .read(4 * first, bytemuck::cast_slice_mut(&mut scales))?;
        tensors.open(&operands[2])?.read(first, &mut zero_points)?;

        let mut quantizer = Quantizer {
            signed: self.signed,
            channels: self.channels,
            scales: Vec::new(),
            zero_points: Vec::new(),
        };
        for (scale, byte) in scales.into_iter().zip(zero_points) {
            let zero_point = if self.signed {
                i32::from(byte as i8)
            } else {
                i32::from(byte)
            };
            quantizer
                .scales
                .extend(std::iter::repeat_n(scale, self.group));
            quantizer
                .zero_points
                .extend(std::iter::repeat_n(zero_point, self.group));
        }
        Ok(quantizer)
    }
}

impl BlockFormat {
    fn blocks_per_column(&self) -> usize {
        self.view.rows.div_ceil(self.format.block_size)
    }

    /// MatMulNBits' tensors for this many columns, without any bytes.
    pub(super) fn results(&self, columns: usize) -> Vec<TensorProto> {
        let blocks = self.blocks_per_column();
        let mut results = vec![
            TensorProto::outline(
                DataType::Uint8,
                &[columns, blocks, self.format.block_bytes()],
            ),
            TensorProto::outline(self.scale_type, &[columns, blocks]),
        ];
        if !self.format.symmetric {
            let column_bytes = (blocks * self.format.bits).div_ceil(8);
            results.push(TensorProto::outline(
                DataType::Uint8,
                &[columns, column_bytes],
            ));
        }
        results
    }

    /// GatherBlockQuantized's tensors for this many rows, without any bytes.
    fn table_results(&self, rows: usize) -> Vec<TensorProto> {
        let codes = [rows, self.view.columns];
        let blocks = [rows, self.view.columns.div_ceil(self.format.block_size)];
        if self.format.symmetric {
            vec![
                TensorProto::outline(DataType::Int4, &codes),
                TensorProto::outline(self.scale_type, &blocks),
            ]
        } else {
            vec![
                TensorProto::outline(DataType::Uint4, &codes),
                TensorProto::outline(self.scale_type, &blocks),
                TensorProto::outline(DataType::Uint4, &blocks),
            ]
        }
    }

    /// The strips of columns in which a calibrated method works.
    pub(super) fn narrow_strips(&self) -> Vec<Region> {
        self.view.whole().split(self.view.rows, MIN_STRIP_COLUMNS)
    }

    /// The kernels give `None` for values that are not finite.
    pub(super) fn result_bytes(&self, packed: Option<Packed>) -> Result<Vec<Vec<u8>>> {
        let packed = packed.context(NOT_FINITE)?;
        let mut results = vec![packed.codes, self.scale_type.encode(&packed.scales)];
        if !self.format.symmetric {
            results.push(packed.zero_points);
        }
        Ok(results)
    }
}

fn bnb4_results(elements: usize, block_size: usize, peak_type: DataType) -> Vec<TensorProto> {
    vec![
        TensorProto::outline(DataType::Uint8, &[elements.div_ceil(2)]),
        TensorProto::outline(peak_type, &[elements.div_ceil(block_size)]),
    ]
}

/// Stores an element type as its number in ONNX.
mod type_number {
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::onnx::DataType;

    pub fn serialize<S: Serializer>(element: &DataType, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_i32((*element).into())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<DataType, D::Error> {
        DataType::try_from(i32::deserialize(input)?).map_err(serde::de::Error::custom)
    }
}
