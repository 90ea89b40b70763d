//! What the planned weights alone tell of a result's speed and accuracy.

use anyhow::Result;

use super::options::DynamicOperator;
use super::replacement::DynamicReplacement;
use crate::ops::shared::crushed;
use crate::ops::shared::pass::{LARGE_ELEMENTS, Pass};

/// A kernel is used at every position, so a small share of the weights can be most of the work.
/// With signed weights ConvInteger takes many times as long as Conv.
const SLOW_SHARE_IF_SIGNED: f64 = 0.04;
/// With unsigned ones, it decides the speed only of a model that is mostly convolutions.
const SLOW_SHARE_IF_UNSIGNED: f64 = 0.5;

pub fn warn(pass: &mut Pass, replacements: &[DynamicReplacement]) -> Result<()> {
    let mut kernels = Vec::new();
    let mut matrices = Vec::new();
    let mut all_elements = 0;
    let mut kernel_elements = 0;
    for replacement in replacements {
        for input in &replacement.weights {
            let shape = input.form.weight.shape(&pass.graph);
            let elements: usize = shape.iter().product();
            all_elements += elements;
            match replacement.operator {
                DynamicOperator::Conv => {
                    kernel_elements += elements;
                    kernels.push((input.form, 0));
                }
                DynamicOperator::MatMul if input.index == 1 && shape.len() == 2 => {
                    matrices.push((input.form, 1))
                }
                _ => {}
            }
        }
    }

    let is_signed = kernels.iter().any(|(form, _)| form.scheme.signed);
    let slow_share = if is_signed {
        SLOW_SHARE_IF_SIGNED
    } else {
        SLOW_SHARE_IF_UNSIGNED
    };
    if kernel_elements >= LARGE_ELEMENTS
        && kernel_elements as f64 > slow_share * all_elements as f64
    {
        pass.warn(
            "its convolutions became ConvInteger, which usually runs slower than fp32; \
             use `int8-static`, or `ops` without \"Conv\""
                .to_owned(),
        );
    }
    crushed::warn(
        pass,
        kernels,
        "use `int8-static` with `per_channel = true`, or `ops` without \"Conv\"",
    )?;
    crushed::warn(pass, matrices, "set `per_channel = true`")
}
