//! A candidate, as the plain steps that make it.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::ops::fp16::Fp16;
use crate::ops::int8_dynamic::Int8Dynamic;
use crate::ops::int8_static::Int8Static;
use crate::ops::int8_weights::Int8Weights;
use crate::ops::nbits::NBits;
use crate::ops::op::{Op, from_options};
use crate::ops::optimize::Optimize;

#[derive(Clone, Default, PartialEq)]
pub struct Plan {
    pub stages: Vec<Stage>,
    /// Further options for the first stage that computes in integers.
    pub variation: Map<String, Value>,
    /// The layers that compute in float, from weights that are only stored in 8 bits.
    pub only_stored: BTreeSet<String>,
    /// The layers whose weights stay in float.
    pub in_float: BTreeSet<String>,
}

#[derive(Clone, PartialEq)]
pub struct Stage {
    pub op: PlainOp,
    pub options: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PlainOp {
    Optimize,
    Dynamic,
    Static,
    NBits,
    Fp16,
    Weights,
}

/// How far a layer is taken back when it does too much harm.
#[derive(Clone, Copy, PartialEq)]
pub enum Fallback {
    OnlyStored,
    InFloat,
}

impl PlainOp {
    pub fn name(self) -> &'static str {
        match self {
            Self::Optimize => "optimize",
            Self::Dynamic => "int8-dynamic",
            Self::Static => "int8-static",
            Self::NBits => "nbits",
            Self::Fp16 => "fp16",
            Self::Weights => "int8-weights",
        }
    }

    pub fn configure(self, options: &Map<String, Value>) -> Result<Box<dyn Op>> {
        let configure = match self {
            Self::Optimize => configure::<Optimize>,
            Self::Dynamic => configure::<Int8Dynamic>,
            Self::Static => configure::<Int8Static>,
            Self::NBits => configure::<NBits>,
            Self::Fp16 => configure::<Fp16>,
            Self::Weights => configure::<Int8Weights>,
        };
        configure(options.clone().into())
    }

    /// Where a layer goes that this op must leave alone. `None` for an op that is not mixed by layer.
    pub fn fallback(self) -> Option<Fallback> {
        match self {
            Self::Dynamic | Self::Static | Self::NBits => Some(Fallback::OnlyStored),
            Self::Weights => Some(Fallback::InFloat),
            Self::Optimize | Self::Fp16 => None,
        }
    }
}

fn configure<T: Op + DeserializeOwned + 'static>(options: Value) -> Result<Box<dyn Op>> {
    Ok(Box::new(from_options::<T>(options)?))
}

impl Stage {
    /// `options` is a table.
    pub fn new(op: PlainOp, options: Value) -> Self {
        Self {
            op,
            options: options.as_object().cloned().unwrap_or_default(),
        }
    }
}

impl Plan {
    pub fn of(stages: impl IntoIterator<Item = Stage>) -> Self {
        Self {
            stages: stages.into_iter().collect(),
            ..Self::default()
        }
    }

    /// `options` is a table.
    pub fn varied(&self, options: &Value) -> Self {
        let mut plan = self.clone();
        plan.variation
            .extend(options.as_object().cloned().unwrap_or_default());
        plan
    }

    /// The same plan, with these layers taken back too.
    pub fn without<'a>(
        &self,
        layers: impl IntoIterator<Item = &'a String>,
        fallback: Fallback,
    ) -> Self {
        let mut plan = self.clone();
        let list = match fallback {
            Fallback::OnlyStored => &mut plan.only_stored,
            Fallback::InFloat => &mut plan.in_float,
        };
        list.extend(layers.into_iter().cloned());
        plan
    }

    /// With the variation applied.
    pub fn varied_stages(&self) -> Vec<Stage> {
        let mut stages = self.stages.clone();
        let first = stages
            .iter_mut()
            .find(|stage| stage.op.fallback() == Some(Fallback::OnlyStored));
        if let Some(stage) = first {
            stage.options.extend(self.variation.clone());
        }
        stages
    }

    /// The layers that this op must leave alone.
    pub fn layers_kept_from(&self, op: PlainOp) -> Vec<&String> {
        match op.fallback() {
            Some(Fallback::OnlyStored) => self.only_stored.union(&self.in_float).collect(),
            Some(Fallback::InFloat) => self.in_float.iter().collect(),
            None => Vec::new(),
        }
    }

    /// What sets it apart from others with the same steps, such as "smooth = 0.5" and "2 layers in float".
    pub fn details(&self) -> Vec<String> {
        let mut details = Vec::from_iter(
            self.variation
                .iter()
                .map(|(key, value)| format!("{key} = {value}")),
        );
        let only_stored = self.only_stored.difference(&self.in_float).count();
        for (count, state) in [
            (only_stored, "only stored"),
            (self.in_float.len(), "in float"),
        ] {
            match count {
                0 => {}
                1 => details.push(format!("1 layer {state}")),
                _ => details.push(format!("{count} layers {state}")),
            }
        }
        details
    }
}
