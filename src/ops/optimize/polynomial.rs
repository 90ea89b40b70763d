//! What a few nodes compute from one value, however an exporter has ordered their factors.

use crate::onnx::{Graph, ValueId};

/// Exporters round constants such as the root of two, and some to four digits.
const TOLERANCE: f64 = 1e-4;
/// A cubic takes no more nodes in a row than this.
pub const MAX_DEPTH: usize = 6;

/// The coefficients of the powers from zero to three.
#[derive(Clone, Copy, Default)]
pub struct Polynomial(pub [f64; 4]);

impl Polynomial {
    pub const fn line(offset: f64, slope: f64) -> Self {
        Self([offset, slope, 0.0, 0.0])
    }

    /// `None` if `value` depends on anything but `variable` and single numbers.
    pub fn of(graph: &Graph, value: ValueId, variable: ValueId) -> Option<Self> {
        Self::within(graph, value, variable, MAX_DEPTH)
    }

    fn within(graph: &Graph, value: ValueId, variable: ValueId, depth: usize) -> Option<Self> {
        if value == variable {
            return Some(Self::line(0.0, 1.0));
        }
        if let Some(number) = graph.scalar(value) {
            return Some(Self::line(number.into(), 0.0));
        }
        let node = graph.producer(value)?;
        let operand =
            |index| Self::within(graph, node.input(index)?, variable, depth.checked_sub(1)?);
        match node.standard_op() {
            "Add" => Some(operand(0)?.plus(operand(1)?)),
            "Mul" => operand(0)?.times(operand(1)?),
            "Div" => operand(0)?.divided_by(graph.scalar(node.input(1)?)?),
            "Pow" => {
                let base = operand(0)?;
                match graph.scalar(node.input(1)?)? {
                    2.0 => base.times(base),
                    3.0 => base.times(base)?.times(base),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    pub fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|power| self.0[power] + other.0[power]))
    }

    /// `None` if the product has a higher power.
    pub fn times(self, other: Self) -> Option<Self> {
        let mut product = Self::default();
        for (left_power, left) in self.0.into_iter().enumerate() {
            for (right_power, right) in other.0.into_iter().enumerate() {
                if left * right != 0.0 {
                    *product.0.get_mut(left_power + right_power)? += left * right;
                }
            }
        }
        Some(product)
    }

    pub fn divided_by(self, divisor: f32) -> Option<Self> {
        self.times(Self::line(1.0 / f64::from(divisor), 0.0))
    }

    pub fn is_close_to(self, exact: Self) -> bool {
        let mut pairs = self.0.into_iter().zip(exact.0);
        pairs.all(|(own, exact)| (own - exact).abs() <= TOLERANCE * exact.abs())
    }
}
