//! The list of ops, with the version of each.

use std::sync::Arc;

use anyhow::Context;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::auto::Auto;
use super::bnb4::Bnb4;
use super::copy::CopyModel;
use super::fp16::Fp16;
use super::int8_dynamic::Int8Dynamic;
use super::int8_static::Int8Static;
use super::int8_weights::Int8Weights;
use super::metadata::Metadata;
use super::nbits::NBits;
use super::op::{Op, from_options};
use super::optimize::Optimize;
use super::options::{OptionError, schema_of};
use super::program::Command;
use super::shared::selection::pattern_for;

/// Raise an op's version whenever its bytes change, or its results take a form that an earlier
/// release would misread from a shared cache. That of `auto` rises with those of the ops that it applies.
pub const OP_KINDS: &[OpKind] = &[
    OpKind::of::<NBits>("nbits", 4),
    OpKind::of::<Fp16>("fp16", 4),
    OpKind::of::<Int8Dynamic>("int8-dynamic", 3),
    OpKind::of::<Int8Weights>("int8-weights", 3),
    OpKind::of::<Int8Static>("int8-static", 3),
    OpKind::of::<Bnb4>("bnb4", 3),
    OpKind::of::<Optimize>("optimize", 1),
    OpKind::of::<Auto>("auto", 3),
    OpKind::of::<Metadata>("metadata", 1),
    OpKind::of::<CopyModel>("copy", 1),
    OpKind::of::<Command>("command", 1),
];

pub struct OpKind {
    pub name: &'static str,
    pub version: u32,
    pub schema: fn() -> Value,
    configure: fn(&'static OpKind, Value) -> Result<ConfiguredOp, OptionError>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "NamedOptions", try_from = "NamedOptions")]
pub struct ConfiguredOp {
    pub kind: &'static OpKind,
    /// With defaults filled in.
    pub options: Value,
    pub op: Arc<dyn Op>,
}

impl OpKind {
    const fn of<T>(name: &'static str, version: u32) -> Self
    where
        T: Op + Serialize + DeserializeOwned + JsonSchema + 'static,
    {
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

    /// The names of its options.
    pub fn keys(&self) -> Vec<String> {
        match (self.schema)()["properties"].as_object() {
            Some(properties) => properties.keys().cloned().collect(),
            None => Vec::new(),
        }
    }

    pub fn configure(&'static self, options: Value) -> Result<ConfiguredOp, OptionError> {
        (self.configure)(self, options)
    }
}

impl ConfiguredOp {
    pub fn converts_weights(&self) -> bool {
        self.op.selection().is_some()
    }

    /// Whether the recipe keeps some nodes from it.
    pub fn picks_nodes(&self) -> bool {
        let selection = self.op.selection();
        selection
            .is_some_and(|selection| !selection.exclude.is_empty() || !selection.only.is_empty())
    }

    /// The same op, applied to one node alone. A budget would have nothing to choose between.
    pub fn only(&self, node: &str) -> Result<Self, OptionError> {
        self.without_budget()?
            .with([("only".to_owned(), [pattern_for(node)].into())])
    }

    pub fn without_budget(&self) -> Result<Self, OptionError> {
        let mut options = self.options.clone();
        if self.op.goal().is_some() {
            options["budget"] = Value::Null;
        }
        self.kind.configure(options)
    }

    /// The same op, with other values for some options.
    pub fn with(
        &self,
        changes: impl IntoIterator<Item = (String, Value)>,
    ) -> Result<Self, OptionError> {
        let mut options = self.options.clone();
        for (key, value) in changes {
            options[key] = value;
        }
        self.kind.configure(options)
    }
}

fn configure<T>(kind: &'static OpKind, options: Value) -> Result<ConfiguredOp, OptionError>
where
    T: Op + Serialize + DeserializeOwned + 'static,
{
    let op: T = from_options(options)?;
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

/// The form in which an op travels to another machine.
#[derive(Serialize, Deserialize)]
struct NamedOptions {
    op: String,
    options: Value,
}

impl From<ConfiguredOp> for NamedOptions {
    fn from(op: ConfiguredOp) -> Self {
        Self {
            op: op.kind.name.to_owned(),
            options: op.options,
        }
    }
}

impl TryFrom<NamedOptions> for ConfiguredOp {
    type Error = anyhow::Error;

    fn try_from(named: NamedOptions) -> anyhow::Result<Self> {
        let kind = OpKind::named(&named.op).context("this qbuild lacks the op")?;
        Ok(kind.configure(named.options)?)
    }
}
