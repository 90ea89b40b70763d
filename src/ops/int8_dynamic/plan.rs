//! Decides which nodes are quantized, and in which form each needs its weights.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::options::{DynamicOperator, Int8Dynamic};
use super::replacement::{DynamicReplacement, WeightInput};
use crate::analysis::roles::{self, Roles};
use crate::kernels::int8::Scheme;
use crate::onnx::{DataType, Flow, NodeId, ValueId, Weight};
use crate::ops::shared::codes::{Granularity, Int8Form};
use crate::ops::shared::fragile::FragileLayers;
use crate::ops::shared::pass::Pass;
use crate::ops::shared::products;
use crate::ops::shared::tables::{Tables, embeddings};

/// Why a node stays in float.
enum StaysFloat {
    /// The report gives this reason for the node's weights.
    Because(&'static str),
    /// It has no weight of its own to report.
    MultipliesActivations,
}

type WeightInputs = Result<Vec<WeightInput>, StaysFloat>;

struct DynamicPlanner<'a> {
    pass: &'a Pass<'a>,
    options: &'a Int8Dynamic,
    weight_scheme: Scheme,
    /// For tables and left operands, which take the unsigned type of activations.
    table_scheme: Scheme,
    roles: &'a Roles,
    tables: Tables<'a>,
    fragile: FragileLayers,
    embeddings: HashSet<ValueId>,
    /// The MatMuls that were split from a Gemm.
    from_gemm: HashSet<NodeId>,
}

/// The replacements, in the order in which to emit them.
pub fn plan(pass: &mut Pass, options: &Int8Dynamic) -> Result<Vec<DynamicReplacement>> {
    let mut nodes = pass.select(|graph, node| {
        DynamicOperator::of(&graph[node]).is_some_and(|operator| options.quantizes(operator))
    });
    let from_gemm = split_gemms(pass, options);
    nodes.extend(&from_gemm);

    let flow = Flow::of(&pass.graph);
    let roles = Roles::of(&pass.graph, &flow);
    let planner = DynamicPlanner::new(pass, options, &flow, &roles, &from_gemm)?;
    let mut replacements = Vec::new();
    let mut reasons = Vec::new();
    for node in nodes {
        let Some(mut replacement) = planner.without_weights(node) else {
            continue;
        };
        match planner.weights_for(&replacement)? {
            Ok(weights) => {
                replacement.weights = weights;
                replacements.push(replacement);
            }
            Err(StaysFloat::Because(reason)) => reasons.push((node, reason)),
            Err(StaysFloat::MultipliesActivations) => {}
        }
    }
    for (node, reason) in reasons {
        pass.leave_node(node, reason);
    }

    // A Transpose only passes on the codes of others.
    if replacements
        .iter()
        .all(|node| node.operator == DynamicOperator::Transpose)
    {
        return Ok(Vec::new());
    }
    share_first_forms(&mut replacements);
    // Nodes that pass codes on come before those that may read them.
    replacements.sort_by_key(|node| match node.operator {
        DynamicOperator::Gather => 0,
        DynamicOperator::Transpose => 1,
        _ => 2,
    });
    Ok(replacements)
}

/// Splits each Gemm that is to be quantized, and returns the new MatMuls.
fn split_gemms(pass: &mut Pass, options: &Int8Dynamic) -> Vec<NodeId> {
    let splits = products::split_gemms(pass, |pass, gemm| {
        options.quantizes(DynamicOperator::Gemm)
            && (options.activation_matmuls || products::has_weight(pass, gemm))
    });
    splits.into_iter().map(|(_, matmul)| matmul).collect()
}

/// Stores a shared weight once, in the form of its first reader, wherever later readers can use that.
fn share_first_forms(replacements: &mut [DynamicReplacement]) {
    let mut first_forms: HashMap<Weight, Int8Form> = HashMap::new();
    for replacement in replacements {
        for input in &mut replacement.weights {
            let first = *first_forms.entry(input.form.weight).or_insert(input.form);
            if can_read(replacement.operator, input.index, first.granularity) {
                input.form = first;
            }
        }
    }
}

