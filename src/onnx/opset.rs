//! Moves a model to a newer standard opset by converting each node whose form or meaning changed on the way.

use anyhow::{Context, Result, bail, ensure};

use super::node::canonical_domain;
use super::proto::OperatorSetIdProto;
use super::{DataType, Graph, Node, NodeId, TensorProto, Type, ValueId};

/// Older opsets broadcast differently, and ONNX Runtime does not run them.
const OLDEST: i64 = 7;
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

/// The opsets that a model can be moved to.
#[derive(Clone, Copy)]
pub enum Opset {
    V11 = 11,
    V13 = 13,
}

impl Graph {
    pub fn require_opset(&mut self, target: Opset) -> Result<()> {
        let target = target as i64;
        let current = self.opset("ai.onnx").unwrap_or(target);
        if current >= target {
            return Ok(());
        }
        let advice = || {
            format!(
                "cannot move the model from opset {current} to {target}; export it with opset {target} or newer"
            )
        };
        ensure!(current >= OLDEST, advice());
        for version in current + 1..=target {
            for node in self.node_ids() {
                let converted = self.convert_node(node, version);
                converted
                    .with_context(|| {
                        format!("{} node `{}`", self[node].op_type(), self.label(node))
                    })
                    .with_context(advice)?;
            }
        }
        self.model
            .opset_import
            .retain(|import| canonical_domain(import.domain()) != "ai.onnx");
        self.model.opset_import.insert(
            0,
            OperatorSetIdProto {
                domain: Some(String::new()),
                version: Some(target),
            },
        );
        self.require_ir_version(if target == 11 { 6 } else { 7 });
        Ok(())
    }

    /// Converts a node from the opset before `version`.
    fn convert_node(&mut self, id: NodeId, version: i64) -> Result<()> {
        match (version, self[id].standard_op()) {
            (9, "Scan") => bail!("opset 9 dropped its batch axis"),
            (9, "BatchNormalization") => {
                let spatial = self[id].take_attribute("spatial");
                ensure!(
                    spatial.is_none_or(|spatial| spatial.i() == 1),
                    "opset 9 dropped `spatial = 0`"
                );
            }
            (9, "Upsample") => {
                let scales = self[id]
                    .take_attribute("scales")
                    .context("it has no scales")?;
                self.append_input(id, "scales", Some(TensorProto::from_floats(&scales.floats)));
            }
            (9, "MeanVarianceNormalization") => bail!("opset 9 redefined it"),
            (10, op) if EXPERIMENTAL.contains(&op) => {
                bail!("opset 10 dropped this experimental operator")
            }
            (11, "Upsample") => {
                self[id].proto.op_type = Some("Resize".to_owned());
                self.convert_resize(id, "floor");
            }
            (10, "Slice") => ["starts", "ends", "axes"]
                .into_iter()
                .for_each(|name| self.move_ints(id, name)),
            (10, "TopK") => {
                let count = self[id].take_attribute("k").context("it has no k")?;
                self.append_input(id, "k", Some(TensorProto::from_ints(&[count.i()])));
            }
            (10, "Dropout") => self.widen_dropout_mask(id),
            (11, "Resize") => self.convert_resize(id, self.old_rounding(id)?),
            (11, "Scatter") => self[id].proto.op_type = Some("ScatterElements".to_owned()),
            (11, "Clip") => ["min", "max"]
                .into_iter()
                .try_for_each(|name| self.move_scalar(id, name))?,
            (11, "Pad") => {
                self.move_ints(id, "pads");
                self.move_scalar(id, "value")?;
            }
            // Outside training the ratio has no effect.
            (12, "Dropout") => drop(self[id].take_attribute("ratio")),
            (13, "Squeeze" | "Unsqueeze" | "ReduceSum") => self.move_ints(id, "axes"),
            (13, "Split") => self.move_ints(id, "split"),
            (13, "Resize")
                if self[id].text("coordinate_transformation_mode")
                    == Some(b"tf_half_pixel_for_nn") =>
            {
                bail!("opset 13 dropped the mode `tf_half_pixel_for_nn`");
            }
            (13, "Softmax" | "LogSoftmax" | "Hardmax") => self.spell_out_flattening(id)?,
            _ => {}
        }
        Ok(())
    }

