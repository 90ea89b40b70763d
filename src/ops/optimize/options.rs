//! The options of `optimize`. The doc comments of serialised types are part of the recipe schema.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ops::options::OptionError;
use crate::ops::shared::selection::Globs;
use crate::targets::Target;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Optimize {
    /// A size for each of some named dimensions of the inputs.
    pub(super) dims: BTreeMap<String, i64>,
    /// The whole shape of each of some inputs.
    pub(super) shapes: BTreeMap<String, Vec<i64>>,
    /// The rewrites to leave out.
    skip: BTreeSet<Rewrite>,
    /// A fusion whose operator needs a newer opset than this, and than the model has, is left out.
    max_opset: Option<i64>,
    pub(super) exclude: Globs,
    pub(super) only: Globs,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Rewrite {
    /// Computes what does not depend on the inputs.
    Constants,
    /// Fuses LayerNormalization and RMSNormalization.
    Norms,
    /// Fuses Gelu and HardSwish.
    Activations,
    /// Folds BatchNormalization, and constant factors and offsets, into layers.
    Scales,
    /// Turns a Conv with a kernel of one into a MatMul.
    Pointwise,
    /// Stores equal weights once.
    Duplicates,
}

impl Optimize {
    pub(super) fn check(&self) -> Result<(), OptionError> {
        let bad_size = |key: &str, name: &str| OptionError {
            path: vec![key.to_owned(), name.to_owned()],
            message: "a size cannot be negative, or above 2,147,483,647".to_owned(),
        };
        let is_bad = |size: &i64| !(0..=i32::MAX.into()).contains(size);
        if let Some((name, _)) = self.dims.iter().find(|(_, size)| is_bad(size)) {
            return Err(bad_size("dims", name));
        }
        if let Some((name, _)) = self
            .shapes
            .iter()
            .find(|(_, sizes)| sizes.iter().any(is_bad))
        {
            return Err(bad_size("shapes", name));
        }
        Ok(())
    }

    pub(super) fn does(&self, rewrite: Rewrite) -> bool {
        !self.skip.contains(&rewrite)
    }

    pub(super) fn newest_opset(&self, target: Option<Target>) -> i64 {
        let of_target = target.map_or(i64::MAX, Target::newest_opset);
        of_target.min(self.max_opset.unwrap_or(i64::MAX))
    }
}
