//! What each opset changed in the form or meaning of an operator. Most changes only add a type, or an option whose
//! default is the old behaviour, and are not here.

use anyhow::{Context, Result, bail, ensure};

use super::graph::Graph;
use super::ids::{NodeId, ValueId};
use super::node::Node;
use super::origins::Through;
use super::proto::{DataType, TensorProto};
use super::shape::{Dim, Shapes};
use super::types::Type;

const EXPERIMENTAL: &[&str] = &[
    "Affine",
    "Crop",
    "DynamicSlice",
    "GRUUnit",
    "GivenTensorFill",
    "ImageScaler",
    "ParametricSoftplus",
    "Scale",
    "ScaledTanh",
];

/// As of ONNX Runtime 1.23, the first to load opset 23.
const WITHOUT_KERNEL_IN_22: &[&str] = &[
    "GlobalLpPool",
    "LpNormalization",
    "MaxRoiPool",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "RoiAlign",
];

/// Whether knowing shapes helps to convert this node, which is at `opset`.
pub fn needs_shapes(node: &Node, opset: i64) -> bool {
    match node.standard_op() {
        "Softmax" | "LogSoftmax" | "Hardmax" => opset < 13,
        "Resize" => opset < 18 && node.input(3).is_some(),
        "GroupNormalization" => opset < 21,
        _ => false,
    }
}

pub struct NodeUpgrade<'a> {
    pub graph: &'a mut Graph,
    pub id: NodeId,
    /// Of the graph before any conversion.
    pub shapes: Option<&'a Shapes>,
}