    fn append_input(&mut self, id: NodeId, name: &str, tensor: Option<TensorProto>) {
        let name = format!("{}_{name}", self.label(id));
        let value = tensor.map(|tensor| self.add_initializer(self[id].scope, &name, tensor));
        self[id].inputs.push(value);
    }

    fn move_ints(&mut self, id: NodeId, name: &str) {
        if let Some(attribute) = self[id]
            .take_attribute(name)
            .filter(|attribute| !attribute.ints.is_empty())
        {
            self.append_input(id, name, Some(TensorProto::from_ints(&attribute.ints)));
        }
    }

    fn move_scalar(&mut self, id: NodeId, name: &str) -> Result<()> {
        let tensor = match self[id].take_attribute(name) {
            None => None,
            Some(attribute) => Some(match self.first_input(id)?.1 {
                DataType::Double => TensorProto::inline(
                    DataType::Double,
                    &[],
                    f64::from(attribute.f()).to_le_bytes().into(),
                ),
                element => TensorProto::scalar(element, attribute.f()),
            }),
        };
        self.append_input(id, name, tensor);
        Ok(())
    }

    fn first_input(&self, id: NodeId) -> Result<(ValueId, DataType)> {
        let typed = self[id]
            .input(0)
            .and_then(|input| Some((input, self[input].ty.element()?)));
        typed.context("the type of its input is unknown")
    }

    /// The mask became boolean.
    fn widen_dropout_mask(&mut self, id: NodeId) {
        let Some((mask, Type::Tensor(element))) =
            self[id].output(1).map(|mask| (mask, self[mask].ty))
        else {
            return;
        };
        let flags = self.add_value(
            self[id].scope,
            &format!("{}_bool", self[mask].name),
            DataType::Bool,
        );
        self[id].outputs[1] = Some(flags);
        self[flags].producer = Some(id);
        self.add_node(Node::cast(flags, element), [mask]);
    }

    /// Picking the nearest value, the old Resize rounds down where it enlarges and up where it shrinks.
    fn old_rounding(&self, id: NodeId) -> Result<&'static str> {
        if self[id].text("mode").is_some_and(|mode| mode != b"nearest") {
            return Ok("floor");
        }
        let scales = self[id]
            .input(1)
            .and_then(|scales| self.weight(scales)?.tensor(self).small_values());
        let scales = scales
            .context("its scales are computed, so the direction in which it rounds is unknown")?;
        let shrinks = scales.iter().any(|scale| *scale < 1.0);
        ensure!(
            !shrinks || scales.iter().all(|scale| *scale <= 1.0),
            "it both enlarges and shrinks"
        );
        Ok(if shrinks { "ceil" } else { "floor" })
    }

    fn convert_resize(&mut self, id: NodeId, rounding: &str) {
        self[id].set_text("nearest_mode", rounding);
        self[id].set_text("coordinate_transformation_mode", "asymmetric");
        self.append_input(id, "roi", Some(TensorProto::from_floats(&[])));
        if let [.., scales, roi] = &mut self[id].inputs[..] {
            std::mem::swap(scales, roi);
        }
    }

    /// The old operators normalise over all axes from `axis` on, and the new ones over one.
    fn spell_out_flattening(&mut self, id: NodeId) -> Result<()> {
        let axis = self[id].int("axis").unwrap_or(1);
        if axis == -1 {
            return Ok(());
        }
        let (input, element) = self.first_input(id)?;
        let output = self[id].output(0).context("it has no output")?;
        let (scope, name) = (self[id].scope, self[output].name.clone());
        let flatten = Node::new("Flatten", [input]).with_int("axis", axis);
        let flat = self.emit(scope, flatten, &format!("{name}_flat_input"), element);
        let shape = self.emit(
            scope,
            Node::new("Shape", [input]),
            &format!("{name}_shape"),
            DataType::Int64,
        );
        let result = self.add_value(scope, &format!("{name}_flat"), element);
        self[result].producer = Some(id);
        (self[id].inputs, self[id].outputs) = (vec![Some(flat)], vec![Some(result)]);
        self[id].set_int("axis", -1);
        self.add_node(Node::new("Reshape", [result, shape]), [output]);
        Ok(())
    }
}
