//! Finds every tensor of a model, wherever the format allows one.

use anyhow::Result;

use super::proto::{AttributeProto, GraphProto, NodeProto, SparseTensorProto};
use super::{ModelProto, Piece, TensorProto};

pub struct Found<'a> {
    pub tensor: &'a mut TensorProto,
    /// What to call the tensor when it has no name: the output of the node that holds it.
    owner: &'a str,
    /// onnx loads external data only for initializers and the attributes of nodes.
    pub may_be_external: bool,
}

impl Found<'_> {
    pub fn label(&self) -> String {
        if self.tensor.name().is_empty() {
            self.owner
        } else {
            self.tensor.name()
        }
        .to_owned()
    }
}

/// The tensors in a fixed order.
pub fn tensors(model: &mut ModelProto) -> Vec<Found<'_>> {
    let mut found = Vec::new();
    for graph in model.graph.iter_mut() {
        in_graph(graph, true, &mut found);
    }
    for function in &mut model.functions {
        in_nodes(&mut function.node, true, &mut found);
        in_attributes(&mut function.attribute_proto, "", false, &mut found);
    }
    for training in &mut model.training_info {
        for graph in training
            .initialization
            .iter_mut()
            .chain(&mut training.algorithm)
        {
            in_graph(graph, false, &mut found);
        }
    }
    found
}

pub fn pieces_of(model: &mut ModelProto) -> Vec<Piece> {
    tensors(model)
        .into_iter()
        .flat_map(|found| found.tensor.pieces.clone())
        .collect()
}

/// The pieces that an encoded canonical model reads, also through its expressions.
pub fn stored_pieces(encoded: &[u8]) -> Result<Vec<Piece>> {
    let mut model: ModelProto = prost::Message::decode(encoded)?;
    let mut pieces = Vec::new();
    for found in tensors(&mut model) {
        found.tensor.collect_pieces(&mut pieces);
    }
    Ok(pieces)
}

impl TensorProto {
    /// Adds its own pieces, or those that its expression reads.
    pub fn collect_pieces(&self, pieces: &mut Vec<Piece>) {
        pieces.extend_from_slice(&self.pieces);
        for operand in self
            .expression
            .iter()
            .flat_map(|expression| &expression.operands)
        {
            operand.collect_pieces(pieces);
        }
    }
}

/// The encoded canonical model after `change` has seen each of its tensors.
pub fn map_tensors(
    encoded: &[u8],
    change: impl FnMut(&mut TensorProto) -> Result<()>,
) -> Result<Vec<u8>> {
    let mut model: ModelProto = prost::Message::decode(encoded)?;
    try_each(&mut model, change)?;
    Ok(prost::Message::encode_to_vec(&model))
}

/// Applies `change` to each tensor, naming the tensor in any error.
pub fn try_each(
    model: &mut ModelProto,
    mut change: impl FnMut(&mut TensorProto) -> Result<()>,
) -> Result<()> {
    for found in tensors(model) {
        change(found.tensor)
            .map_err(|error| error.context(format!("tensor `{}`", found.label())))?;
    }
    Ok(())
}

fn in_graph<'a>(graph: &'a mut GraphProto, may_be_external: bool, found: &mut Vec<Found<'a>>) {
    found.extend(graph.initializer.iter_mut().map(|tensor| Found {
        tensor,
        owner: "",
        may_be_external,
    }));
    in_sparse(graph.sparse_initializer.iter_mut(), "", found);
    in_nodes(&mut graph.node, may_be_external, found);
}

fn in_nodes<'a>(nodes: &'a mut [NodeProto], may_be_external: bool, found: &mut Vec<Found<'a>>) {
    for node in nodes {
        in_attributes(
            &mut node.attribute,
            node.output.first().map_or("", String::as_str),
            may_be_external,
            found,
        );
    }
}

fn in_attributes<'a>(
    attributes: &'a mut [AttributeProto],
    owner: &'a str,
    may_be_external: bool,
    found: &mut Vec<Found<'a>>,
) {
    for attribute in attributes {
        let dense = attribute
            .t
            .as_deref_mut()
            .into_iter()
            .chain(&mut attribute.tensors);
        found.extend(dense.map(|tensor| Found {
            tensor,
            owner,
            may_be_external,
        }));
        in_sparse(
            attribute
                .sparse_tensor
                .as_deref_mut()
                .into_iter()
                .chain(&mut attribute.sparse_tensors),
            owner,
            found,
        );
        for graph in attribute
            .g
            .as_deref_mut()
            .into_iter()
            .chain(&mut attribute.graphs)
        {
            in_graph(graph, may_be_external, found);
        }
    }
}

fn in_sparse<'a>(
    sparse: impl Iterator<Item = &'a mut SparseTensorProto>,
    owner: &'a str,
    found: &mut Vec<Found<'a>>,
) {
    let parts = sparse.flat_map(|sparse| sparse.values.iter_mut().chain(&mut sparse.indices));
    found.extend(parts.map(|tensor| Found {
        tensor,
        owner,
        may_be_external: false,
    }));
}
