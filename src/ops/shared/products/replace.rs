//! Replaces a product with a node that multiplies rows by a matrix, and with the nodes that bring the
//! activation into rows and the result back into its old shape.

use super::product::{Product, WeightSide};
use crate::onnx::{DataType, Graph, Node, STANDARD, TensorProto, ValueId};

impl Product {
    /// A node of ONNX Runtime's domain that multiplies the activation by a packed matrix of `K` rows and
    /// `N` columns. It is named after the product's own node, with `suffix`.
    pub fn packed_node(&self, graph: &Graph, op: &str, suffix: &str, packed: &[ValueId]) -> Node {
        let mut inputs = vec![self.input.activation];
        inputs.extend(packed);
        Node::microsoft(op, inputs)
            .named_after(&graph[self.node], suffix)
            .with_int("K", self.input_channels(graph) as i64)
            .with_int("N", self.output_channels(graph) as i64)
    }

    /// Lets `multiply`, which comes from [`Self::packed_node`], compute the product.
    pub fn replace(&self, graph: &mut Graph, multiply: Node) {
        let mut builder = ProductBuilder {
            graph,
            product: self,
        };
        let last = match &self.input.side {
            WeightSide::Kernel { strides } => builder.convolution(strides, multiply),
            WeightSide::Left => builder.left_product(multiply),
            WeightSide::Right if self.is_plain(builder.graph) => multiply,
            WeightSide::Right => builder.broadcast_product(multiply),
        };
        graph.add_node(last, [self.output]);
    }

    /// Adds the nodes that turn the activation into the rows which the matrix multiplies, and returns those.
    pub fn add_input_rows(&self, graph: &mut Graph) -> ValueId {
        let mut builder = ProductBuilder {
            graph,
            product: self,
        };
        match &self.input.side {
            WeightSide::Kernel { strides } => builder.channels_last(strides),
            WeightSide::Left => builder.flipped_activation().rows,
            WeightSide::Right => self.input.activation,
        }
    }
}

/// Adds the nodes that lead up to a product's output. They are numbered as they are added, so their
/// order shows in the file.
struct ProductBuilder<'a> {
    graph: &'a mut Graph,
    product: &'a Product,
}

/// An activation with its last two axes swapped, and all axes before them merged into one.
struct FlippedActivation {
    rows: ValueId,
    /// The sizes of the axes that were merged.
    batch_shape: ValueId,
    /// The sizes of the last two axes, before the swap.
    matrix_shape: ValueId,
}

impl ProductBuilder<'_> {
    /// A pointwise convolution is a product over the channels, once they are the last axis.
    fn convolution(&mut self, strides: &[i64], multiply: Node) -> Node {
        let rows = self.channels_last(strides);
        let mut result = self.multiply(rows, multiply);
        if let Some(bias) = self.graph[self.product.node].input(2) {
            result = self.add_floats(Node::new("Add", [result, bias]));
        }
        let last_axis = strides.len() as i64 + 1;
        let mut channels_first = vec![0, last_axis];
        channels_first.extend(1..last_axis);
        Node::transpose(result, &channels_first)
    }

    /// The positions that a convolution with these strides reads, with the channels as the last axis.
    fn channels_last(&mut self, strides: &[i64]) -> ValueId {
        let spatial_axes: Vec<i64> = (2..strides.len() as i64 + 2).collect();
        let mut picked = self.product.input.activation;
        if strides.iter().any(|stride| *stride != 1) {
            let starts = self.ints(&vec![0; strides.len()]);
            let ends = self.ints(&vec![i64::MAX; strides.len()]);
            let axes = self.ints(&spatial_axes);
            let steps = self.ints(strides);
            picked = self.add_floats(Node::new("Slice", [picked, starts, ends, axes, steps]));
        }
        let order = [&[0][..], &spatial_axes, &[1]].concat();
        self.add_floats(Node::transpose(picked, &order))
    }

    /// W × X = (Xᵀ × Wᵀ)ᵀ.
    fn left_product(&mut self, multiply: Node) -> Node {
        let flipped = self.flipped_activation();
        let flipped_result = self.multiply(flipped.rows, multiply);
        let height = self.ints(&[self.product.output_channels(self.graph) as i64]);
        let width = self.slice(flipped.matrix_shape, 1, 2);
        let result = self.add_floats(Node::transpose(flipped_result, &[0, 2, 1]));
        let shape = self.concat(&[flipped.batch_shape, height, width]);
        self.reshape(result, shape)
    }

    /// A Transpose must know its input's rank, so the activation is first given three axes.
    fn flipped_activation(&mut self) -> FlippedActivation {
        let activation = self.product.input.activation;
        let shape = self.add_sizes(Node::new("Shape", [activation]));
        let batch_shape = self.slice(shape, 0, -2);
        let matrix_shape = self.slice(shape, -2, i64::MAX);
        let batch_size = self.add_sizes(Node::new("ReduceProd", [batch_shape]));
        // This makes a column of a vector. For any other activation the slice drops it again.
        let one = self.ints(&[1]);
        let padded_shape = self.concat(&[batch_size, matrix_shape, one]);
        let stacked_shape = self.slice(padded_shape, 0, 3);
        let stacked = self.add_floats(self.reshape(activation, stacked_shape));
        FlippedActivation {
            rows: self.add_floats(Node::transpose(stacked, &[0, 2, 1])),
            batch_shape,
            matrix_shape,
        }
    }

    /// The weight's leading axes of size one broadcast into the result.
    fn broadcast_product(&mut self, multiply: Node) -> Node {
        let leading_axes = self.product.weight.shape(self.graph).len() - 2;
        let result = self.add_floats(multiply);
        let shape = self.add_sizes(Node::new("Shape", [result]));
        let ones = self.ints(&vec![1; leading_axes]);
        let matrix_shape = self.slice(shape, -2, i64::MAX);
        Node::new("Expand", [result, self.concat(&[ones, matrix_shape])])
    }

    fn multiply(&mut self, rows: ValueId, mut multiply: Node) -> ValueId {
        multiply.inputs[0] = Some(rows);
        self.add_floats(multiply)
    }

    fn reshape(&self, value: ValueId, shape: ValueId) -> Node {
        let node = Node::new("Reshape", [value, shape]);
        // Without this, the size of an empty axis would mean "as in the input".
        if self.graph.opset(STANDARD) >= Some(14) {
            return node.with_int("allowzero", 1);
        }
        node
    }

    fn slice(&mut self, shape: ValueId, start: i64, end: i64) -> ValueId {
        let start = self.ints(&[start]);
        let end = self.ints(&[end]);
        self.add_sizes(Node::new("Slice", [shape, start, end]))
    }

    fn concat(&mut self, shapes: &[ValueId]) -> ValueId {
        self.add_sizes(Node::new("Concat", shapes.iter().copied()).with_int("axis", 0))
    }

    fn ints(&mut self, values: &[i64]) -> ValueId {
        let tensor = TensorProto::from_ints(values);
        self.graph
            .derive_initializer(self.product.output, "_dims", tensor)
    }

    fn add_floats(&mut self, node: Node) -> ValueId {
        self.add(node, self.product.weight.element)
    }

    fn add_sizes(&mut self, node: Node) -> ValueId {
        self.add(node, DataType::Int64)
    }

    fn add(&mut self, node: Node, element: DataType) -> ValueId {
        let output = &self.graph[self.product.output];
        let name = format!("{}_{}", output.name, node.op_type());
        self.graph.emit(output.scope, node, &name, element)
    }
}
