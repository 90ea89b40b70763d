//! The two ways in which ops see a weight of any rank as a matrix.

use crate::onnx::{Graph, Weight};
use crate::tensors::MatrixView;

/// With its last axis as columns.
pub fn matrix_view(graph: &Graph, weight: Weight) -> MatrixView {
    let tensor = weight.tensor(graph);
    match &tensor.shape()[..] {
        [rows, ..] if weight.transposed => MatrixView::new(tensor, *rows).transposed(),
        [leading @ .., _] => MatrixView::new(tensor, leading.iter().product()),
        [] => MatrixView::new(tensor, 1),
    }
}

/// With its first axis as rows, which is how a kernel has its channels.
pub fn first_axis_as_rows(graph: &Graph, weight: Weight) -> MatrixView {
    let shape = weight.shape(graph);
    if shape.len() > 2 {
        MatrixView::new(weight.tensor(graph), shape[0])
    } else {
        matrix_view(graph, weight)
    }
}
