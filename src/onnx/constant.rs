//! Holds a constant's tensor in little memory.

use std::sync::OnceLock;

use prost::Message;

use super::proto::TensorProto;

/// Beyond this, a second copy of the content would cost more than encoding saves.
const MAX_ENCODED_BYTES: usize = 1024;
/// prost cannot decode expressions that nest much deeper.
const MAX_ENCODED_DEPTH: usize = 32;

/// A `TensorProto` takes 400 bytes however little it holds, and a quantized graph has several tiny ones for each
/// layer. So a small tensor is kept encoded until something looks at it.
#[derive(Clone)]
pub struct CompactTensor {
    /// `None` for a tensor that is always decoded.
    encoded: Option<Box<[u8]>>,
    decoded: OnceLock<Box<TensorProto>>,
}

impl CompactTensor {
    pub fn new(tensor: TensorProto) -> Self {
        if tensor.encoded_len() > MAX_ENCODED_BYTES || depth(&tensor) > MAX_ENCODED_DEPTH {
            return Self {
                encoded: None,
                decoded: OnceLock::from(Box::new(tensor)),
            };
        }
        Self {
            encoded: Some(tensor.encode_to_vec().into()),
            decoded: OnceLock::new(),
        }
    }

    pub fn get(&self) -> &TensorProto {
        self.decoded.get_or_init(|| Box::new(self.decode()))
    }

    pub fn into_tensor(mut self) -> TensorProto {
        match self.decoded.take() {
            Some(tensor) => *tensor,
            None => self.decode(),
        }
    }

    /// Frees what `get` decoded.
    pub fn compact(&mut self) {
        if self.encoded.is_some() {
            self.decoded.take();
        }
    }

    fn decode(&self) -> TensorProto {
        let encoded = self.encoded.as_deref().unwrap_or_default();
        TensorProto::decode(encoded).expect("prost decodes what it has encoded")
    }
}

fn depth(tensor: &TensorProto) -> usize {
    match &tensor.expression {
        Some(expression) => 1 + expression.operands.iter().map(depth).max().unwrap_or(0),
        None => 0,
    }
}
