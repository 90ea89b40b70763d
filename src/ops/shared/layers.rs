//! Layers whose weights can be scaled channel by channel, which changes a model's numbers and not its function.

use anyhow::Result;

use crate::onnx::{DataType, Graph, NodeId, Type, Uses, ValueId, Weight};
use crate::tensors::{Evaluator, Function};

/// A Conv, ConvTranspose, Gemm or MatMul of a float32 activation and a weight.
#[derive(Clone, Copy)]
pub struct Layer {
    pub node: NodeId,
    pub input: ValueId,
    pub output: ValueId,
    pub weight: Weight,
    pub layout: Layout,
    /// `None` for a convolution with several input channels in each of several groups.
    pub input_channels: Option<WeightChannels>,
    pub output_channels: WeightChannels,
    /// Whether each output channel reads only one input channel.
    pub is_depthwise: bool,
}

/// Where a layer's input and output have their channels.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layout {
    /// On the second axis, before so many others.
    ChannelsFirst {
        spatial_axes: usize,
    },
    ChannelsLast,
}

/// How channels lie in a stored weight: each has `run` neighbouring values, and they repeat.
#[derive(Clone, Copy)]
pub struct WeightChannels {
    pub count: usize,
    pub run: usize,
}

impl Layer {
    pub fn all(graph: &Graph) -> Vec<Self> {
        let nodes = graph.node_ids().filter(|node| graph.is_current(*node));
        nodes.filter_map(|node| Self::at(graph, node)).collect()
    }

    pub fn at(graph: &Graph, id: NodeId) -> Option<Self> {
        let node = &graph[id];
        let (input, output) = (node.input(0)?, node.output(0)?);
        let weight = graph.weight(node.input(1)?)?;
        let tensor = weight.tensor(graph);
        if tensor.element() != DataType::Float
            || tensor.element_count() == 0
            || graph[input].ty != Type::FLOAT
            || graph.weight(input).is_some()
        {
            return None;
        }
        let shape = tensor.shape();
        let [rows, columns, window @ ..] = &shape[..] else {
            return None;
        };
        let window_size: usize = window.iter().product();
        let first = WeightChannels {
            count: *rows,
            run: columns * window_size,
        };
        let second = WeightChannels {
            count: *columns,
            run: window_size,
        };
        let is_one = |attribute| node.float(attribute).unwrap_or(1.0) == 1.0;
        let groups = usize::try_from(node.int("group").unwrap_or(1)).ok()?;

        let (input_channels, output_channels) = match (node.standard_op(), window.is_empty()) {
            ("Conv", false) if groups == 1 => (Some(second), first),
            ("Conv", false) if *columns == 1 && rows.is_multiple_of(groups) => {
                let depthwise = WeightChannels {
                    count: groups,
                    run: rows / groups * window_size,
                };
                (Some(depthwise), first)
            }
            ("Conv", false) => (None, first),
            ("ConvTranspose", false) if groups == 1 => (Some(first), second),
            ("Gemm", true) if node.is_set("transA") || !is_one("alpha") || !is_one("beta") => {
                return None;
            }
            ("Gemm" | "MatMul", true) if weight.transposed != node.is_set("transB") => {
                (Some(second), first)
            }
            ("Gemm" | "MatMul", true) => (Some(first), second),
            _ => return None,
        };
        let layout = match window.len() {
            0 => Layout::ChannelsLast,
            spatial_axes => Layout::ChannelsFirst { spatial_axes },
        };
        Some(Self {
            node: id,
            input,
            output,
            weight,
            layout,
            input_channels,
            output_channels,
            is_depthwise: groups > 1 && input_channels.is_some(),
        })
    }

    /// Whether nothing else reads its weight.
    pub fn owns_weight(&self, graph: &Graph, uses: &Uses) -> bool {
        let mut value = graph[self.node].input(1);
        while let Some(current) = value.filter(|value| uses.sole_reader(*value).is_some()) {
            if current == self.weight.source {
                return true;
            }
            value = graph.producer(current).and_then(|node| node.input(0));
        }
        false
    }

