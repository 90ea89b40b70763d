//! Groups single rows for a model that was exported with a fixed batch.

use anyhow::{Result, ensure};

use super::array::Array;
use super::input::InputSpec;
use super::sample::{Labels, Sample, VisitSample};

pub struct Batcher<'a> {
    inputs: &'a [InputSpec],
    visit: VisitSample<'a>,
    rows: Vec<Sample>,
    size: usize,
}

impl<'a> Batcher<'a> {
    pub fn new(inputs: &'a [InputSpec], visit: VisitSample<'a>) -> Self {
        Self {
            inputs,
            visit,
            rows: Vec::new(),
            size: 1,
        }
    }

    /// A sample that fits the model as it is passes straight through.
    pub fn push(&mut self, sample: Sample) -> Result<()> {
        let mut pairs = self.inputs.iter().zip(&sample.inputs);
        let Some((input, _)) = pairs.find(|(input, array)| !input.accepts(&array.shape)) else {
            return (self.visit)(sample);
        };
        self.size = input.fixed_size(0).unwrap_or(1);
        self.rows.push(sample);
        if self.rows.len() >= self.size {
            self.finish()?;
        }
        Ok(())
    }

    /// A last batch that is not full repeats its rows.
    pub fn finish(&mut self) -> Result<()> {
        let rows = std::mem::take(&mut self.rows);
        let Some(first) = rows.first() else {
            return Ok(());
        };
        let mut inputs = Vec::new();
        for (position, input) in self.inputs.iter().enumerate() {
            let arrays = rows.iter().map(|row| &row.inputs[position]);
            inputs.push(self.join(input, Vec::from_iter(arrays))?);
        }
        let labels = first.labels.as_ref().map(|labels| {
            let all = rows.iter().flat_map(|row| &row.labels);
            Labels {
                values: all.flat_map(|labels| labels.values.clone()).collect(),
                class_count: labels.class_count,
            }
        });
        let origin = match rows.len() {
            1 => first.origin.clone(),
            count => format!("{} and {} more", first.origin, count - 1),
        };
        (self.visit)(Sample {
            inputs,
            labels,
            batch_share: rows.len() as f64 / self.size as f64,
            origin,
        })
    }

    fn join(&self, input: &InputSpec, arrays: Vec<&Array>) -> Result<Array> {
        let first = arrays[0];
        let has_batch_axis = first.shape.first() == Some(&1) && input.fixed_size(0) != Some(1);
        if !has_batch_axis {
            return Ok(first.clone());
        }
        let mut joined = first.clone();
        for array in arrays.iter().cycle().take(self.size).skip(1) {
            ensure!(
                array.shape == first.shape && array.dtype == first.dtype,
                "the input {input} takes {} samples at once, but one has {first} and another {array}",
                self.size
            );
            joined.bytes.extend(&array.bytes);
        }
        joined.shape[0] = self.size;
        Ok(joined)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_are_grouped_and_the_last_batch_is_filled() {
        let input = |shape: &[i64]| InputSpec {
            shape: shape.to_vec(),
            ..InputSpec::default()
        };
        let inputs = [input(&[2, 1]), input(&[-1]), input(&[3])];
        let mut batches = Vec::new();
        let mut visit = |sample: Sample| {
            let labels = sample.labels.unwrap();
            let values = Vec::from_iter(sample.inputs.iter().map(Array::reals));
            batches.push((values, labels.values, sample.batch_share));
            Ok(())
        };
        let mut batcher = Batcher::new(&inputs, &mut visit);
        for row in 1..=3 {
            let inputs = vec![
                Array::from_ints(vec![1, 1], &[row]),
                Array::from_ints(vec![1], &[-row]),
                Array::from_ints(vec![3], &[7, 8, 9]),
            ];
            let sample = Sample {
                inputs,
                labels: Some(Labels::new(vec![row as f64])),
                batch_share: 1.0,
                origin: String::new(),
            };
            batcher.push(sample).unwrap();
        }
        batcher.finish().unwrap();
        let shared = vec![7.0, 8.0, 9.0];
        let first = vec![vec![1.0, 2.0], vec![-1.0, -2.0], shared.clone()];
        let last = vec![vec![3.0, 3.0], vec![-3.0, -3.0], shared];
        assert_eq!(
            batches,
            [(first, vec![1.0, 2.0], 1.0), (last, vec![3.0], 0.5)]
        );
    }
}
