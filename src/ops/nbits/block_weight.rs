//! One quantized form of a weight, and its tensors.

use std::ops::Range;

use anyhow::Result;

use crate::kernels::nbits::{Format, Packed};
use crate::onnx::{Graph, TensorProto, Weight};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::views::matrix_view;
use crate::targets::{Form, TableFormat, Target};
use crate::tensors::{BlockFormat, Function};

/// A weight in blocks of one format. All nodes that read the same one share its tensors: the codes,
/// the scales and, unless the format is symmetric, the zero points.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct BlockWeight {
    pub weight: Weight,
    pub format: Format,
    pub layout: BlockLayout,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum BlockLayout {
    /// That of MatMulNBits, in which blocks run down the columns. GatherBlockQuantized can read it too.
    Product,
    /// GatherBlockQuantized's own, for 4 bits, in which blocks run along the rows.
    Table,
}

impl BlockWeight {
    pub fn block_format(self, graph: &Graph) -> BlockFormat {
        BlockFormat {
            view: matrix_view(graph, self.weight),
            format: self.format,
            scale_type: self.weight.element,
        }
    }

    /// How a lookup has these blocks. It states the zero points of a symmetric format if the target needs them.
    pub fn table_format(self, graph: &Graph, target: Option<Target>) -> TableFormat {
        let view = matrix_view(graph, self.weight);
        let is_packed = self.layout == BlockLayout::Product;
        let needs_zero_points = is_packed
            && target.is_some_and(|target| !target.can_run(Form::PackedTableWithoutZeroPoints));
        TableFormat {
            is_packed,
            bits: self.format.bits,
            block_size: self.format.block_size,
            width: if is_packed {
                view.rows.next_multiple_of(self.format.block_size)
            } else {
                view.columns
            },
            has_zero_points: !self.format.symmetric || needs_zero_points,
        }
    }

    pub fn round_to_nearest(self, pass: &Pass) -> Result<Vec<TensorProto>> {
        let tensor = self.weight.tensor(&pass.graph);
        pass.tensors.require_finite(tensor)?;
        let blocks = self.block_format(&pass.graph);
        let function = match self.layout {
            BlockLayout::Product => Function::Blocks(blocks),
            BlockLayout::Table => Function::Table(blocks),
        };
        pass.tensors.derive(&function, &[tensor])
    }

    /// Its tensors with the codes that `quantize` chooses, given the numbers and the values of some columns.
    pub fn quantize_with(
        self,
        pass: &Pass,
        quantize: impl Fn(Range<usize>, &[f32]) -> Option<Packed> + Sync,
    ) -> Result<Vec<TensorProto>> {
        let tensor = self.weight.tensor(&pass.graph);
        pass.tensors.require_finite(tensor)?;
        let blocks = self.block_format(&pass.graph);
        pass.tensors.store_blocks(blocks, tensor, quantize)
    }

    /// What is added to the name of the weight for its codes, and to the name of a node that reads them.
    pub fn suffix(self) -> String {
        format!("_Q{}", self.format.bits)
    }

    /// Pairs each of its tensors with the end of that tensor's name.
    pub fn with_suffixes(self, tensors: Vec<TensorProto>) -> Vec<(String, TensorProto)> {
        let suffixes = [self.suffix(), "_scales".into(), "_zero_points".into()];
        suffixes.into_iter().zip(tensors).collect()
    }

    /// The size of its tensors, if it had this many bits.
    pub fn bytes_at(self, graph: &Graph, bits: usize) -> u64 {
        let view = matrix_view(graph, self.weight);
        let blocks = match self.layout {
            BlockLayout::Product => view.columns * view.rows.div_ceil(self.format.block_size),
            BlockLayout::Table => view.rows * view.columns.div_ceil(self.format.block_size),
        };
        // Only a 4-bit table leaves the last block of each row unfilled.
        let codes = if self.layout == BlockLayout::Table && bits == 4 {
            view.rows * view.columns
        } else {
            blocks * self.format.block_size
        };
        let scale_bits = if self.format.half_scales { 16 } else { 32 };
        let zero_point_bits = if self.format.symmetric { 0 } else { bits };
        ((codes * bits + blocks * (scale_bits + zero_point_bits)) / 8) as u64
    }
}
