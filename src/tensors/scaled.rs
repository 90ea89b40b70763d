//! Reads a tensor whose channels are multiplied by factors. Each value depends on one of the source's alone, so any
//! range is read without evaluating a whole part.

use anyhow::Result;

use super::matrix::{OpenTensor, TensorBytes};
use crate::onnx::TensorProto;

pub struct ScaledBytes<'a> {
    source: Box<dyn TensorBytes + 'a>,
    factors: Vec<f32>,
    run: usize,
}

impl<'a> ScaledBytes<'a> {
    /// The operands are the source and the factors.
    pub fn open(
        tensors: &'a dyn OpenTensor,
        operands: &'a [TensorProto],
        run: usize,
    ) -> Result<Self> {
        let mut factors = vec![0f32; operands[1].element_count()];
        tensors
            .open(&operands[1])?
            .read(0, bytemuck::cast_slice_mut(&mut factors))?;
        Ok(Self {
            source: tensors.open(&operands[0])?,
            factors,
            run,
        })
    }
}

impl TensorBytes for ScaledBytes<'_> {
    fn read(&mut self, offset: u64, target: &mut [u8]) -> Result<()> {
        self.source.read(offset, target)?;
        let first = offset as usize / 4;
        let mut channel = first / self.run % self.factors.len();
        let mut left_in_run = self.run - first % self.run;
        for bytes in target.as_chunks_mut().0 {
            *bytes = (f32::from_le_bytes(*bytes) * self.factors[channel]).to_le_bytes();
            left_in_run -= 1;
            if left_in_run == 0 {
                left_in_run = self.run;
                channel += 1;
                if channel == self.factors.len() {
                    channel = 0;
                }
            }
        }
        Ok(())
    }
}
