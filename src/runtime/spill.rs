//! Tensors that wait on disk for a later run: of the model's next part, or of a model to compare with.

use std::io::{BufReader, BufWriter, Write};
use std::path::PathBuf;

use anyhow::Result;
use tempfile::TempDir;

use super::tensor::Tensor;

/// One value of a model, with a file for each sample.
pub struct SpilledValue(pub TempDir);

impl SpilledValue {
    pub fn put(&self, sample: usize, tensor: &Tensor) -> Result<()> {
        let mut file = BufWriter::new(fs_err::File::create(self.path_of(sample))?);
        tensor.write_to(&mut file)?;
        Ok(file.flush()?)
    }

    pub fn get(&self, sample: usize) -> Result<Tensor> {
        let mut file = BufReader::new(fs_err::File::open(self.path_of(sample))?);
        Ok(Tensor::read_from(&mut file)?)
    }

    fn path_of(&self, sample: usize) -> PathBuf {
        self.0.path().join(sample.to_string())
    }
}
