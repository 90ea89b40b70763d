//! A model's own functions, and what a call of one passes to its body.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, ensure};
use prost::Message;

use super::node::canonical_domain;
use super::proto::{AttributeProto, FunctionProto, NodeProto};

/// These bound what inlining may add: functions that call each other can grow exponentially.
const MAX_INLINED_NODES: usize = 2_000_000;
const MAX_INLINED_BYTES: usize = 256 << 20;

#[derive(PartialEq, Eq, Hash)]
struct FunctionName {
    domain: String,
    name: String,
    overload: String,
}

impl FunctionName {
    fn new(domain: &str, name: &str, overload: &str) -> Self {
        Self {
            domain: canonical_domain(domain).to_owned(),
            name: name.to_owned(),
            overload: overload.to_owned(),
        }
    }
}

#[derive(Default)]
pub struct LocalFunctions {
    by_name: HashMap<FunctionName, Rc<FunctionProto>>,
    inlined_nodes: usize,
    inlined_bytes: usize,
}

impl LocalFunctions {
    pub fn new(functions: Vec<FunctionProto>) -> Self {
        let mut table = Self::default();
        for function in functions {
            let name = FunctionName::new(function.domain(), function.name(), function.overload());
            table.by_name.insert(name, Rc::new(function));
        }
        table
    }

    /// The call that `node` makes, if its operator is one of the functions. It counts towards the limits.
    pub fn call_by(&mut self, node: &NodeProto) -> Result<Option<FunctionCall>> {
        if self.by_name.is_empty() {
            return Ok(None);
        }
        let name = FunctionName::new(node.domain(), node.op_type(), node.overload());
        let Some(function) = self.by_name.get(&name) else {
            return Ok(None);
        };
        self.inlined_nodes += function.node.len() + 1;
        // Each node of the body may copy the caller's name and attributes.
        self.inlined_bytes += function.encoded_len() + node.encoded_len() * function.node.len();
        ensure!(
            self.inlined_bytes <= MAX_INLINED_BYTES,
            "its functions expand to more than 256 MiB"
        );
        ensure!(
            self.inlined_nodes <= MAX_INLINED_NODES,
            "its functions expand to more than {MAX_INLINED_NODES} nodes"
        );
        let prefix = match node.name() {
            "" => function.name(),
            name => name,
        };
        Ok(Some(FunctionCall {
            prefix: prefix.to_owned(),
            attributes: [&node.attribute[..], &function.attribute_proto].concat(),
            function: function.clone(),
        }))
    }
}

pub struct FunctionCall {
    pub function: Rc<FunctionProto>,
    prefix: String,
    /// The caller's attributes, and after them the function's defaults.
    attributes: Vec<AttributeProto>,
}

impl FunctionCall {
    /// What a node or value of the body is called once it is inlined.
    pub fn inlined_name(&self, name: &str) -> String {
        format!("{}/{name}", self.prefix)
    }

    /// Replaces a reference to one of the function's attributes. One that is not given drops out.
    pub fn substitute(&self, attribute: AttributeProto) -> Option<AttributeProto> {
        let wanted = attribute.ref_attr_name();
        if wanted.is_empty() {
            return Some(attribute);
        }
        let given = self
            .attributes
            .iter()
            .find(|given| given.name() == wanted)?;
        Some(AttributeProto {
            name: attribute.name,
            ..given.clone()
        })
    }
}
