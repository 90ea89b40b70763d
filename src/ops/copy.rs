//! `copy`: the model as it is, to publish under another name or data layout.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Context, Coverage, Op};
use crate::onnx::ModelProto;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Copy {}

impl Op for Copy {
    fn apply(&self, model: ModelProto, _: &Context) -> Result<(ModelProto, Option<Coverage>)> {
        Ok((model, None))
    }
}
