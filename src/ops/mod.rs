//! The conversions. Each `op` of a recipe is one module here and one line in `OP_KINDS`.

mod bnb4;
mod command;
mod copy;
mod fp16;
mod int8_dynamic;
mod int8_static;
mod int8_weights;
mod metadata;
mod nbits;
mod shared;

use std::sync::Arc;

use anyhow::Result;
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use command::{Command, end_of_log};
pub use shared::candidates::{candidates, pattern_for};
pub use shared::coverage::Coverage;
pub use shared::forecast::forecast;
pub use shared::lab::{Lab, Measure};

use crate::onnx::{ModelProto, Node, PieceStore};
use shared::forecast::Shrink;
use shared::rewrite::Rewrite;

/// Each op's name and implementation version. Raise the version whenever the op's bytes change.
pub const OP_KINDS: &[OpKind] = &[
    OpKind::of::<nbits::NBits>("nbits", 1),
    OpKind::of::<fp16::Fp16>("fp16", 1),
    OpKind::of::<int8_dynamic::Int8Dynamic>("int8-dynamic", 1),
    OpKind::of::<int8_weights::Int8Weights>("int8-weights", 1),
    OpKind::of::<int8_static::Int8Static>("int8-static", 1),
    OpKind::of::<bnb4::Bnb4>("bnb4", 1),
    OpKind::of::<metadata::Metadata>("metadata", 1),
    OpKind::of::<copy::Copy>("copy", 1),
    OpKind::of::<command::Command>("command", 1),
];

/// An op with its options.
pub trait Op: Send + Sync {
    /// Rejects what the types cannot, and gives options that mean the same one spelling, and so one cache key.
    fn settle(&mut self) -> Result<(), OptionError> {
        Ok(())
    }

    fn calibration(&self) -> Calibration {
        Calibration::Unused
    }

    /// What the op tunes its result to meet.
    fn goal(&self) -> Option<Goal> {
        None
    }

    /// What the op does to a model's metadata, which is known without running it.
    fn edit_metadata(&self, _model: &mut ModelProto) {}

    /// Whether the op adds error at a node that has no weight.
    fn changes_without_weights(&self, _node: &Node) -> bool {
        false
    }

    /// The weights that the op would quantize, for the ops whose sizes `qbuild inspect` shows.
    fn forecast(&self, _rewrite: &mut Rewrite) -> Result<Vec<Shrink>> {
        Ok(Vec::new())
    }

    /// Ops that convert weights also say which.
    fn apply(&self, model: ModelProto, context: &Context)
    -> Result<(ModelProto, Option<Coverage>)>;
}

/// What an op does with a step's `calibration`.
#[derive(PartialEq)]
pub enum Calibration {
    Unused,
    Optional,
    Required,
}

/// A part of the step, beyond the op's options, that decides the result.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    /// The size of the published files, and so their layout.
    Size,
    Gate,
}

pub struct Context<'a> {
    /// Ops run on a thread of their own, which may wait for the lab, and hand arithmetic to this pool.
    pub pool: &'a rayon::ThreadPool,
    pub lab: Option<&'a dyn Lab>,
    pub store: &'a dyn PieceStore,
    /// Writes a model out for a program, runs that, and reads what it wrote.
    pub through_program: &'a (dyn Fn(&Command, &ModelProto) -> Result<ModelProto> + Sync),
    /// Takes the bytes converted so far, and their total.
    pub progress: &'a (dyn Fn(u64, u64) + Sync),
}

pub struct OpKind {
    pub name: &'static str,
    pub version: u32,
    pub schema: fn() -> Value,
    configure: fn(&'static OpKind, Value) -> Result<ConfiguredOp, OptionError>,
}

#[derive(Clone)]
pub struct ConfiguredOp {
    pub kind: &'static OpKind,
    /// With defaults filled in.
    pub options: Value,
    pub op: Arc<dyn Op>,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct OptionError {
    /// The keys and indices that lead to the bad value.
    pub path: Vec<String>,
    pub message: String,
}

impl OpKind {
    const fn of<T: Op + Serialize + DeserializeOwned + JsonSchema + 'static>(
        name: &'static str,
        version: u32,
    ) -> Self {
        Self {
            name,
            version,
            schema: schema_of::<T>,
            configure: configure::<T>,
        }
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        OP_KINDS.iter().find(|kind| kind.name == name)
    }

    pub fn keys(&self) -> Vec<String> {
        (self.schema)()
            .get("properties")
            .and_then(Value::as_object)
            .into_iter()
            .flat_map(|keys| keys.keys().cloned())
            .collect()
    }

    pub fn configure(&'static self, options: Value) -> Result<ConfiguredOp, OptionError> {
        (self.configure)(self, options)
    }
}

/// In the draft that editors know best, and with nothing that refers elsewhere.
pub fn schema_of<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07()
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None));
    settings.into_generator().into_root_schema_for::<T>().into()
}

impl ConfiguredOp {
    pub fn converts_weights(&self) -> bool {
        self.options.get("only").is_some()
    }
}

fn configure<T: Op + Serialize + DeserializeOwned + 'static>(
    kind: &'static OpKind,
    options: Value,
) -> Result<ConfiguredOp, OptionError> {
    let mut op: T = OptionError::deserialize(options)?;
    op.settle()?;
    let options = serde_json::to_value(&op).map_err(|error| OptionError {
        path: Vec::new(),
        message: error.to_string(),
    })?;
    Ok(ConfiguredOp {
        kind,
        options,
        op: Arc::new(op),
    })
}

impl OptionError {
    pub fn deserialize<T: DeserializeOwned>(value: Value) -> Result<T, Self> {
        serde_path_to_error::deserialize(value).map_err(|error| {
            let segment = |segment: &serde_path_to_error::Segment| match segment {
                serde_path_to_error::Segment::Seq { index } => index.to_string(),
                other => other.to_string(),
            };
            Self {
                path: error.path().iter().map(segment).collect(),
                message: error.inner().to_string(),
            }
        })
    }

    fn unless(holds: bool, key: &str, message: &str) -> Result<(), Self> {
        if holds {
            Ok(())
        } else {
            Err(Self {
                path: vec![key.to_owned()],
                message: message.to_owned(),
            })
        }
    }
}
