//! A float tensor seen as a float32 matrix, and read in tiles that fit the CPU's cache.

use std::ops::Range;

use anyhow::Result;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use super::buffer::aligned;
use crate::kernels::{Region, Tile, transpose};
use crate::onnx::{DataType, TensorProto};

#[cfg(target_endian = "big")]
compile_error!("tensor bytes are read in place, which needs a little-endian target");

const TILE_ELEMENTS: usize = 32 << 10;

/// Gives access to the bytes of any tensor, stored or derived.
pub trait OpenTensor {
    fn open<'a>(&'a self, tensor: &'a TensorProto) -> Result<Box<dyn TensorBytes + 'a>>;
}

pub trait TensorBytes {
    fn read(&mut self, offset: u64, target: &mut [u8]) -> Result<()>;

    /// The bytes themselves, if they lie together in memory.
    fn in_memory(&self, _offset: u64, _length: usize) -> Option<&[u8]> {
        None
    }
}

/// How a tensor's elements form a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MatrixView {
    /// The size after any transposing.
    pub rows: usize,
    pub columns: usize,
    first_element: usize,
    transposed: bool,
}

impl MatrixView {
    /// All elements of a tensor, as `rows` rows.
    pub fn new(tensor: &TensorProto, rows: usize) -> Self {
        Self {
            rows,
            columns: tensor.element_count() / rows.max(1),
            first_element: 0,
            transposed: false,
        }
    }

    /// The matrix at `index` of a tensor of three dimensions.
    pub fn of_batch(tensor: &TensorProto, index: usize) -> Self {
        let rows = tensor.dims[1] as usize;
        let columns = tensor.dims[2] as usize;
        Self {
            rows,
            columns,
            first_element: index * rows * columns,
            transposed: false,
        }
    }

    pub fn transposed(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            transposed: !self.transposed,
            ..self
        }
    }

    pub fn whole(&self) -> Region {
        Region::whole(self.rows, self.columns)
    }

    /// The tensor's elements from the first that `region` has to the last.
    pub(super) fn span(&self, region: &Region) -> Range<usize> {
        let stored = self.as_stored(region);
        let last_row = stored.rows.end - 1;
        self.index(stored.rows.start, stored.columns.start)
            ..self.index(last_row, stored.columns.end)
    }

    fn as_stored(&self, region: &Region) -> Region {
        if self.transposed {
            Region {
                rows: region.columns.clone(),
                columns: region.rows.clone(),
            }
        } else {
            region.clone()
        }
    }

    /// The position in the tensor of an element of the stored matrix.
    fn index(&self, row: usize, column: usize) -> usize {
        let width = if self.transposed {
            self.rows
        } else {
            self.columns
        };
        self.first_element + row * width + column
    }

    /// Tiles are long in the direction of storage, so that reads are long too.
    fn tiles(&self, region: &Region, row_step: usize) -> Vec<Region> {
        if self.transposed {
            let height = region.rows.len().min(TILE_ELEMENTS / 8);
            let height = height.next_multiple_of(row_step).max(1);
            region.split(height, (TILE_ELEMENTS / height).max(32))
        } else {
            let widest = (4 * TILE_ELEMENTS / row_step).min(TILE_ELEMENTS);
            let width = region.columns.len().clamp(1, widest);
            region.split((TILE_ELEMENTS / width).next_multiple_of(row_step), width)
        }
    }
}

/// An open tensor whose type widens to float32.
pub struct Matrix<'a> {
    bytes: Box<dyn TensorBytes + 'a>,
    element: DataType,
    view: MatrixView,
}

impl<'a> Matrix<'a> {
    pub fn open(
        tensors: &'a dyn OpenTensor,
        tensor: &'a TensorProto,
        view: MatrixView,
    ) -> Result<Self> {
        Ok(Self {
            bytes: tensors.open(tensor)?,
            element: tensor.element(),
            view,
        })
    }

    /// Visits `region` in tiles whose first rows lie a multiple of `row_step` below its own.
    pub fn for_each_tile(
        &mut self,
        region: &Region,
        row_step: usize,
        mut visit: impl FnMut(&Tile),
    ) -> Result<()> {
        let mut copied = Vec::new();
        let mut transposed = Vec::new();
        for region in self.view.tiles(region, row_step) {
            let mut values = match self.in_memory(&region) {
                Some(values) => values,
                None => {
                    let target = aligned(&mut copied, region.area());
                    self.copy_stored(&region, target)?;
                    target
                }
            };
            if self.view.transposed {
                transposed.resize(region.area(), 0.0);
                transpose(values, region.rows.len(), &mut transposed);
                values = &transposed;
            }
            visit(&Tile { region, values });
        }
        Ok(())
    }

    /// The values of `region`, row by row.
    pub fn read(&mut self, region: &Region) -> Result<Vec<f32>> {
        let mut values = vec![0.0; region.area()];
        self.for_each_tile(region, 1, |tile| {
            let first_column = tile.region.columns.start - region.columns.start;
            for (row, line) in tile.rows() {
                let start = (row - region.rows.start) * region.columns.len() + first_column;
                values[start..start + line.len()].copy_from_slice(line);
            }
        })?;
        Ok(values)
    }

    /// The values of `region` as they are stored, if they need neither reading nor converting.
    fn in_memory(&self, region: &Region) -> Option<&[f32]> {
        let span = self.view.span(region);
        if self.element != DataType::Float || span.len() != region.area() {
            return None;
        }
        let bytes = self
            .bytes
            .in_memory(4 * span.start as u64, 4 * span.len())?;
        bytemuck::try_cast_slice(bytes).ok()
    }

    /// Fills `target` with the values of `region`, in the order in which they are stored.
    fn copy_stored(&mut self, region: &Region, target: &mut [f32]) -> Result<()> {
        let span = self.view.span(region);
        if span.len() == target.len() {
            return self.copy_run(span.start, target);
        }
        let stored = self.view.as_stored(region);
        for (row, line) in stored
            .rows
            .zip(target.chunks_exact_mut(stored.columns.len()))
        {
            self.copy_run(self.view.index(row, stored.columns.start), line)?;
        }
        Ok(())
    }

    fn copy_run(&mut self, first: usize, target: &mut [f32]) -> Result<()> {
        if self.element == DataType::Float {
            return self
                .bytes
                .read(4 * first as u64, bytemuck::cast_slice_mut(target));
        }
        let mut halves = vec![0u16; target.len()];
        self.bytes
            .read(2 * first as u64, bytemuck::cast_slice_mut(&mut halves))?;
        if self.element == DataType::Float16 {
            bytemuck::cast_slice::<_, f16>(&halves).convert_to_f32_slice(target);
        } else {
            bytemuck::cast_slice::<_, bf16>(&halves).convert_to_f32_slice(target);
        }
        Ok(())
    }
}
