//! SmoothQuant (Xiao et al., 2022): divides each channel of a layer's input by a factor, and multiplies the weights that
//! read it by the same. The channels of the input then have like ranges, so that one scale suits them all.

mod apply;
mod factors;
mod options;
mod path;

pub use apply::{AddedNode, LayerInputs, smooth};
pub use options::Smoothing;
