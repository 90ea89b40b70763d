//! The inputs in which a decoder gets the keys and values of earlier tokens.

use anyhow::{Result, bail};

use crate::analysis::attention::head_sizes;
use crate::onnx::Graph;
use crate::samples::input::InputSpec;

pub fn is_past(input: &InputSpec) -> bool {
    // The past values of a time series model are its data, and have three axes at most.
    let is_cache = input.shape.len() > 3 || input.name.starts_with("past_key");
    input.name.starts_with("past") && is_cache
}

/// What a convolution or a recurrence keeps of earlier tokens has a fixed size, and starts as zeros.
pub fn is_state(role: &str, input: &InputSpec) -> bool {
    let has_name =
        role.starts_with("past") && (role.contains("conv") || role.contains("recurrent"));
    has_name && input.shape.len() > 2 && input.shape[1..].iter().all(|size| *size >= 0)
}

/// The shape of a past without tokens. The last free axis is its length, and any other is the batch.
pub fn empty_past(input: &InputSpec) -> Result<Vec<usize>> {
    let Some(length_axis @ 1..) = input.shape.iter().rposition(|size| *size < 0) else {
        bail!("the input {input} cannot be empty, so it needs samples from a .npz file");
    };
    let mut shape = input.smallest_shape();
    shape[length_axis] = 0;
    Ok(shape)
}

/// onnxruntime-genai's builder leaves a past's last axis free, although attention takes only one size there.
/// `read_model` gives the encoded model, and is called only for such a past.
pub fn fill_in_head_sizes(
    inputs: &mut [InputSpec],
    read_model: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<()> {
    let lacks_head_size =
        |input: &InputSpec| is_past(input) && matches!(input.shape[..], [_, _, _, ..0]);
    if !inputs.iter().any(lacks_head_size) {
        return Ok(());
    }
    let graph = Graph::decode(&read_model()?)?;
    for (past, size) in head_sizes(&graph) {
        for input in inputs.iter_mut() {
            if input.name == past && lacks_head_size(input) {
                input.shape[3] = size;
            }
        }
    }
    Ok(())
}
