//! Cuts one stream of bytes into lines of plain text.

use std::collections::VecDeque;
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::Result;

use super::secrets::Secrets;

/// How much of a stream's end an error shows, and how much of one line's end is kept.
const SHOWN_BYTES: usize = 8 << 10;

/// The latest lines that fit a size, and at least one.
pub struct LatestLines {
    lines: VecDeque<String>,
    bytes: usize,
    max_bytes: usize,
    pub dropped: usize,
}

impl LatestLines {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            lines: VecDeque::new(),
            bytes: 0,
            max_bytes,
            dropped: 0,
        }
    }

    pub fn push(&mut self, line: String) {
        self.bytes += line.len() + 1;
        while self.bytes > self.max_bytes
            && let Some(oldest) = self.lines.pop_front()
        {
            self.bytes -= oldest.len() + 1;
            self.dropped += 1;
        }
        self.lines.push_back(line);
    }

    /// Starts afresh.
    pub fn take(&mut self) -> Vec<String> {
        let taken = std::mem::replace(self, Self::new(self.max_bytes));
        taken.lines.into()
    }
}

pub struct LineSplitter<'a> {
    secrets: &'a Secrets,
    /// What may be the start of a secret.
    unread: Vec<u8>,
    /// The end of the line that has not ended yet.
    line: Vec<u8>,
    /// After a carriage return, more text replaces the line, as in a progress bar.
    has_returned: bool,
    /// Whether the line has changed since `progress` gave it.
    has_changed: bool,
    latest: LatestLines,
}

impl<'a> LineSplitter<'a> {
    pub fn new(secrets: &'a Secrets) -> Self {
        Self {
            secrets,
            unread: Vec::new(),
            line: Vec::new(),
            has_returned: false,
            has_changed: false,
            latest: LatestLines::new(SHOWN_BYTES),
        }
    }

    /// Returns the lines that these bytes complete. Secrets are masked before anything is cut.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<String> {
        self.unread.extend(bytes);
        let masked = self.secrets.hide_so_far(&mut self.unread);
        self.split(&masked)
    }

    /// Ends the stream, and returns its last line if that had no line break.
    pub fn finish(&mut self) -> Vec<String> {
        let mut masked = self.secrets.hide(&std::mem::take(&mut self.unread));
        masked.push(b'\n');
        self.split(&masked)
    }

    /// The line that has not ended yet, once for each change to it.
    pub fn progress(&mut self) -> Option<String> {
        if !std::mem::take(&mut self.has_changed) {
            return None;
        }
        self.unfinished()
    }

    /// The line that has not ended yet, unless it is blank.
    fn unfinished(&self) -> Option<String> {
        let text = String::from_utf8_lossy(&self.line);
        // Without its colours, the text may spell a secret that it did not before.
        let text = self
            .secrets
            .hide(console::strip_ansi_codes(&text).as_bytes());
        let text = String::from_utf8_lossy(&text).replace('\t', "    ");
        let text = text.trim_end();
        (!text.is_empty()).then(|| text.to_owned())
    }

    /// The last lines, each on a new line and indented.
    pub fn into_ending(mut self) -> String {
        self.finish();
        let lines = self.latest.take();
        lines.iter().map(|line| format!("\n  {line}")).collect()
    }

    fn split(&mut self, bytes: &[u8]) -> Vec<String> {
        let mut completed = Vec::new();
        for part in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            match part {
                [text @ .., b'\n'] => {
                    self.append(text);
                    completed.extend(self.end_line());
                }
                [text @ .., b'\r'] => {
                    self.append(text);
                    self.has_returned = true;
                }
                text => self.append(text),
            }
        }
        completed
    }

    fn append(&mut self, text: &[u8]) {
        if text.is_empty() {
            return;
        }
        if self.has_returned {
            self.end_line();
        }
        self.has_changed = true;
        self.line.extend(text);
        self.line
            .drain(..self.line.len().saturating_sub(SHOWN_BYTES));
    }

    fn end_line(&mut self) -> Option<String> {
        let line = self.unfinished();
        self.line.clear();
        self.has_returned = false;
        self.latest.push(line.clone()?);
        line
    }
}

/// The last lines of a file, each on a new line and indented.
pub fn end_of_log(path: &Path) -> Result<String> {
    let mut file = fs_err::File::open(path)?;
    // With more than is shown, the line that is cut here drops out.
    let start = file
        .metadata()?
        .len()
        .saturating_sub(2 * SHOWN_BYTES as u64);
    file.seek(SeekFrom::Start(start))?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let secrets = Secrets::default();
    let mut splitter = LineSplitter::new(&secrets);
    splitter.push(&bytes);
    Ok(splitter.into_ending())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines_of(bytes: &[u8], read_bytes: usize, secrets: &[&str]) -> Vec<String> {
        let secrets = Secrets::new(secrets.iter().map(Into::into));
        let mut splitter = LineSplitter::new(&secrets);
        let mut lines = Vec::new();
        for read in bytes.chunks(read_bytes) {
            lines.extend(splitter.push(read));
        }
        lines.extend(splitter.finish());
        lines
    }

    #[test]
    fn lines_are_plain_text_however_the_reads_fall() {
        let bytes = b"one\r\n\n 1%\r50%\r\x1b[1mall\x1b[0m\n\xc3\xa9\xff\tx\nlast";
        for read_bytes in 1..bytes.len() {
            let lines = lines_of(bytes, read_bytes, &[]);
            assert_eq!(lines, ["one", "all", "é\u{fffd}    x", "last"]);
        }
    }

    #[test]
    fn secrets_are_masked_however_the_reads_fall() {
        let secrets = ["secret-s", "secret-s-and-more", "short"];
        let bytes = b"a secret-s-and-more short\nsecr\x1b[1met-s\nsecret secret-s";
        for read_bytes in 1..bytes.len() {
            let lines = lines_of(bytes, read_bytes, &secrets);
            assert_eq!(lines, ["a *** short", "***", "secret ***"]);
        }
    }

    #[test]
    fn neither_an_unfinished_line_nor_a_cut_one_shows_part_of_a_secret() {
        let secrets = Secrets::new(["0123456789".into()]);
        let mut splitter = LineSplitter::new(&secrets);
        splitter.push(b"key 01234");
        assert_eq!(splitter.unfinished().unwrap(), "key");
        splitter.push(b"56789");
        splitter.push(&[b'x'; SHOWN_BYTES - 2]);
        assert!(splitter.unfinished().unwrap().starts_with("**x"));
    }

    #[test]
    fn only_the_end_of_an_endless_line_or_stream_is_kept() {
        let secrets = Secrets::default();
        for piece in ["x", "line\n", "bar\r"] {
            let mut splitter = LineSplitter::new(&secrets);
            splitter.push(piece.repeat(2 * SHOWN_BYTES).as_bytes());
            splitter.push(b"end");
            let ending = splitter.into_ending();
            assert!(ending.ends_with("end") && ending.len() < 2 * SHOWN_BYTES);
        }
    }
}
