//! What a build and the worker that holds a model say to each other. A message is JSON, and then tensors.

use std::ffi::OsString;
use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::tensor::{Tensor, read_json, write_json};
use crate::samples::InputSpec;

#[derive(Serialize, Deserialize)]
pub enum Request {
    Load {
        library: OsString,
        model: OsString,
        purpose: Purpose,
    },
    /// Runs the model on the message's tensors, and on the last ones of its other inputs. Without `readings`, all outputs come back whole.
    Run {
        readings: Vec<Reading>,
        carried: Vec<Carried>,
    },
    /// Runs it again on the last feeds.
    Time { runs: usize },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Loaded(Vec<InputSpec>),
    /// The message's tensors are the outputs.
    Outputs,
    /// Of CPU time, for one run.
    Seconds(f64),
    /// What ONNX Runtime said.
    Refused(String),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Purpose {
    /// As users run it, on this many threads.
    Deploy(usize),
    /// Node by node, on this many threads.
    Unoptimized(usize),
    /// Node by node on one thread, so that inner values exist and do not depend on the thread count.
    Observe,
    /// The same, with the runtime's packed copy of each weight. That is faster, and gives other last bits.
    ObservePacked,
}

/// What is wanted of the output at a position.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Reading {
    pub output: usize,
    pub summary: Summary,
}

/// An output that stays in the worker, to feed the next run.
#[derive(Clone, Serialize, Deserialize)]
pub struct Carried {
    pub output: usize,
    pub input: String,
}

/// All activations of a sample would take longer to send than to compute, so the worker sums them up.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Summary {
    Whole,
    /// Of an output with three axes, only this entry of the second.
    Position(usize),
    /// A few floats that have the same extremes.
    Extremes,
    /// The counts of magnitudes, in bins that end at `reach`.
    Histogram {
        reach: f32,
    },
    /// The numbers of a `ChannelSummary` for each entry of the second axis, or else of the last.
    Channels {
        are_first: bool,
    },
}

pub struct Message<T> {
    pub content: T,
    pub tensors: Vec<Tensor>,
}

impl<T: DeserializeOwned> Message<T> {
    pub fn receive(stream: &mut dyn Read) -> io::Result<Self> {
        let (content, count): (T, usize) = read_json(stream)?;
        let mut tensors = Vec::new();
        for _ in 0..count {
            tensors.push(Tensor::read_from(stream)?);
        }
        Ok(Self { content, tensors })
    }
}

pub fn send(
    stream: &mut dyn Write,
    content: &impl Serialize,
    tensors: &[&Tensor],
) -> io::Result<()> {
    write_json(stream, &(content, tensors.len()))?;
    for tensor in tensors {
        tensor.write_to(stream)?;
    }
    stream.flush()
}
