//! Changes the shapes that a model declares for its inputs and outputs.

use super::graph::Graph;
use super::ids::{ScopeId, ValueId};
use super::interface::fixed_size;
use super::proto::tensor_shape_proto::{Dimension, dimension};
use super::proto::type_proto::Value as Declared;
use super::proto::{TensorShapeProto, ValueInfoProto};
use super::shape::Shapes;

impl Graph {
    /// The main graph's inputs that have no default.
    pub fn required_inputs(&self) -> Vec<ValueId> {
        let mut inputs = self[ScopeId::MAIN].inputs.clone();
        inputs.retain(|input| self[*input].is_input && !self[*input].is_constant());
        inputs
    }

    /// The names of an input's free dimensions.
    pub fn dimension_names(&self, input: ValueId) -> Vec<String> {
        let mut declared = self.declaration(input).unwrap_or_default();
        let sizes = shape_mut(&mut declared).into_iter().flatten();
        let sizes = sizes.flat_map(|shape| &shape.dim);
        sizes.filter_map(name_of).map(str::to_owned).collect()
    }

    /// The size of a value's last axis, if the file states it.
    pub fn declared_width(&self, value: ValueId) -> Option<i64> {
        fixed_size(&self.declaration(value)?, -1)
    }

    /// Gives each dimension of that name this size, in all inputs and outputs.
    pub fn fix_dimension(&mut self, name: &str, size: i64) {
        let fix = |declared: &mut ValueInfoProto| {
            let shape = shape_mut(declared).into_iter().flatten();
            for dimension in shape.flat_map(|shape| &mut shape.dim) {
                if name_of(dimension) == Some(name) {
                    dimension.value = Some(dimension::Value::DimValue(size));
                }
            }
        };
        for input in self.required_inputs() {
            if let Some(mut declared) = self.declaration(input) {
                fix(&mut declared);
                self.declare(input, &declared);
            }
        }
        for declared in &mut self[ScopeId::MAIN].declared_outputs {
            fix(declared);
        }
    }

    /// Gives one axis of an input this size. Outputs keep their names for it.
    pub fn fix_axis(&mut self, input: ValueId, axis: usize, size: i64) {
        if let Some(mut declared) = self.declaration(input)
            && let Some(Some(shape)) = shape_mut(&mut declared)
            && let Some(dimension) = shape.dim.get_mut(axis)
        {
            dimension.value = Some(dimension::Value::DimValue(size));
            self.declare(input, &declared);
        }
    }

    pub fn fix_input_shape(&mut self, input: ValueId, sizes: &[i64]) {
        if let Some(mut declared) = self.declaration(input) {
            set_shape(&mut declared, sizes);
            self.declare(input, &declared);
        }
    }

    /// Declares each size of an output that follows from the inputs. What the file says of inner values is dropped,
    /// since it may now be wrong.
    pub fn declare_fixed_outputs(&mut self, shapes: &Shapes) {
        let main = &mut self[ScopeId::MAIN];
        for (output, declared) in main.outputs.iter().zip(&mut main.declared_outputs) {
            if let Some(sizes) = shapes.fixed(*output) {
                set_shape(declared, &sizes);
            } else if let Some(sizes) = shapes.of(*output)
                && let Some(Some(shape)) = shape_mut(declared)
                && shape.dim.len() == sizes.len()
            {
                // Exporters reuse an input's name for other lengths, such as that after a stride.
                for (dimension, size) in shape.dim.iter_mut().zip(sizes) {
                    if let Some(size) = size.fixed() {
                        dimension.value = Some(dimension::Value::DimValue(size));
                    }
                }
            }
        }
        for value in self.value_ids() {
            if !self[value].is_input {
                self.forget_shape(value);
            }
        }
    }
}

fn name_of(dimension: &Dimension) -> Option<&str> {
    match &dimension.value {
        Some(dimension::Value::DimParam(name)) => Some(name),
        _ => None,
    }
}

/// `None` for what is no tensor.
fn shape_mut(declared: &mut ValueInfoProto) -> Option<&mut Option<TensorShapeProto>> {
    match declared.r#type.as_mut()?.value.as_mut()? {
        Declared::TensorType(tensor) => Some(&mut tensor.shape),
        _ => None,
    }
}

fn set_shape(declared: &mut ValueInfoProto, sizes: &[i64]) {
    let fixed = |size: &i64| Dimension {
        value: Some(dimension::Value::DimValue(*size)),
        ..Dimension::default()
    };
    if let Some(shape) = shape_mut(declared) {
        *shape = Some(TensorShapeProto {
            dim: sizes.iter().map(fixed).collect(),
        });
    }
}
