//! Decides which nodes are quantized, and in which form each needs its weights.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::Result;

use super::request::{Layout, Request};
use super::{Int8Dynamic, Target};
use crate::kernels::int8::Scheme;
use crate::onnx::{DataType, Flow, Graph, NodeId, ValueId, Weight};
use crate::ops::shared::pass::Pass;
use crate::ops::shared::products;
use crate::ops::shared::roles::{self, Roles};
use crate::ops::shared::tables::Tables;

pub struct Site {
    pub node: NodeId,
    pub target: Target,
    pub output: ValueId,
    pub element: DataType,
    /// By the position of the input.
    pub weights: Vec<(usize, Request)>,
}

/// The weights that a node needs, or why it stays in float.
type Verdict = Result<Vec<(usize, Request)>, &'static str>;

struct Planner<'a> {
    pass: &'a Pass<'a>,
    options: &'a Int8Dynamic,
    weight_scheme: Scheme,
    /// For tables and left operands, which take the unsigned type of activations.
    table_scheme: Scheme,
    roles: &'a Roles,
    tables: Tables<'a>,
    feeds_log: Vec<bool>,
    embeddings: HashSet<ValueId>,
    from_gemm: BTreeSet<NodeId>,
}

/// Sites are in the order in which to emit them: those that pass codes on come first.
pub fn plan(pass: &mut Pass, options: &Int8Dynamic) -> Result<Vec<Site>> {
    let wanted = |graph: &Graph, node: NodeId| {
        target_of(graph, node).is_some_and(|target| options.ops.contains(&target))
    };
    let mut nodes = pass.select(wanted);
    let splits = |pass: &Pass, node| {
        options.ops.contains(&Target::Gemm)
            && (options.activation_matmuls || products::has_weight(pass, node))
    };
    let from_gemm: Vec<NodeId> = products::split_gemms(pass, splits)
        .into_iter()
        .map(|(_, matmul)| matmul)
        .collect();
    nodes.extend(&from_gemm);

    let graph = &pass.graph;
    let (flow, signed) = (Flow::of(graph), options.is_signed(graph));
    let roles = Roles::of(graph, &flow);
    let weight_scheme = options.scheme(signed);
    let planner = Planner {
        pass,
        options,
        weight_scheme,
        table_scheme: Scheme {
            signed: false,
            symmetric: !signed && weight_scheme.symmetric,
            reduced: false,
        },
        tables: Tables::new(pass, &flow, &roles),
        roles: &roles,
        feeds_log: roles::feeds_log(graph, &flow),
        embeddings: products::embeddings(graph, &HashSet::new()),
        from_gemm: from_gemm.into_iter().collect(),
    };
    let (mut sites, mut refusals) = (Vec::new(), Vec::new());
    for node in nodes {
        let Some((target, output)) =
            target_of(graph, node).zip(graph[node].outputs.iter().find_map(|output| *output))
        else {
            continue;
        };
        let Some(element) = graph[output]
            .ty
            .element()
            .filter(|element| element.widens_to_float())
        else {
            continue;
        };
        match planner.judge(node, target, output, element)? {
            Ok(weights) => sites.push(Site {
                node,
                target,
                output,
                element,
                weights,
            }),
            Err(reason) => refusals.push((node, reason)),
        }
    }
    refusals
        .into_iter()
        .filter(|(_, reason)| !reason.is_empty())
        .for_each(|(node, reason)| pass.leave_node(node, reason));
    share_first_forms(&mut sites);
    sites.sort_by_key(|site| {
        (
            site.target != Target::Gather,
            site.target != Target::Transpose,
        )
    });
    if sites.iter().all(|site| site.target == Target::Transpose) {
        sites.clear();
    }
    Ok(sites)
}

fn target_of(graph: &Graph, node: NodeId) -> Option<Target> {
    Some(
        match (graph[node].standard_op(), graph[node].microsoft_op()) {
            ("MatMul", _) => Target::MatMul,
            ("Conv", _) => Target::Conv,
            ("Gather", _) => Target::Gather,
            ("Transpose", _) => Target::Transpose,
            ("LSTM", _) => Target::Lstm,
            (_, "Attention") => Target::Attention,
            (_, "EmbedLayerNormalization") => Target::EmbedLayerNormalization,
            _ => return None,
        },
    )
}

/// Stores a shared weight once, in the form of its first reader, wherever later readers can use that.
fn share_first_forms(sites: &mut [Site]) {
    let mut first_forms: HashMap<Weight, Request> = HashMap::new();
    for site in sites {
        for (index, request) in &mut site.weights {
            let first = *first_forms.entry(request.weight).or_insert(*request);
            let fits = match (site.target, *index) {
                (Target::MatMul, 1) => {
                    matches!(first.layout, Layout::PerTensor | Layout::PerColumn)
                }
                (Target::Gather | Target::Conv, _) => first.layout == Layout::PerTensor,
                _ => false,
            };
            if fits {
                *request = first;
            }
        }
    }
}

