//! The size of one axis, and arithmetic on such sizes.

use std::fmt;
use std::sync::Arc;

/// The size of an axis, or an element of a tensor that is computed from sizes.
///
/// `==` compares what is known, so two unknown sizes are `==`. `is_same_as` says whether two sizes must be equal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    Fixed(i64),
    /// A size that an input of the model names, such as `batch`.
    Symbol(Arc<str>),
    Unknown,
}

impl Dim {
    pub fn fixed(&self) -> Option<i64> {
        match self {
            Self::Fixed(size) => Some(*size),
            _ => None,
        }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        *self != Self::Unknown && self == other
    }

    pub(super) fn plus(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Fixed(left), Self::Fixed(right)) => left.checked_add(*right).into(),
            (Self::Fixed(0), size) | (size, Self::Fixed(0)) => size.clone(),
            _ => Self::Unknown,
        }
    }

    pub(super) fn minus(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Fixed(left), Self::Fixed(right)) => left.checked_sub(*right).into(),
            (size, Self::Fixed(0)) => size.clone(),
            _ => Self::Unknown,
        }
    }

    pub(super) fn times(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Fixed(left), Self::Fixed(right)) => left.checked_mul(*right).into(),
            (Self::Fixed(1), size) | (size, Self::Fixed(1)) => size.clone(),
            _ => Self::Unknown,
        }
    }

    /// Rounds towards zero, as ONNX's Div does.
    pub(super) fn divided_by(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Fixed(left), Self::Fixed(right)) => left.checked_div(*right).into(),
            (size, Self::Fixed(1)) => size.clone(),
            _ => Self::Unknown,
        }
    }

    /// What is known of a size that is one of these two.
    pub(super) fn either(&self, other: &Self) -> Self {
        if self == other {
            self.clone()
        } else {
            Self::Unknown
        }
    }

    /// What is known of a size that is both of these.
    pub(super) fn both(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Fixed(_), Self::Fixed(_)) => self.either(other),
            (Self::Unknown, _) | (_, Self::Fixed(_)) => other.clone(),
            _ => self.clone(),
        }
    }

    fn broadcast(&self, other: &Self) -> Self {
        match (self, other) {
            (Self::Fixed(1), size) | (size, Self::Fixed(1)) => size.clone(),
            // The other size is the same or 1, or else the model fails.
            (Self::Fixed(_), _) | (_, Self::Fixed(_)) => self.both(other),
            _ => self.either(other),
        }
    }
}

impl From<Option<i64>> for Dim {
    fn from(size: Option<i64>) -> Self {
        size.map_or(Self::Unknown, Self::Fixed)
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(formatter, "{size}"),
            Self::Symbol(name) => formatter.write_str(name),
            Self::Unknown => formatter.write_str("?"),
        }
    }
}

pub fn product(dims: &[Dim]) -> Dim {
    dims.iter()
        .fold(Dim::Fixed(1), |total, size| total.times(size))
}

pub fn all_fixed(dims: &[Dim]) -> Option<Vec<i64>> {
    dims.iter().map(Dim::fixed).collect()
}

/// The shape of an elementwise result, by numpy's rules.
pub fn broadcast(left: &[Dim], right: &[Dim]) -> Vec<Dim> {
    if left.len() < right.len() {
        return broadcast(right, left);
    }
    let mut result = left.to_vec();
    for (size, other) in result.iter_mut().rev().zip(right.iter().rev()) {
        *size = size.broadcast(other);
    }
    result
}

/// The position of an axis or an index that counts from the end when it is negative.
pub fn position(index: i64, count: usize) -> Option<usize> {
    let count = i64::try_from(count).ok()?;
    let from_start = if index < 0 { index + count } else { index };
    if (0..count).contains(&from_start) {
        Some(from_start as usize)
    } else {
        None
    }
}
