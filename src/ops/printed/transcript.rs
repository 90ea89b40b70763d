//! Decides which of a running program's lines are shown, and when.

use std::time::{Duration, Instant};

use super::lines::{LatestLines, LineSplitter};
use super::secrets::Secrets;
use crate::children::{Listener, Stream};

/// A program that ends sooner shows nothing. A progress bar is also shown only this often.
const PATIENCE: Duration = Duration::from_secs(2);
const INTERVAL: Duration = Duration::from_millis(100);
/// Of what is printed between two showings.
const MAX_WAITING_BYTES: usize = 256 << 10;

/// Takes one line or more.
pub type ShowLines<'a> = &'a dyn Fn(&[String]);

pub struct Transcript<'a> {
    stdout: LineSplitter<'a>,
    stderr: LineSplitter<'a>,
    waiting: LatestLines,
    /// The stream that has printed since an unfinished line was last looked for.
    active: Option<Stream>,
    show: ShowLines<'a>,
    started: Instant,
    last_shown: Instant,
}

impl<'a> Transcript<'a> {
    pub fn new(secrets: &'a Secrets, show: ShowLines<'a>) -> Self {
        let now = Instant::now();
        Self {
            stdout: LineSplitter::new(secrets),
            stderr: LineSplitter::new(secrets),
            waiting: LatestLines::new(MAX_WAITING_BYTES),
            active: None,
            show,
            started: now,
            last_shown: now,
        }
    }

    /// Shows what still waits. Returns the end of stderr, or else that of stdout, for an error.
    pub fn finish(mut self) -> String {
        for line in [self.stdout.finish(), self.stderr.finish()].concat() {
            self.waiting.push(line);
        }
        if self.started.elapsed() >= PATIENCE {
            self.show_waiting();
        }
        let ending = self.stderr.into_ending();
        if ending.is_empty() {
            return self.stdout.into_ending();
        }
        ending
    }

    fn splitter(&mut self, stream: Stream) -> &mut LineSplitter<'a> {
        match stream {
            Stream::Stdout => &mut self.stdout,
            Stream::Stderr => &mut self.stderr,
        }
    }

    fn show_waiting(&mut self) {
        let dropped = self.waiting.dropped;
        let mut lines = self.waiting.take();
        if dropped > 0 {
            lines.insert(0, format!("[lines left out: {dropped}]"));
        }
        if !lines.is_empty() {
            (self.show)(&lines);
            self.last_shown = Instant::now();
        }
    }
}

impl Listener for Transcript<'_> {
    fn receive(&mut self, stream: Stream, bytes: &[u8]) {
        for line in self.splitter(stream).push(bytes) {
            self.waiting.push(line);
        }
        self.active = Some(stream);
    }

    fn tick(&mut self) {
        let silence = self.last_shown.elapsed();
        if self.started.elapsed() < PATIENCE || silence < INTERVAL {
            return;
        }
        if silence >= PATIENCE
            && let Some(stream) = self.active.take()
            && let Some(line) = self.splitter(stream).unfinished()
        {
            self.waiting.push(line);
        }
        self.show_waiting();
    }
}
