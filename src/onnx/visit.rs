//! Finds every tensor of a model, wherever the format allows one.
//!
//! The order is fixed, since it decides where tensors lie in data files: a graph's initializers, its sparse
//! initializers and its nodes; then the functions; then the training graphs.

use anyhow::{Context, Result};
use prost::Message;

use super::encoded::{EncodedGraph, EncodedModel, GraphEncoder, GraphSink, has_nested_attribute};
use super::proto::{
    AttributeProto, GraphProto, ModelProto, NodeProto, Piece, SparseTensorProto, TensorProto,
    ValueInfoProto,
};

pub struct FoundTensor<'a> {
    pub tensor: &'a mut TensorProto,
    /// What to call the tensor when it has no name: the output of the node that holds it.
    owner: &'a str,
    /// onnx loads external data only for initializers and the attributes of nodes.
    pub may_be_external: bool,
}

impl FoundTensor<'_> {
    fn label(&self) -> &str {
        match self.tensor.name() {
            "" => self.owner,
            name => name,
        }
    }
}

/// Who wrote an encoded model.
#[derive(Clone, Copy, PartialEq)]
pub enum Encoding {
    /// prost did, so what does not change can be copied.
    Canonical,
    /// Another program did, so all of it has to be encoded again.
    Foreign,
}

/// The encoded canonical model after `change` has seen each of its tensors.
pub fn map_tensors(
    encoded: &[u8],
    mut change: impl FnMut(&mut TensorProto) -> Result<()>,
) -> Result<Vec<u8>> {
    rewrite_tensors(encoded, Encoding::Canonical, |found| change(found.tensor))
}

/// Like `map_tensors`, for any encoding. An error names its tensor.
pub fn rewrite_tensors(
    encoded: &[u8],
    encoding: Encoding,
    mut change: impl FnMut(&mut FoundTensor) -> Result<()>,
) -> Result<Vec<u8>> {
    let mut change_all = |tensors: TensorList| -> Result<()> {
        for mut found in tensors.0 {
            change(&mut found).with_context(|| format!("tensor `{}`", found.label()))?;
        }
        Ok(())
    };
    let mut model = EncodedModel::split(encoded)?;
    let main = model.graph.context("the model has no graph")?;
    let main = EncodedGraph::split(&main)?;
    let mut encoder = GraphEncoder::starting_from(main.rest);
    for tensor in main.initializers {
        let mut tensor = TensorProto::decode(tensor)?;
        change_all(TensorList::of_initializer(&mut tensor))?;
        encoder.push_initializer(tensor);
    }
    change_all(TensorList::of_graph(&mut encoder.rest))?;
    for node in main.nodes {
        if encoding == Encoding::Canonical && !has_nested_attribute(node) {
            encoder.copy_node(node);
            continue;
        }
        let mut node = NodeProto::decode(node)?;
        change_all(TensorList::of_node(&mut node))?;
        encoder.push_node(node);
    }
    for declared in main.value_infos {
        encoder.push_value_info(ValueInfoProto::decode(declared)?);
    }
    change_all(TensorList::of_model(&mut model.rest))?;
    Ok(encoder.into_model(&model.rest))
}

/// Shows each tensor of an encoded model to `look`.
pub fn each_tensor(encoded: &[u8], mut look: impl FnMut(&TensorProto)) -> Result<()> {
    let mut look_at_all = |tensors: TensorList| {
        for found in tensors.0 {
            look(found.tensor);
        }
    };
    let mut model = EncodedModel::split(encoded)?;
    let main = model.graph.unwrap_or_default();
    let mut main = EncodedGraph::split(&main)?;
    for tensor in main.initializers {
        look_at_all(TensorList::of_initializer(&mut TensorProto::decode(
            tensor,
        )?));
    }
    look_at_all(TensorList::of_graph(&mut main.rest));
    for node in main.nodes {
        if has_nested_attribute(node) {
            look_at_all(TensorList::of_node(&mut NodeProto::decode(node)?));
        }
    }
    look_at_all(TensorList::of_model(&mut model.rest));
    Ok(())
}

