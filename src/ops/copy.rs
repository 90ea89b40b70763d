//! `copy`: the model as it is, to publish under another name or data layout.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::op::{Context, Converted, Op};

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct CopyModel {}

impl Op for CopyModel {
    fn apply(&self, model: &[u8], _: &Context) -> Result<Converted> {
        Ok(Converted::plain(model.to_vec()))
    }
}