impl NodeUpgrade<'_> {
    /// Converts the node from the opset before `version`.
    pub fn convert_to(&mut self, version: i64) -> Result<()> {
        match (version, self.graph[self.id].standard_op()) {
            (9, "Scan") => bail!("opset 9 dropped its batch axis"),
            (9, "MeanVarianceNormalization") => bail!("opset 9 redefined it"),
            (9, "BatchNormalization") => {
                let spatial = self.node().take_attribute("spatial");
                ensure!(
                    spatial.is_none_or(|spatial| spatial.i() == 1),
                    "opset 9 dropped `spatial = 0`"
                );
            }
            (9, "Upsample") => {
                let scales = self.node().take_attribute("scales");
                let scales = scales.context("it has no scales")?;
                self.append_input("scales", TensorProto::from_floats(&scales.floats));
            }

            (10, op) if EXPERIMENTAL.contains(&op) => {
                bail!("opset 10 dropped this experimental operator")
            }
            (10, "Slice") => {
                self.move_ints_to_input("starts");
                self.move_ints_to_input("ends");
                self.move_ints_to_input("axes");
            }
            (10, "TopK") => {
                let count = self.node().take_attribute("k").context("it has no k")?;
                self.append_input("k", TensorProto::from_ints(&[count.i()]));
            }
            (10, "Dropout") => self.cast_dropout_mask(),

            (11, "Upsample") => {
                self.node().set_op_type("Resize");
                self.spell_out_resize("floor");
            }
            (11, "Resize") => {
                let rounding = self.old_rounding()?;
                self.spell_out_resize(rounding);
            }
            (11, "Scatter") => self.node().set_op_type("ScatterElements"),
            (11, "Clip") => {
                self.move_float_to_input("min")?;
                self.move_float_to_input("max")?;
            }
            (11, "Pad") => {
                self.move_ints_to_input("pads");
                self.move_float_to_input("value")?;
            }

            (12, "Dropout") => {
                // Outside training the ratio has no effect.
                self.node().take_attribute("ratio");
            }

            (13, "Squeeze" | "Unsqueeze" | "ReduceSum") => self.move_ints_to_input("axes"),
            (13, "Split") => self.move_ints_to_input("split"),
            (13, "Resize") => self.replace_tensorflow_mode()?,
            (13, "Softmax" | "LogSoftmax" | "Hardmax") => self.spell_out_flattening()?,

            (14, "BatchNormalization") => {
                let outputs = &mut self.node().outputs;
                ensure!(
                    outputs.iter().skip(1).all(Option::is_none),
                    "opset 14 changed the statistics that it returns in training"
                );
                outputs.truncate(1);
            }

            (16, "RoiAlign") => {
                self.node()
                    .set_text("coordinate_transformation_mode", "output_half_pixel");
            }

            (17, "LayerNormalization") => self.check_one_type()?,

            (
                18,
                "ReduceL1" | "ReduceL2" | "ReduceLogSum" | "ReduceLogSumExp" | "ReduceMax"
                | "ReduceMean" | "ReduceMin" | "ReduceProd" | "ReduceSumSquare",
            ) => self.move_ints_to_input("axes"),
            (18, "MeanVarianceNormalization") => self.state_default_axes(),
            (18, "Resize") => self.drop_empty_scales(),
            (18, "Split") => self.count_equal_parts(),

            (20, "DFT") => self.move_dft_axis(),
            (20, "GridSample") => match self.node().text("mode") {
                Some(b"bilinear") => self.node().set_text("mode", "linear"),
                Some(b"bicubic") => self.node().set_text("mode", "cubic"),
                _ => {}
            },

            (21, "GroupNormalization") => self.spread_over_channels()?,

            (22, op) if WITHOUT_KERNEL_IN_22.contains(&op) => {
                bail!("ONNX Runtime cannot run this operator in opset 22")
            }
            _ => {}
        }
        Ok(())
    }

    fn node(&mut self) -> &mut Node {
        &mut self.graph[self.id]
    }

    fn input(&self, index: usize) -> Result<ValueId> {
        self.graph[self.id]
            .input(index)
            .context("it lacks an input")
    }

    fn input_element(&self, index: usize) -> Result<DataType> {
        let input = self.graph[self.id].input(index);
        let element = input.and_then(|input| self.graph[input].ty.element());
        element.context("the type of its input is unknown")
    }

    fn input_shape(&self, index: usize) -> Option<&[Dim]> {
        self.shapes?.of(self.graph[self.id].input(index)?)
    }

    /// A constant beside the node, and named after it.
    fn add_constant(&mut self, suffix: &str, tensor: TensorProto) -> ValueId {
        let name = format!("{}_{suffix}", self.graph.label(self.id));
        let scope = self.node().scope;
        self.graph.add_initializer(scope, &name, tensor)
    }

    /// A node beside this one, whose output is named after it.
    fn emit(&mut self, suffix: &str, node: Node, element: DataType) -> ValueId {
        let name = format!("{}_{suffix}", self.graph.label(self.id));
        let scope = self.node().scope;
        self.graph.emit(scope, node, &name, element)
    }

    fn append_input(&mut self, name: &str, tensor: TensorProto) {
        let value = self.add_constant(name, tensor);
        self.node().inputs.push(Some(value));
    }

    fn move_ints_to_input(&mut self, name: &str) {
        if let Some(attribute) = self.node().take_attribute(name)
            && !attribute.ints.is_empty()
        {
            self.append_input(name, TensorProto::from_ints(&attribute.ints));
        }
    }

    /// The new input has the type of the first. Its slot stays empty if the attribute is not given.
    fn move_float_to_input(&mut self, name: &str) -> Result<()> {
        let Some(attribute) = self.node().take_attribute(name) else {
            self.node().inputs.push(None);
            return Ok(());
        };
        let tensor = match self.input_element(0)? {
            DataType::Double => {
                let bytes = f64::from(attribute.f()).to_le_bytes();
                TensorProto::inline(DataType::Double, &[], bytes.into())
            }
            element => TensorProto::scalar(element, attribute.f()),
        };
        self.append_input(name, tensor);
        Ok(())
    }

    /// The mask became boolean, and its readers expect the old type.
    fn cast_dropout_mask(&mut self) {
        let Some(mask) = self.node().output(1) else {
            return;
        };
        let Type::Tensor(element) = self.graph[mask].ty else {
            return;
        };
        let name = format!("{}_bool", self.graph[mask].name);
        let scope = self.node().scope;
        let flags = self.graph.add_value(scope, &name, DataType::Bool);
        self.node().outputs[1] = Some(flags);
        self.graph[flags].producer = Some(self.id);
        self.graph.add_node(Node::cast(flags, element), [mask]);
    }

    /// Picking the nearest value, the old Resize rounds down where it enlarges and up where it shrinks.
    fn old_rounding(&self) -> Result<&'static str> {
        let node = &self.graph[self.id];
        if node.text("mode").is_some_and(|mode| mode != b"nearest") {
            return Ok("floor");
        }
        let scales = node
            .input(1)
            .and_then(|scales| stored_floats(self.graph, scales))
            .context("its scales are computed, so the direction in which it rounds is unknown")?;
        if !scales.iter().any(|scale| *scale < 1.0) {
            return Ok("floor");
        }
        ensure!(
            scales.iter().all(|scale| *scale <= 1.0),
            "it both enlarges and shrinks"
        );
        Ok("ceil")
    }

    /// The dropped mode `tf_half_pixel_for_nn` gives coordinates that are one half above those of `half_pixel`.
    fn replace_tensorflow_mode(&mut self) -> Result<()> {
        const KEY: &str = "coordinate_transformation_mode";
        let node = &self.graph[self.id];
        if node.text(KEY) != Some(b"tf_half_pixel_for_nn") {
            return Ok(());
        }
        let rounding = match (node.text("mode"), node.text("nearest_mode")) {
            (None | Some(b"nearest"), Some(b"floor")) => "round_prefer_ceil",
            (None | Some(b"nearest"), None | Some(b"round_prefer_floor")) => "ceil",
            _ => bail!(
                "opset 13 dropped the mode `tf_half_pixel_for_nn`, and has no equal of it with this rounding"
            ),
        };
        self.node().set_text(KEY, "half_pixel");
        self.node().set_text("nearest_mode", rounding);
        Ok(())
    }

    /// The new Resize has other defaults, and a region of interest before its scales.
    fn spell_out_resize(&mut self, rounding: &str) {
        self.node().set_text("nearest_mode", rounding);
        self.node()
            .set_text("coordinate_transformation_mode", "asymmetric");
        self.append_input("roi", TensorProto::from_floats(&[]));
        if let [.., scales, roi] = &mut self.node().inputs[..] {
            std::mem::swap(scales, roi);
        }
    }

    /// The old operators normalise over all axes from `axis` on, and the new ones over one.
    fn spell_out_flattening(&mut self) -> Result<()> {
        let axis = self.node().int("axis").unwrap_or(1);
        if axis == -1 {
            return Ok(());
        }
        if self
            .input_shape(0)
            .is_some_and(|shape| shape.len() as i64 - 1 == axis)
        {
            self.node().set_int("axis", -1);
            return Ok(());
        }
        let element = self.input_element(0)?;
        let input = self.input(0)?;
        let output = self.node().output(0).context("it has no output")?;
        let scope = self.node().scope;
        let graph = &mut *self.graph;
        let name = graph[output].name.clone();

        let flatten = Node::new("Flatten", [input]).with_int("axis", axis);
        let flat = graph.emit(scope, flatten, &format!("{name}_flat_input"), element);
        let measure = Node::new("Shape", [input]);
        let shape = graph.emit(scope, measure, &format!("{name}_shape"), DataType::Int64);
        let result = graph.add_value(scope, &format!("{name}_flat"), element);
        graph[result].producer = Some(self.id);
        graph[self.id].inputs = vec![Some(flat)];
        graph[self.id].outputs = vec![Some(result)];
        graph[self.id].set_int("axis", -1);
        graph.add_node(Node::new("Reshape", [result, shape]), [output]);
        Ok(())
    }

    /// Before it became standard, ONNX Runtime's own LayerNormalization let its scale have another type than its input.
    fn check_one_type(&self) -> Result<()> {
        if let (Ok(input), Ok(scale)) = (self.input_element(0), self.input_element(1)) {
            ensure!(
                input == scale,
                "opset 17 needs one type for its input and its scale"
            );
        }
        Ok(())
    }

    /// The new definition of MeanVarianceNormalization fails onnx's checker unless its axes are stated.
    fn state_default_axes(&mut self) {
        if self.node().attribute("axes").is_none() {
            self.node().set_ints("axes", &[0, 2, 3]);
        }
    }

    /// Opset 11 wanted empty scales beside `sizes`, and onnx's checker now wants none.
    fn drop_empty_scales(&mut self) {
        if self.node().input(3).is_some() && self.input_shape(2) == Some(&[Dim::Fixed(0)]) {
            self.node().inputs[2] = None;
        }
    }

    /// A Split without sizes now has to state how many parts it makes.
    fn count_equal_parts(&mut self) {
        let node = self.node();
        if node.input(1).is_none() {
            node.inputs.truncate(1);
            node.set_int("num_outputs", node.outputs.len() as i64);
        }
    }

    /// The axis became the third input, with another default.
    fn move_dft_axis(&mut self) {
        let axis = self
            .node()
            .take_attribute("axis")
            .map_or(1, |axis| axis.i());
        self.node().inputs.resize(2, None);
        self.append_input("axis", TensorProto::from_int(axis));
    }

    /// The scale and the bias had an entry for each group, and now have one for each channel.
    fn spread_over_channels(&mut self) -> Result<()> {
        let element = self.input_element(0)?;
        let repeats = self.row_of_one_group()?;
        let as_column = self.add_constant("as_column", TensorProto::from_ints(&[-1, 1]));
        let as_vector = self.add_constant("as_vector", TensorProto::from_ints(&[-1]));
        for (index, name) in [(1, "scale"), (2, "bias")] {
            let reshape = Node::new("Reshape", [self.input(index)?, as_column]);
            let column = self.emit(&format!("{name}_column"), reshape, element);
            let expand = Node::new("Expand", [column, repeats]);
            let matrix = self.emit(&format!("{name}_matrix"), expand, element);
            let reshape = Node::new("Reshape", [matrix, as_vector]);
            let per_channel = self.emit(name, reshape, element);
            self.node().inputs[index] = Some(per_channel);
        }
        // The statistics are now in float32 unless the node says otherwise.
        if element == DataType::Double {
            self.node().set_int("stash_type", DataType::Double as i64);
        }
        Ok(())
    }

    /// The shape `[channels / groups]`, as a constant if the number of channels is known.
    fn row_of_one_group(&mut self) -> Result<ValueId> {
        let groups = self.node().int("num_groups").unwrap_or(0);
        ensure!(groups > 0, "it has no groups");
        if let Some([_, Dim::Fixed(channels), ..]) = self.input_shape(0) {
            let size = TensorProto::from_ints(&[channels / groups]);
            return Ok(self.add_constant("group_size", size));
        }
        let measure = Node::new("Shape", [self.input(0)?])
            .with_int("start", 1)
            .with_int("end", 2);
        let channels = self.emit("channels", measure, DataType::Int64);
        let groups = self.add_constant("groups", TensorProto::from_ints(&[groups]));
        let divide = Node::new("Div", [channels, groups]);
        Ok(self.emit("group_size", divide, DataType::Int64))
    }
}

/// The values of the small constant that reaches `value` unchanged.
fn stored_floats(graph: &Graph, value: ValueId) -> Option<Vec<f32>> {
    let origin = graph.origin(value, Through::ExactCopies);
    graph.constant(origin.value)?.small_values()
}