/// The pieces that an encoded canonical model reads, also through its expressions.
pub fn stored_pieces(encoded: &[u8]) -> Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    each_tensor(encoded, |tensor| tensor.collect_pieces(&mut pieces))?;
    Ok(pieces)
}

impl TensorProto {
    /// Adds its own pieces, or those that its expression reads.
    pub fn collect_pieces(&self, pieces: &mut Vec<Piece>) {
        pieces.extend_from_slice(&self.pieces);
        if let Some(expression) = &self.expression {
            for operand in &expression.operands {
                operand.collect_pieces(pieces);
            }
        }
    }
}

/// The tensors in one decoded part of a model.
#[derive(Default)]
struct TensorList<'a>(Vec<FoundTensor<'a>>);

impl<'a> TensorList<'a> {
    fn of_model(model: &'a mut ModelProto) -> Self {
        let mut list = model.graph.as_mut().map(Self::of_graph).unwrap_or_default();
        for function in &mut model.functions {
            for node in &mut function.node {
                list.add_node(node, true);
            }
            for default in &mut function.attribute_proto {
                list.add_attribute(default, "", false);
            }
        }
        for training in &mut model.training_info {
            for graph in training
                .initialization
                .iter_mut()
                .chain(&mut training.algorithm)
            {
                list.add_graph(graph, false);
            }
        }
        list
    }

    fn of_graph(graph: &'a mut GraphProto) -> Self {
        let mut list = Self::default();
        list.add_graph(graph, true);
        list
    }

    fn of_node(node: &'a mut NodeProto) -> Self {
        let mut list = Self::default();
        list.add_node(node, true);
        list
    }

    fn of_initializer(tensor: &'a mut TensorProto) -> Self {
        let mut list = Self::default();
        list.add(tensor, "", true);
        list
    }

    fn add(&mut self, tensor: &'a mut TensorProto, owner: &'a str, may_be_external: bool) {
        self.0.push(FoundTensor {
            tensor,
            owner,
            may_be_external,
        });
    }

    fn add_graph(&mut self, graph: &'a mut GraphProto, may_be_external: bool) {
        for tensor in &mut graph.initializer {
            self.add(tensor, "", may_be_external);
        }
        for sparse in &mut graph.sparse_initializer {
            self.add_sparse(sparse, "");
        }
        for node in &mut graph.node {
            self.add_node(node, may_be_external);
        }
    }

    fn add_node(&mut self, node: &'a mut NodeProto, may_be_external: bool) {
        let owner = node.output.first().map_or("", String::as_str);
        for attribute in &mut node.attribute {
            self.add_attribute(attribute, owner, may_be_external);
        }
    }

    fn add_attribute(
        &mut self,
        attribute: &'a mut AttributeProto,
        owner: &'a str,
        may_be_external: bool,
    ) {
        for tensor in one_and_many(&mut attribute.t, &mut attribute.tensors) {
            self.add(tensor, owner, may_be_external);
        }
        for sparse in one_and_many(&mut attribute.sparse_tensor, &mut attribute.sparse_tensors) {
            self.add_sparse(sparse, owner);
        }
        for graph in one_and_many(&mut attribute.g, &mut attribute.graphs) {
            self.add_graph(graph, may_be_external);
        }
    }

    fn add_sparse(&mut self, sparse: &'a mut SparseTensorProto, owner: &'a str) {
        for tensor in sparse.values.iter_mut().chain(&mut sparse.indices) {
            self.add(tensor, owner, false);
        }
    }
}

/// An attribute has two fields for each kind of content: one for a single item and one for a list.
fn one_and_many<'a, T>(
    one: &'a mut Option<Box<T>>,
    many: &'a mut [T],
) -> impl Iterator<Item = &'a mut T> {
    one.as_deref_mut().into_iter().chain(many)
}