    /// The layer must own its weight.
    pub fn scale_weight(
        &self,
        graph: &mut Graph,
        tensors: Evaluator,
        channels: WeightChannels,
        factors: &[f32],
    ) -> Result<()> {
        if factors.iter().all(|factor| *factor == 1.0) {
            return Ok(());
        }
        let factors = tensors.store_floats(&[factors.len()], factors)?;
        let function = Function::Scale { run: channels.run };
        let mut scaled = tensors.derive(&function, &[self.weight.tensor(graph), &factors])?;
        graph.replace_constant(self.weight.source, scaled.remove(0));
        Ok(())
    }

    /// For each output channel, the sum of its weights, each times the entry of `inputs` for its input channel.
    /// `weights` are in the order in which they are stored.
    pub fn multiply(&self, weights: &[f32], inputs: &[f64]) -> Vec<f64> {
        let mut sums = vec![0.0; self.output_channels.count];
        if let Some(input_channels) = self.input_channels {
            for (index, weight) in weights.iter().enumerate() {
                sums[self.output_channels.of(index)] +=
                    f64::from(*weight) * inputs[input_channels.of(index)];
            }
        }
        sums
    }

    /// Whether the node has an input for a bias, which a MatMul lacks.
    pub fn takes_bias(&self, graph: &Graph) -> bool {
        graph[self.node].standard_op() != "MatMul"
    }

    /// One value for each output channel, which is zero if it has no bias. `None` if the bias is computed, or varies
    /// along another axis.
    pub fn bias(&self, graph: &Graph, tensors: Evaluator) -> Result<Option<Vec<f32>>> {
        let count = self.output_channels.count;
        let Some(bias) = graph[self.node].input(2) else {
            return Ok(Some(vec![0.0; count]));
        };
        // Some exporters list every weight and bias as an input too.
        match graph.weight(bias).map(|bias| bias.tensor(graph)) {
            Some(tensor) if Layout::ChannelsLast.broadcasts(&tensor.shape(), count) => {
                let values = tensors.read_floats(tensor)?;
                Ok(Some(values.into_iter().cycle().take(count).collect()))
            }
            _ => Ok(None),
        }
    }

    /// The layer must take a bias.
    pub fn set_bias(&self, graph: &mut Graph, tensors: Evaluator, bias: &[f32]) -> Result<ValueId> {
        let tensor = tensors.store_floats(&[bias.len()], bias)?;
        Ok(graph.set_constant_input(self.node, 2, "_bias", tensor))
    }
}

impl WeightChannels {
    /// The channel of the stored value at `index`.
    pub fn of(self, index: usize) -> usize {
        index / self.run % self.count
    }
}

impl Layout {
    /// The shape in which one value for each channel broadcasts over an activation.
    pub fn vector_shape(self, count: usize) -> Vec<usize> {
        let mut shape = vec![count];
        if let Self::ChannelsFirst { spatial_axes } = self {
            shape.resize(1 + spatial_axes, 1);
        }
        shape
    }

    /// One value for each channel, if `value` is a fixed float32 constant that varies along no other axis.
    pub fn channel_values(
        self,
        graph: &Graph,
        tensors: Evaluator,
        value: ValueId,
        count: usize,
    ) -> Result<Option<Vec<f32>>> {
        match graph.fixed_constant(value) {
            Some(tensor) if self.is_channel_vector(graph, value, count) => {
                let values = tensors.read_floats(tensor)?;
                Ok(Some(values.into_iter().cycle().take(count).collect()))
            }
            _ => Ok(None),
        }
    }

    /// Whether [`Self::channel_values`] has an answer.
    pub fn is_channel_vector(self, graph: &Graph, value: ValueId, count: usize) -> bool {
        graph.fixed_constant(value).is_some_and(|tensor| {
            tensor.element() == DataType::Float && self.broadcasts(&tensor.shape(), count)
        })
    }

    /// Whether a constant of this shape has one value for each channel or one for all, and adds no axis.
    fn broadcasts(self, shape: &[usize], count: usize) -> bool {
        let mut full = self.vector_shape(count);
        if self != Self::ChannelsLast {
            full.insert(0, 1);
        }
        let mut sizes = shape.iter().rev().zip(full.iter().rev());
        shape.len() <= full.len() && sizes.all(|(size, full)| *size == 1 || size == full)
    }
}
