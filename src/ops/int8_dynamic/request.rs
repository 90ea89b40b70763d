//! The forms in which a weight can be stored.

use anyhow::Result;

use crate::kernels::int8::Scheme;
use crate::kernels::range::Channels;
use crate::onnx::{Matrix, TensorProto, Weight};
use crate::ops::shared::codes::{Coded, Encoding};
use crate::ops::shared::rewrite::Rewrite;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    pub weight: Weight,
    pub scheme: Scheme,
    pub layout: Layout,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layout {
    PerTensor,
    PerColumn,
    /// One matrix for each direction of an LSTM, stored transposed.
    Recurrent {
        per_channel: bool,
    },
}

impl Request {
    pub fn encode(&self, rewrite: &Rewrite) -> Result<Coded<TensorProto>> {
        let (graph, store) = (&rewrite.graph, rewrite.store);
        let (tensor, mut shape) = (self.weight.tensor(graph), self.weight.shape(graph));
        let (matrices, channels, scale_shape) = match self.layout {
            Layout::PerTensor => (
                vec![self.weight.matrix(graph, store)],
                Channels::Whole,
                vec![],
            ),
            Layout::PerColumn => (
                vec![self.weight.matrix(graph, store)],
                Channels::Columns,
                vec![shape[1]],
            ),
            Layout::Recurrent { per_channel } => {
                let matrices = (0..shape[0])
                    .map(|direction| Matrix::of_batch(store, tensor, direction).transposed())
                    .collect();
                shape.swap(1, 2);
                match per_channel {
                    true => (matrices, Channels::Columns, vec![shape[0], shape[2]]),
                    false => (matrices, Channels::Whole, vec![shape[0]]),
                }
            }
        };
        let encoding = Encoding {
            matrices,
            channels,
            group: 1,
            signed: self.scheme.signed,
            shape,
            scale_shape,
        };
        encoding.run(store, |_, low, high| self.scheme.fit(low, high))
    }
}
