//! Reads a text of any size in little memory, without byte order marks at its start, and with
//! Windows' line ends as plain ones. Positions count the bytes of the text in that form.

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, bail};

const READ_BYTES: u64 = if cfg!(test) { 5 } else { 1 << 20 };

/// Fails unless all of the file is UTF-8.
pub fn length(path: &Path) -> Result<usize> {
    for_each_piece(path, |_, _| Ok(()))
}

/// Visits the text of each range. They must be in order and apart. An end inside a character moves
/// to that character's start.
pub fn for_each_excerpt(
    path: &Path,
    ranges: impl IntoIterator<Item = Range<usize>>,
    mut visit: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let mut ranges = ranges.into_iter().peekable();
    let mut excerpt = String::new();
    for_each_piece(path, |offset, piece| {
        let within = |position: usize| piece.floor_char_boundary(position.saturating_sub(offset));
        while let Some(range) = ranges.peek() {
            excerpt += &piece[within(range.start)..within(range.end)];
            if range.end > offset + piece.len() {
                break;
            }
            visit(&excerpt)?;
            excerpt.clear();
            ranges.next();
        }
        Ok(())
    })?;
    Ok(())
}

/// Visits the text in pieces, each with its position. Returns the text's length.
fn for_each_piece(path: &Path, mut visit: impl FnMut(usize, &str) -> Result<()>) -> Result<usize> {
    let mut file = fs_err::File::open(path)?;
    let mut unread = Vec::new();
    let mut offset = 0;
    loop {
        let is_last = (&mut file).take(READ_BYTES).read_to_end(&mut unread)? == 0;
        // A character or a line end that this read has cut in two waits for the next.
        let mut piece = match str::from_utf8(&unread) {
            Ok(piece) => piece,
            Err(error) if error.error_len().is_none() && !is_last => {
                str::from_utf8(&unread[..error.valid_up_to()])?
            }
            Err(_) => bail!("it is not UTF-8 text"),
        };
        if !is_last {
            piece = piece.strip_suffix('\r').unwrap_or(piece);
        }
        let used_bytes = piece.len();

        if offset == 0 {
            piece = piece.trim_start_matches('\u{feff}');
        }
        let piece = piece.replace("\r\n", "\n");
        visit(offset, &piece)?;
        offset += piece.len();
        if is_last {
            return Ok(offset);
        }
        unread.drain(..used_bytes);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn file_with(bytes: &[u8]) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        file
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(0),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn excerpts_are_those_of_the_whole_text(
            raw in "\u{feff}{0,3}[a\r\né語😀\u{feff}]{0,40}",
            size in 1..12usize,
            gap in 0..5usize,
        ) {
            let file = file_with(raw.as_bytes());
            let text = raw.trim_start_matches('\u{feff}').replace("\r\n", "\n");
            assert_eq!(length(file.path()).unwrap(), text.len());

            let starts = (0..text.len()).step_by(size + gap);
            let ranges = starts.map(|start| start..text.len().min(start + size));
            let mut excerpts = Vec::new();
            for_each_excerpt(file.path(), ranges.clone(), |excerpt| {
                excerpts.push(excerpt.to_owned());
                Ok(())
            })
            .unwrap();
            let floor = |position| text.floor_char_boundary(position);
            let expected = ranges.map(|range| &text[floor(range.start)..floor(range.end)]);
            assert_eq!(excerpts, Vec::from_iter(expected));
        }
    }

    #[test]
    fn a_bad_byte_anywhere_is_refused() {
        for bytes in [&b"\xffabcdefg"[..], b"abcd\xc3efg", b"abcdefg\xc3"] {
            let error = length(file_with(bytes).path()).unwrap_err();
            assert_eq!(error.to_string(), "it is not UTF-8 text");
        }
    }
}
