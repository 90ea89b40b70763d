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
/// Of the end of stdout, where a gate's program leaves its report.
const KEPT_STDOUT_BYTES: usize = 1 << 20;

/// Takes one line or more.
pub type ShowLines<'a> = &'a dyn Fn(&[String]);

pub struct Transcript<'a> {
    stdout: LineSplitter<'a>,
    stderr: LineSplitter<'a>,
    waiting: LatestLines,
    stdout_end: Vec<u8>,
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
            stdout_end: Vec::new(),
            show,
            started: now,
            last_shown: now,
        }
    }

    /// The end of stdout as it was printed, secrets included.
    pub fn take_stdout(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.stdout_end)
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
        if let Stream::Stdout = stream {
            self.stdout_end.extend(bytes);
            if self.stdout_end.len() > 2 * KEPT_STDOUT_BYTES {
                self.stdout_end
                    .drain(..self.stdout_end.len() - KEPT_STDOUT_BYTES);
            }
        }
        for line in self.splitter(stream).push(bytes) {
            self.waiting.push(line);
        }
    }

    fn tick(&mut self) {
        let silence = self.last_shown.elapsed();
        if self.started.elapsed() < PATIENCE || silence < INTERVAL {
            return;
        }
        if silence >= PATIENCE {
            for stream in [Stream::Stdout, Stream::Stderr] {
                if let Some(line) = self.splitter(stream).progress() {
                    self.waiting.push(line);
                }
            }
        }
        self.show_waiting();
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    fn shown_by(script: impl Fn(&mut Transcript)) -> Vec<String> {
        let shown = RefCell::new(Vec::new());
        let show = |lines: &[String]| shown.borrow_mut().extend_from_slice(lines);
        script(&mut Transcript::new(&Secrets::default(), &show));
        shown.into_inner()
    }

    fn tick_much_later(transcript: &mut Transcript) {
        transcript.started -= PATIENCE;
        transcript.last_shown -= PATIENCE;
        transcript.tick();
    }

    #[test]
    fn an_unfinished_line_shows_once_whichever_stream_printed_last() {
        let shown = shown_by(|transcript| {
            transcript.receive(Stream::Stderr, b"\r10%\r20%");
            transcript.receive(Stream::Stdout, b"line\n");
            tick_much_later(transcript);
            tick_much_later(transcript);
            transcript.receive(Stream::Stderr, b"\r30%");
            tick_much_later(transcript);
        });
        assert_eq!(shown, ["line", "20%", "30%"]);
    }

    #[test]
    fn a_quick_program_shows_nothing() {
        let secrets = Secrets::default();
        let mut transcript = Transcript::new(&secrets, &|lines| panic!("{lines:?}"));
        // However slowly this test runs, no time has passed.
        transcript.started += Duration::from_secs(3600);
        transcript.receive(Stream::Stdout, b"said\n");
        transcript.tick();
        assert_eq!(transcript.finish(), "\n  said");
    }
}