/// Whether an input takes codes of any scheme, given this granularity.
fn can_read(operator: DynamicOperator, index: usize, granularity: Granularity) -> bool {
    let is_right_operand = operator == DynamicOperator::MatMul && index == 1;
    match granularity {
        Granularity::WholeTensor => {
            is_right_operand || matches!(operator, DynamicOperator::Gather | DynamicOperator::Conv)
        }
        Granularity::PerChannel { .. } => is_right_operand,
        Granularity::PerDirection { .. } => false,
    }
}

fn per_tensor(index: usize, weight: Weight, scheme: Scheme) -> WeightInput {
    let form = Int8Form {
        weight,
        scheme,
        granularity: Granularity::WholeTensor,
    };
    WeightInput { index, form }
}

impl<'a> DynamicPlanner<'a> {
    fn new(
        pass: &'a Pass<'a>,
        options: &'a Int8Dynamic,
        flow: &Flow,
        roles: &'a Roles,
        from_gemm: &[NodeId],
    ) -> Result<Self> {
        let weight_scheme = options.weight_scheme(&pass.graph);
        Ok(Self {
            pass,
            options,
            weight_scheme,
            table_scheme: Scheme {
                signed: false,
                symmetric: !weight_scheme.signed && weight_scheme.symmetric,
                reduced: false,
                wide: false,
            },
            roles,
            tables: Tables::new(pass, flow, roles),
            fragile: FragileLayers::find(pass, flow, roles)?,
            embeddings: embeddings(&pass.graph, &HashSet::new()),
            from_gemm: from_gemm.iter().copied().collect(),
        })
    }

    /// `None` unless the node computes floats.
    fn without_weights(&self, node: NodeId) -> Option<DynamicReplacement> {
        let graph = &self.pass.graph;
        let output = *graph[node].outputs.iter().flatten().next()?;
        let element = graph[output].ty.element()?;
        if !element.widens_to_float() {
            return None;
        }
        Some(DynamicReplacement {
            node,
            operator: DynamicOperator::of(&graph[node])?,
            output,
            element,
            weights: Vec::new(),
        })
    }

    /// Fails only if a tensor cannot be read.
    fn weights_for(&self, replacement: &DynamicReplacement) -> Result<WeightInputs> {
        let node = replacement.node;
        if self.roles.exact[replacement.output.0] {
            return Ok(Err(StaysFloat::Because(roles::EXACT)));
        }
        if let Some(reason) = self.fragile.reason_to_leave(replacement.output) {
            return Ok(Err(StaysFloat::Because(reason)));
        }
        Ok(match replacement.operator {
            DynamicOperator::Gather => match self.tables.of(node)? {
                Ok(table) => Ok(vec![per_tensor(0, table, self.table_scheme)]),
                Err(reason) => Err(StaysFloat::Because(reason)),
            },
            DynamicOperator::Transpose => Ok(Vec::new()),
            DynamicOperator::MatMul | DynamicOperator::Gemm => self.matmul(node),
            DynamicOperator::Conv => self.conv(node),
            _ if replacement.element != DataType::Float => {
                Err(StaysFloat::Because("its 8-bit operator needs float32"))
            }
            DynamicOperator::Lstm => self.lstm(node),
            DynamicOperator::Attention => self.attention(node),
            DynamicOperator::EmbedLayerNormalization => self.embed_layer_norm(node),
        })
    }

    fn required_weight(&self, node: NodeId, index: usize) -> Result<Weight, StaysFloat> {
        let weight = self.pass.float_weight(node, index);
        weight.ok_or(StaysFloat::Because(roles::NOT_CONSTANT))
    }

