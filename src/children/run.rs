//! Runs a program under a watchdog, and passes on what it prints.

use std::io::{self, ErrorKind, PipeReader, Read};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

use super::watchdog::Watchdog;
use crate::cancel::CancelToken;

const READ_BYTES: usize = 64 << 10;
const QUEUED_READS: usize = 4;
const TICK: Duration = Duration::from_millis(25);
const PAUSE_BETWEEN_POLLS: Duration = Duration::from_millis(2);
/// More than it takes to empty the pipes. They close sooner, unless another process holds them.
const READS_AFTER_THE_END: usize = 64;

#[derive(Clone, Copy)]
pub enum Stream {
    Stdout,
    Stderr,
}

pub trait Listener {
    fn receive(&mut self, stream: Stream, bytes: &[u8]);

    /// Called many times a second, whether or not the program prints.
    fn tick(&mut self) {}
}

/// Runs a program with an empty stdin, until it ends or is cancelled. What it leaves running in the
/// background is ended.
pub fn run(
    command: &mut Command,
    listener: &mut dyn Listener,
    cancel: &CancelToken,
) -> io::Result<ExitStatus> {
    run_then(command, listener, cancel.clone(), Watchdog::end_leftovers)
}

/// As [`Command::output`], with an empty stdin. What the program leaves running when it ends by
/// itself stays, as git's credential cache must.
pub fn output(command: &mut Command) -> io::Result<Output> {
    let mut collector = Collector::default();
    let status = run_then(
        command,
        &mut collector,
        CancelToken::new(),
        Watchdog::dismiss,
    )?;
    Ok(Output {
        status,
        stdout: collector.stdout,
        stderr: collector.stderr,
    })
}

#[derive(Default)]
struct Collector {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

impl Listener for Collector {
    fn receive(&mut self, stream: Stream, bytes: &[u8]) {
        match stream {
            Stream::Stdout => self.stdout.extend(bytes),
            Stream::Stderr => self.stderr.extend(bytes),
        }
    }
}

enum ChildEvent {
    Printed(Stream, Vec<u8>),
    Ended(io::Result<ExitStatus>),
}

fn run_then(
    command: &mut Command,
    listener: &mut dyn Listener,
    cancel: CancelToken,
    release: fn(Watchdog),
) -> io::Result<ExitStatus> {
    let (stdout, stdout_writer) = io::pipe()?;
    let (stderr, stderr_writer) = io::pipe()?;
    let mut watchdog = Watchdog::start(command, &stdout, &stderr);
    let started = command
        .stdin(Stdio::null())
        .stdout(stdout_writer)
        .stderr(stderr_writer)
        .spawn();
    // The pipes never close while the command holds their writing ends.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = started?;
    if let Some(watchdog) = &mut watchdog {
        watchdog.watch(&child);
    }

    // Nothing joins these threads, since a process in the background may hold a pipe for ever.
    let (sender, events) = sync_channel(QUEUED_READS);
    for (stream, pipe) in [(Stream::Stdout, stdout), (Stream::Stderr, stderr)] {
        let sender = sender.clone();
        thread::Builder::new().spawn(move || forward(stream, pipe, &sender))?;
    }
    thread::Builder::new().spawn(move || {
        let status = wait(&mut child, watchdog.as_mut(), &cancel);
        if let Some(watchdog) = watchdog {
            release(watchdog);
        }
        let _ = sender.send(ChildEvent::Ended(status));
    })?;
    listen(&events, listener)
}

fn wait(
    child: &mut Child,
    watchdog: Option<&mut Watchdog>,
    cancel: &CancelToken,
) -> io::Result<ExitStatus> {
    while !cancel.is_cancelled() {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        thread::sleep(PAUSE_BETWEEN_POLLS);
    }
    match watchdog {
        Some(watchdog) => watchdog.end_child(),
        None => child.kill()?,
    }
    child.wait()
}

fn forward(stream: Stream, mut pipe: PipeReader, sender: &SyncSender<ChildEvent>) {
    let mut buffer = vec![0; READ_BYTES];
    loop {
        let bytes = match pipe.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Ok(0) | Err(_) => return,
            Ok(count) => buffer[..count].to_vec(),
        };
        if sender.send(ChildEvent::Printed(stream, bytes)).is_err() {
            return;
        }
    }
}

fn listen(events: &Receiver<ChildEvent>, listener: &mut dyn Listener) -> io::Result<ExitStatus> {
    let status = loop {
        match events.recv_timeout(TICK) {
            Ok(ChildEvent::Printed(stream, bytes)) => listener.receive(stream, &bytes),
            Ok(ChildEvent::Ended(status)) => break status,
            Err(RecvTimeoutError::Timeout) => {}
            Err(error) => return Err(io::Error::other(error)),
        }
        listener.tick();
    };
    // A count, unlike a deadline, loses nothing if this process is stopped for a while.
    for _ in 0..READS_AFTER_THE_END {
        match events.recv_timeout(TICK) {
            Ok(ChildEvent::Printed(stream, bytes)) => listener.receive(stream, &bytes),
            Err(RecvTimeoutError::Disconnected) => break,
            Ok(ChildEvent::Ended(_)) | Err(RecvTimeoutError::Timeout) => {}
        }
    }
    status
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    fn shell(script: &str) -> Output {
        output(Command::new("sh").args(["-c", script])).unwrap()
    }

    #[test]
    fn both_streams_come_whole_with_the_status() {
        let done = shell("head -c 300000 /dev/zero; echo said >&2; exit 3");
        assert_eq!(done.stdout.len(), 300_000);
        assert_eq!(done.stderr, b"said\n");
        assert_eq!(done.status.code(), Some(3));
    }

    #[test]
    fn a_daemon_that_holds_the_pipes_stays_and_is_not_waited_for() {
        let done = shell("sleep 600 & echo $!");
        let daemon = String::from_utf8(done.stdout).unwrap();
        assert!(shell(&format!("kill {daemon}")).status.success());
    }

    #[test]
    fn a_missing_program_is_the_error_that_the_system_gives() {
        let error = output(&mut Command::new("/absent/program")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
    }
}
