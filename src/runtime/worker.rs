//! The build's side of a worker: starts it, asks it, and says why it did not answer.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::protocol::{Message, Reply, Request, send};
use super::serve::serve;
use super::tensor::Tensor;
use crate::cancel::CancelToken;

/// The hidden command that makes the `qbuild` program a worker.
pub const WORKER_COMMAND: &str = "model-worker";
/// Counting these, unlike a deadline, charges nothing for the time that a build is suspended.
const TICK: Duration = Duration::from_millis(100);

/// ONNX Runtime said why it does not load or run a model.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ModelRefused(String);

/// ONNX Runtime crashed on a model, or hung.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ModelFailed(String);

pub struct Worker {
    requests: BufWriter<Box<dyn Write + Send>>,
    replies: Receiver<Message<Reply>>,
    /// `None` for a worker that is a thread of this process.
    process: Option<WorkerProcess>,
    cancel: CancelToken,
}

struct WorkerProcess {
    child: Child,
    last_printed_line: Option<JoinHandle<String>>,
}

impl Worker {
    /// `program` is a `qbuild` of this version. Without one the worker is a thread, whose crash ends this process.
    pub fn start(program: Option<&Path>, cancel: &CancelToken) -> Result<Self> {
        let (request_reader, request_writer) = io::pipe()?;
        let (reply_reader, reply_writer) = io::pipe()?;
        let mut process = None;
        if let Some(program) = program {
            let mut command = Command::new(program);
            command.arg(WORKER_COMMAND);
            command.stdin(request_reader).stdout(reply_writer);
            let started = WorkerProcess::start(command);
            let failure = || format!("cannot start {} to run the model", program.display());
            process = Some(started.with_context(failure)?);
        } else {
            thread::Builder::new().spawn(move || serve(messages(request_reader), reply_writer))?;
        }
        let (sender, replies) = mpsc::channel();
        thread::Builder::new()
            .spawn(move || messages(reply_reader).try_for_each(|reply| sender.send(reply)))?;
        Ok(Self {
            requests: BufWriter::new(Box::new(request_writer)),
            replies,
            process,
            cancel: cancel.clone(),
        })
    }

    /// `task` is what the request has the runtime do, such as "loading the model".
    pub fn ask(
        &mut self,
        request: &Request,
        tensors: &[&Tensor],
        limit: Duration,
        task: &str,
    ) -> Result<Message<Reply>> {
        // If the worker is gone, the missing reply says so.
        let _ = send(&mut self.requests, request, tensors);
        let mut waited = Duration::ZERO;
        while waited < limit {
            self.cancel.check()?;
            match self.replies.recv_timeout(TICK) {
                Ok(Message {
                    content: Reply::Refused(cause),
                    ..
                }) => bail!(ModelRefused(cause)),
                Ok(reply) => return Ok(reply),
                Err(RecvTimeoutError::Timeout) => waited += TICK,
                Err(RecvTimeoutError::Disconnected) => {
                    let ending = self.process.take().map(WorkerProcess::ending);
                    let ending = ending.unwrap_or_default();
                    bail!(ModelFailed(format!(
                        "ONNX Runtime crashed while {task}{ending}"
                    )));
                }
            }
        }
        self.process = None;
        bail!(ModelFailed(format!(
            "ONNX Runtime was still {task} after {} s; if it needs longer, pass `--model-timeout`",
            limit.as_secs_f64()
        )))
    }
}

fn messages<T: serde::de::DeserializeOwned>(stream: impl Read) -> impl Iterator<Item = Message<T>> {
    let mut stream = BufReader::new(stream);
    std::iter::from_fn(move || Message::receive(&mut stream).ok())
}

impl WorkerProcess {
    fn start(mut command: Command) -> io::Result<Self> {
        let (mut printed, stderr) = io::pipe()?;
        let child = command.stderr(Stdio::from(stderr)).spawn()?;
        let last_printed_line = thread::Builder::new().spawn(move || {
            let mut bytes = Vec::new();
            let _ = printed.read_to_end(&mut bytes);
            let text = String::from_utf8_lossy(&bytes);
            let last_line = text.trim().lines().next_back();
            last_line.unwrap_or_default().trim().to_owned()
        })?;
        Ok(Self {
            child,
            last_printed_line: Some(last_printed_line),
        })
    }

    /// How the process ended, and its last words, as the end of a sentence.
    fn ending(mut self) -> String {
        // A process that is dying keeps the status that it has. One that wrote nonsense still runs.
        let _ = self.child.kill();
        let mut ending = match self.child.wait() {
            Ok(status) => format!(", with {status}"),
            Err(_) => String::new(),
        };
        if ending.contains("SIGKILL") {
            ending += ", which often means that memory ran out";
        }
        if let Some(Ok(line)) = self.last_printed_line.take().map(JoinHandle::join)
            && !line.is_empty()
        {
            ending += &format!(": {line}");
        }
        ending
    }
}

impl Drop for WorkerProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