    /// The right operand of a product. The runtime takes scales for columns only from a plain matrix.
    fn right_operand(&self, weight: Weight) -> WeightInput {
        let mut input = per_tensor(1, weight, self.weight_scheme);
        if self.options.per_channel && weight.shape(&self.pass.graph).len() == 2 {
            input.form.granularity = Granularity::PerChannel { axis: 1 };
        }
        input
    }

    fn matmul(&self, node: NodeId) -> WeightInputs {
        if let Some(weight) = self.pass.float_weight(node, 1) {
            if !self.is_tied_to_embedding(node, weight) {
                return Ok(vec![self.right_operand(weight)]);
            }
        } else if let Some(weight) = products::left_weight(self.pass, node) {
            return Ok(vec![per_tensor(0, weight, self.table_scheme)]);
        }
        if self.options.activation_matmuls {
            Ok(Vec::new())
        } else {
            Err(StaysFloat::MultipliesActivations)
        }
    }

    /// A tied output layer reads the embedding's codes through its Transpose, like an activation.
    fn is_tied_to_embedding(&self, matmul: NodeId, weight: Weight) -> bool {
        weight.transposed
            && self.embeddings.contains(&weight.source)
            && self.options.quantizes(DynamicOperator::Gather)
            && self.options.quantizes(DynamicOperator::Transpose)
            && !self.from_gemm.contains(&matmul)
    }

    fn conv(&self, node: NodeId) -> WeightInputs {
        let kernel = self.required_weight(node, 1)?;
        Ok(vec![per_tensor(1, kernel, self.weight_scheme)])
    }

    fn lstm(&self, id: NodeId) -> WeightInputs {
        let graph = &self.pass.graph;
        let node = &graph[id];
        if node.is_set("layout") || node.int("hidden_size").is_none() {
            return Err(StaysFloat::Because(
                "DynamicQuantizeLSTM needs the default layout and a hidden_size",
            ));
        }
        let per_channel = self.options.per_channel;
        // The runtime's kernel wants one zero point for all channels.
        let scheme = Scheme {
            signed: true,
            symmetric: self.weight_scheme.symmetric || per_channel,
            reduced: self.weight_scheme.reduced,
            wide: false,
        };
        let mut inputs = Vec::new();
        for index in [1, 2] {
            let weight = self.required_weight(id, index)?;
            if weight.shape(graph).len() != 3 {
                return Err(StaysFloat::Because("a malformed LSTM"));
            }
            let form = Int8Form {
                weight,
                scheme,
                granularity: Granularity::PerDirection { per_channel },
            };
            inputs.push(WeightInput { index, form });
        }
        Ok(inputs)
    }

    fn attention(&self, id: NodeId) -> WeightInputs {
        let node = &self.pass.graph[id];
        let has_bias = node.input(2).is_some();
        let has_later_inputs = node.inputs.iter().skip(5).any(Option::is_some);
        let has_later_attributes = node.attribute("qkv_hidden_sizes").is_some()
            || node.attribute("rotary_embedding_dim").is_some()
            || node.is_set("do_rotary")
            || node.is_set("past_present_share_buffer");
        if !has_bias || has_later_inputs || has_later_attributes {
            return Err(StaysFloat::Because(
                "QAttention lacks a feature of this Attention",
            ));
        }
        Ok(vec![self.right_operand(self.required_weight(id, 1)?)])
    }

    fn embed_layer_norm(&self, id: NodeId) -> WeightInputs {
        let node = &self.pass.graph[id];
        if node.input(8).is_some() || node.output(2).is_some() {
            return Err(StaysFloat::Because(
                "QEmbedLayerNormalization takes no positions and returns no sum",
            ));
        }
        // These are the tables of words, positions and segments, then gamma and beta.
        let mut inputs = Vec::new();
        for index in 2..=6 {
            if node.input(index).is_some() {
                let weight = self.required_weight(id, index)?;
                inputs.push(per_tensor(index, weight, self.table_scheme));
            }
        }
        Ok(inputs)
    }
}
