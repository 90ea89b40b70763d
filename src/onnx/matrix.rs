//! A stored float tensor seen as a float32 matrix, and read in tiles that fit the CPU's cache.

use anyhow::Result;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::pieces::TensorReader;
use super::{DataType, PieceStore, TensorProto};
use crate::kernels::{Region, Tile, transpose};

#[cfg(target_endian = "big")]
compile_error!("tensor bytes are read in place, which needs a little-endian target");

const TILE_ELEMENTS: usize = 32 << 10;

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    store: &'a dyn PieceStore,
    tensor: &'a TensorProto,
    pub rows: usize,
    pub columns: usize,
    first_element: usize,
    transposed: bool,
}

impl<'a> Matrix<'a> {
    /// All elements of a tensor whose type widens to float, as `rows` rows.
    pub fn new(store: &'a dyn PieceStore, tensor: &'a TensorProto, rows: usize) -> Self {
        let columns = tensor.element_count() / rows.max(1);
        Self {
            store,
            tensor,
            rows,
            columns,
            first_element: 0,
            transposed: false,
        }
    }

    /// The matrix at `index` of a tensor of three dimensions.
    pub fn of_batch(store: &'a dyn PieceStore, tensor: &'a TensorProto, index: usize) -> Self {
        let (rows, columns) = (tensor.dims[1] as usize, tensor.dims[2] as usize);
        Self {
            store,
            tensor,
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

    /// Visits `region` in tiles whose first rows lie a multiple of `row_step` below its own.
    pub fn for_each_tile(
        &self,
        region: &Region,
        row_step: usize,
        mut visit: impl FnMut(&Tile),
    ) -> Result<()> {
        // Tiles are long in the direction of storage, so that reads are long too.
        let (height, width) = if self.transposed {
            let height = region
                .rows
                .len()
                .min(TILE_ELEMENTS / 8)
                .next_multiple_of(row_step)
                .max(1);
            (height, (TILE_ELEMENTS / height).max(32))
        } else {
            let width = region
                .columns
                .len()
                .clamp(1, (4 * TILE_ELEMENTS / row_step).min(TILE_ELEMENTS));
            ((TILE_ELEMENTS / width).next_multiple_of(row_step), width)
        };
        let mut reader = TensorReader::new(self.store, self.tensor);
        let (mut values, mut stored) = (Vec::new(), Vec::new());
        for region in region.split(height, width) {
            values.resize(region.area(), 0.0);
            if self.transposed {
                stored.resize(region.area(), 0.0);
                let flipped = Region {
                    rows: region.columns.clone(),
                    columns: region.rows.clone(),
                };
                self.read_stored(&mut reader, &flipped, self.rows, &mut stored)?;
                transpose(&stored, region.rows.len(), &mut values);
            } else {
                self.read_stored(&mut reader, &region, self.columns, &mut values)?;
            }
            visit(&Tile {
                region,
                values: &values,
            });
        }
        Ok(())
    }

    /// The values of `region`, row by row.
    pub fn read(&self, region: &Region) -> Result<Vec<f32>> {
        let mut values = vec![0.0; region.area()];
        self.for_each_tile(region, 1, |tile| {
            for (row, line) in tile.rows() {
                let start = (row - region.rows.start) * region.columns.len();
                values[start + tile.region.columns.start - region.columns.start..][..line.len()]
                    .copy_from_slice(line);
            }
        })?;
        Ok(values)
    }

    fn read_stored(
        &self,
        reader: &mut TensorReader,
        region: &Region,
        width: usize,
        target: &mut [f32],
    ) -> Result<()> {
        let run = if region.columns.len() == width {
            target.len()
        } else {
            region.columns.len()
        };
        for (row, target) in region.rows.clone().zip(target.chunks_exact_mut(run)) {
            let first = (self.first_element + row * width + region.columns.start) as u64;
            if self.tensor.element() == DataType::Float {
                reader.read(4 * first, bytemuck::cast_slice_mut(target))?;
                continue;
            }
            let mut halves = vec![0u16; run];
            reader.read(2 * first, bytemuck::cast_slice_mut(&mut halves))?;
            match self.tensor.element() {
                DataType::Float16 => {
                    bytemuck::cast_slice::<_, f16>(&halves).convert_to_f32_slice(target)
                }
                _ => bytemuck::cast_slice::<_, bf16>(&halves).convert_to_f32_slice(target),
            }
        }
        Ok(())
    }
}
