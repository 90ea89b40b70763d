//! The variants that most people make of a model, for forecasting their sizes.

use anyhow::{Context as _, Result};
use serde_json::json;

use super::op::Context;
use super::registry::OpKind;

pub struct UsualVariant {
    pub name: &'static str,
    /// They are applied in this order, with default options.
    ops: &'static [&'static str],
}

pub const USUAL_VARIANTS: &[UsualVariant] = &[
    UsualVariant {
        name: "fp16",
        ops: &["fp16"],
    },
    UsualVariant {
        name: "int8",
        ops: &["int8-dynamic"],
    },
    UsualVariant {
        name: "q4",
        ops: &["nbits"],
    },
    UsualVariant {
        name: "q4f16",
        ops: &["nbits", "fp16"],
    },
    UsualVariant {
        name: "bnb4",
        ops: &["bnb4"],
    },
];

impl UsualVariant {
    /// From one encoded model to another.
    pub fn apply(&self, model: &[u8], context: &Context) -> Result<Vec<u8>> {
        let mut model = model.to_vec();
        for name in self.ops {
            let kind = OpKind::named(name).context("there is no such op")?;
            model = kind.configure(json!({}))?.op.apply(&model, context)?.model;
        }
        Ok(model)
    }
}
