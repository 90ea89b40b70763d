//! From token ids to text.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use tokenizers::Tokenizer;

use crate::paths::has_extension;
use crate::samples::{SampleFile, read_json, read_tokenizer};

/// What the blank is called, the surest name first.
const BLANKS: [&str; 4] = ["<blk>", "<blank>", "<pad>", "[PAD]"];
const SILENT: [&str; 3] = ["<s>", "</s>", "<sos/eos>"];
/// How SentencePiece, byte-level BPE and wav2vec2 write a space.
const SPACES: [char; 3] = ['▁', 'Ġ', '|'];

pub enum Vocabulary {
    Tokenizer(Box<Tokenizer>),
    Symbols(BTreeMap<usize, String>),
    /// Each token is then a word.
    Unknown,
}

impl Vocabulary {
    /// A `tokenizer.json`, a `vocab.json` of symbols with their ids, or a text file with a symbol on each line.
    pub fn read(file: &SampleFile) -> Result<Self> {
        let symbols = if !has_extension(&file.name, ".json") {
            parse_lines(&fs_err::read_to_string(&file.path)?)
        } else if let Ok(ids) = read_json::<BTreeMap<String, usize>>(&file.path) {
            ids.into_iter().map(|(symbol, id)| (id, symbol)).collect()
        } else {
            return Ok(Self::Tokenizer(Box::new(read_tokenizer(file)?.tokenizer)));
        };
        ensure!(!symbols.is_empty(), "it has none");
        Ok(Self::Symbols(symbols))
    }

    pub fn size(&self) -> Option<usize> {
        match self {
            Self::Tokenizer(tokenizer) => Some(tokenizer.get_vocab_size(true)),
            Self::Symbols(symbols) => Some(symbols.len()),
            Self::Unknown => None,
        }
    }

    pub fn blank(&self) -> Option<usize> {
        BLANKS.iter().find_map(|name| match self {
            Self::Tokenizer(tokenizer) => Some(tokenizer.token_to_id(name)? as usize),
            Self::Symbols(symbols) => Some(*symbols.iter().find(|(_, symbol)| symbol == name)?.0),
            Self::Unknown => None,
        })
    }

    pub fn text_of(&self, tokens: &[usize]) -> Result<String> {
        let mut text = String::new();
        if let Self::Tokenizer(tokenizer) = self {
            let ids = Vec::from_iter(tokens.iter().map(|token| *token as u32));
            text = tokenizer
                .decode(&ids, true)
                .map_err(|error| anyhow!("cannot turn tokens into text: {error}"))?;
        } else {
            for token in tokens {
                match self.symbol(*token) {
                    Some(symbol) if SILENT.contains(&symbol) => {}
                    Some(symbol) => text += &symbol.replace(SPACES, " "),
                    None => text += &format!(" {token} "),
                }
            }
        }
        Ok(Vec::from_iter(text.split_whitespace()).join(" "))
    }

    fn symbol(&self, token: usize) -> Option<&str> {
        match self {
            Self::Symbols(symbols) => symbols.get(&token).map(String::as_str),
            _ => None,
        }
    }
}

/// sherpa-onnx has the id after each symbol, and writes a space as nothing. Without ids, the lines count from zero.
fn parse_lines(text: &str) -> BTreeMap<usize, String> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let with_id = |line: &str| {
        let (symbol, id) = line.trim_end().rsplit_once([' ', '\t'])?;
        let symbol = if symbol.is_empty() { " " } else { symbol };
        Some((id.parse().ok()?, symbol.to_owned()))
    };
    let numbered: Option<_> = lines
        .clone()
        .filter(|line| !line.is_empty())
        .map(with_id)
        .collect();
    numbered.unwrap_or_else(|| lines.map(str::to_owned).enumerate().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_join_into_words() {
        for list in [
            "▁the 0\r\nre 1\r\n  2\r\n<blk> 3\r\n",
            "▁the\nre\n|\n<pad>\n",
        ] {
            let vocabulary = Vocabulary::Symbols(parse_lines(list));
            assert_eq!(vocabulary.blank(), Some(3));
            assert_eq!(
                vocabulary.text_of(&[0, 1, 2, 1, 0, 9]).unwrap(),
                "there re the 9"
            );
        }
    }
}
