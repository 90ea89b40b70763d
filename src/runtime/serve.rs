//! The worker's side: it holds one model, and answers requests until they end.

use std::io::{self, BufReader, BufWriter, Write};
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use super::library::Runtime;
use super::protocol::{Message, Reply, Request, send};
use super::session::ModelSession;
use super::tensor::Tensor;

/// The whole life of a worker process. It ends when its stdin does, even in the middle of a run, and so
/// never outlives the build.
pub fn serve_parent() -> io::Result<()> {
    let (sender, requests) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let mut stdin = BufReader::new(io::stdin());
        while let Ok(request) = Message::receive(&mut stdin) {
            let _ = sender.send(request);
        }
        std::process::exit(0);
    })?;
    serve(requests.into_iter(), io::stdout())
}

pub(super) fn serve(
    requests: impl Iterator<Item = Message<Request>>,
    replies: impl Write,
) -> io::Result<()> {
    let mut replies = BufWriter::new(replies);
    let mut model = None;
    for request in requests {
        match answer(&mut model, request) {
            Ok((reply, tensors)) => send(&mut replies, &reply, &Vec::from_iter(&tensors))?,
            Err(error) => send(&mut replies, &Reply::Refused(format!("{error:#}")), &[])?,
        }
    }
    Ok(())
}

fn answer(
    model: &mut Option<ModelSession>,
    request: Message<Request>,
) -> Result<(Reply, Vec<Tensor>)> {
    const NO_MODEL: &str = "no model is loaded";
    match request.content {
        Request::Load {
            library,
            model: path,
            purpose,
        } => {
            let runtime = Runtime::loaded_or_open(Path::new(&library))?;
            let model = model.insert(ModelSession::open(&runtime, Path::new(&path), purpose)?);
            Ok((Reply::Loaded(model.inputs()), Vec::new()))
        }
        Request::Run { readings, carried } => {
            let model = model.as_mut().context(NO_MODEL)?;
            model.set_feeds(request.tensors)?;
            Ok((Reply::Outputs, model.run_and_read(&readings, &carried)?))
        }
        Request::Time { runs } => {
            let model = model.as_mut().context(NO_MODEL)?;
            let start = thread_time()?;
            for _ in 0..runs {
                model.run()?;
            }
            let seconds = (thread_time()? - start).as_secs_f64() / runs as f64;
            Ok((Reply::Seconds(seconds), Vec::new()))
        }
    }
}

/// Unlike the time of day, this does not grow while other work has the CPU.
#[cfg(unix)]
fn thread_time() -> Result<Duration> {
    Ok(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into())
}

#[cfg(not(unix))]
fn thread_time() -> Result<Duration> {
    Ok(std::time::UNIX_EPOCH.elapsed()?)
}