impl Planner<'_> {
    fn judge(
        &self,
        node: NodeId,
        target: Target,
        output: ValueId,
        element: DataType,
    ) -> Result<Verdict> {
        Ok(match target {
            _ if self.roles.exact[output.0] => Err(roles::EXACT),
            Target::Gather => self.tables.of(node)?.map(|weight| {
                vec![(
                    0,
                    Request {
                        weight,
                        scheme: self.table_scheme,
                        layout: Layout::PerTensor,
                    },
                )]
            }),
            Target::Transpose => Ok(Vec::new()),
            Target::MatMul | Target::Gemm => self.matmul(node, output),
            Target::Conv => self
                .weight(node, 1, self.weight_scheme)
                .map(|request| vec![(1, request)]),
            _ if element != DataType::Float => Err("its 8-bit operator needs float32"),
            Target::Lstm => self.lstm(node),
            Target::Attention => self.attention(node),
            Target::EmbedLayerNormalization => self.embed_layer_norm(node),
        })
    }

    fn weight(&self, node: NodeId, index: usize, scheme: Scheme) -> Result<Request, &'static str> {
        let weight = self
            .pass
            .float_weight(node, index)
            .ok_or(roles::NOT_CONSTANT)?;
        Ok(Request {
            weight,
            scheme,
            layout: Layout::PerTensor,
        })
    }

    /// The right operand of a product. The runtime takes scales for columns only from a plain matrix.
    fn right_weight(&self, node: NodeId) -> Result<Request, &'static str> {
        let request = self.weight(node, 1, self.weight_scheme)?;
        let per_column =
            self.options.per_channel && request.weight.shape(&self.pass.graph).len() == 2;
        Ok(if per_column {
            Request {
                layout: Layout::PerColumn,
                ..request
            }
        } else {
            request
        })
    }

    fn matmul(&self, node: NodeId, output: ValueId) -> Verdict {
        let is_tied = |weight: Weight| {
            weight.transposed
                && self.embeddings.contains(&weight.source)
                && [Target::Gather, Target::Transpose]
                    .iter()
                    .all(|target| self.options.ops.contains(target))
                && !self.from_gemm.contains(&node)
        };
        match (
            self.right_weight(node),
            products::left_weight(self.pass, node),
        ) {
            // A tied output layer reads the embedding's codes through its Transpose, like an activation.
            (Ok(request), _) if !is_tied(request.weight) => Ok(vec![(1, request)]),
            (Err(_), Some(_)) if self.feeds_log[output.0] => Err(roles::FILTER_BANK),
            (Err(_), Some(weight)) => Ok(vec![(
                0,
                Request {
                    weight,
                    scheme: self.table_scheme,
                    layout: Layout::PerTensor,
                },
            )]),
            _ if self.options.activation_matmuls => Ok(Vec::new()),
            _ => Err(""),
        }
    }

    fn lstm(&self, id: NodeId) -> Verdict {
        let (graph, node) = (&self.pass.graph, &self.pass.graph[id]);
        if node.int("layout").unwrap_or(0) != 0 || node.int("hidden_size").is_none() {
            return Err("DynamicQuantizeLSTM needs the default layout and a hidden_size");
        }
        // The runtime's kernel wants one zero point for all channels.
        let scheme = Scheme {
            signed: true,
            symmetric: self.weight_scheme.symmetric || self.options.per_channel,
            ..self.weight_scheme
        };
        let layout = Layout::Recurrent {
            per_channel: self.options.per_channel,
        };
        let gates = |index| {
            let request = self.weight(id, index, scheme)?;
            if request.weight.shape(graph).len() == 3 {
                Ok((index, Request { layout, ..request }))
            } else {
                Err("a malformed LSTM")
            }
        };
        [1, 2].into_iter().map(gates).collect()
    }

    fn attention(&self, id: NodeId) -> Verdict {
        let node = &self.pass.graph[id];
        let has_more = node.inputs.iter().skip(5).any(Option::is_some)
            || ["qkv_hidden_sizes", "rotary_embedding_dim"]
                .iter()
                .any(|name| node.attribute(name).is_some())
            || ["do_rotary", "past_present_share_buffer"]
                .iter()
                .any(|name| node.int(name).unwrap_or(0) != 0);
        if has_more || node.input(2).is_none() {
            return Err("QAttention lacks a feature of this Attention");
        }
        Ok(vec![(1, self.right_weight(id)?)])
    }

    fn embed_layer_norm(&self, id: NodeId) -> Verdict {
        let node = &self.pass.graph[id];
        if node.input(8).is_some() || node.output(2).is_some() {
            return Err("QEmbedLayerNormalization takes no positions and returns no sum");
        }
        let present = (2..=6).filter(|index| node.input(*index).is_some());
        present
            .map(|index| Ok((index, self.weight(id, index, self.table_scheme)?)))
            .collect()
    }
}
