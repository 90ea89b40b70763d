//! The forms in which a weight can be stored.

use anyhow::Result;

use crate::kernels::int8::Scheme;
use crate::kernels::range::Channels;
use crate::onnx::{TensorProto, Weight};
use crate::ops::shared::codes::{Coded, Encoding};
use crate::ops::shared::pass::{Pass, matrix_view};
use crate::tensors::MatrixView;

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
    pub fn encode(&self, pass: &Pass) -> Result<Coded<TensorProto>> {
        let (graph, store) = (&pass.graph, pass.tensors);
        let (tensor, mut shape) = (self.weight.tensor(graph), self.weight.shape(graph));
        let (matrices, channels, scale_shape) = match self.layout {
            Layout::PerTensor => (
                vec![matrix_view(graph, self.weight)],
                Channels::Whole,
                vec![],
            ),
            Layout::PerColumn => (
                vec![matrix_view(graph, self.weight)],
                Channels::Columns,
                vec![shape[1]],
            ),
            Layout::Recurrent { per_channel } => {
                let matrices = (0..shape[0])
                    .map(|direction| MatrixView::of_batch(tensor, direction).transposed())
                    .collect();
                shape.swap(1, 2);
                match per_channel {
                    true => (matrices, Channels::Columns, vec![shape[0], shape[2]]),
                    false => (matrices, Channels::Whole, vec![shape[0]]),
                }
            }
        };
        let encoding = Encoding {
            tensor,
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
