//! What can be told of a value's size without running the model, and the arithmetic on that.

use super::limits::{is_huge, is_tiny};
use crate::onnx::ValueId;

/// From this size on, half precision has steps of 1/64 or more.
const COARSE: f32 = 16.0;
/// Higher powers are no worse, and a limit lets a loop settle.
const MAX_DEGREE: f32 = 4.0;

/// How likely a value is to be far from 1 although the activations that it is made from are not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Strain {
    None,
    /// A product of two activations. Gates and attention are full of them, and mostly do well in half precision.
    Possible,
    /// A square, a sum, an exponential, or what an epsilon is added to.
    Likely,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range {
    /// The largest magnitude, if the model's inputs and the results of its layers have the size 1.
    pub size: f32,
    /// The power of those activations that it grows with: 0 for a constant, 2 for a square, -1 for an inverse.
    pub degree: f32,
    pub strain: Strain,
    /// It keeps its size however large the activations get, as a gate does.
    pub is_bounded: bool,
    /// It has added up or counted, so its low bits may matter however large it is.
    pub is_accumulated: bool,
    /// The value of which it is a copy, perhaps rearranged or scaled.
    pub source: ValueId,
}

impl Range {
    pub fn ordinary(source: ValueId) -> Self {
        Self {
            size: 1.0,
            degree: 1.0,
            strain: Strain::None,
            is_bounded: false,
            is_accumulated: false,
            source,
        }
    }

    pub fn bounded(source: ValueId) -> Self {
        Self {
            is_bounded: true,
            ..Self::ordinary(source)
        }
    }

    pub fn constant(source: ValueId, size: f32) -> Self {
        Self {
            degree: 0.0,
            ..Self::bounded(source)
        }
        .with_size(size)
    }

    pub fn with_size(self, size: f32) -> Self {
        let sized = Self {
            size: size.min(f32::MAX),
            ..self
        };
        if is_tiny(size) {
            sized.strained()
        } else {
            sized
        }
    }

    pub fn strained(self) -> Self {
        Self {
            strain: Strain::Likely,
            ..self
        }
    }

    /// Whether it grows or shrinks with the activations.
    pub fn varies(self) -> bool {
        self.degree != 0.0
    }

    pub fn is_huge(self) -> bool {
        is_huge(self.size)
    }

    /// Whether half precision would blur it by more than an angle or a coordinate can bear.
    pub fn is_coarse(self) -> bool {
        self.is_accumulated || self.size >= COARSE
    }

    /// Of a sum of the two, or of a value that may be either.
    pub fn or(self, other: Self) -> Self {
        let mut joined = Self {
            size: self.size.max(other.size),
            strain: self.strain.max(other.strain),
            is_bounded: self.is_bounded && other.is_bounded,
            is_accumulated: self.is_accumulated || other.is_accumulated,
            ..self
        };
        if !self.varies() || (other.varies() && other.degree > self.degree) {
            joined.degree = other.degree;
        }
        joined
    }

    /// `result` is the value that holds the product.
    pub fn times(self, other: Self, result: ValueId) -> Self {
        let mut product = self.or(other).with_size(self.size * other.size);
        if !self.varies() || !other.varies() {
            product.source = if other.varies() {
                other.source
            } else {
                self.source
            };
            return product;
        }
        product.source = result;
        product.degree = (self.degree + other.degree).clamp(-MAX_DEGREE, MAX_DEGREE);

        let divides = (self.degree < 0.0) != (other.degree < 0.0);
        if divides && (0.0..=1.0).contains(&product.degree) {
            // The two sizes cancel, as at the end of a norm.
            return Self {
                size: product.size,
                ..Self::bounded(result)
            };
        }
        if self.is_bounded != other.is_bounded && !divides {
            // A gate lets through more or less of the other.
            product.degree = if self.is_bounded {
                other.degree
            } else {
                self.degree
            };
            return product;
        }
        if self.source == other.source && !self.is_bounded {
            return product.strained();
        }
        product.strain = product.strain.max(Strain::Possible);
        product
    }

    pub fn to_the(self, exponent: f32, result: ValueId) -> Self {
        // A size of zero says nothing about the entries that will be divided by.
        let size = if self.size > 0.0 {
            libm::powf(self.size, exponent)
        } else {
            1.0
        };
        let mut power = Self {
            degree: (self.degree * exponent).clamp(-MAX_DEGREE, MAX_DEGREE),
            is_bounded: self.is_bounded && (exponent > 0.0 || !self.varies()),
            source: result,
            ..self.with_size(size)
        };
        if self.varies() && exponent.abs() > 1.0 {
            let strain = if power.is_bounded {
                Strain::Possible
            } else {
                Strain::Likely
            };
            power.strain = power.strain.max(strain);
        } else if self.strain == Strain::Possible && exponent < 1.0 {
            // The root or the inverse of a product shows that it is a norm.
            power.strain = Strain::Likely;
        }
        power
    }
}
