//! `tokens.txt`, which has a symbol and its id on each line.

use anyhow::{Result, bail};

/// Whisper's has the model's name before this.
pub const TOKENS: &str = "tokens.txt";

pub struct Token {
    pub symbol: String,
    pub id: i64,
}

pub fn read_tokens(file: &[u8]) -> Result<Vec<Token>> {
    // A symbol may be any bytes.
    let text = String::from_utf8_lossy(file);
    let mut tokens = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let words: Vec<&str> = line.split_ascii_whitespace().collect();
        let (symbol, id) = match words[..] {
            [] => continue,
            // The symbol for a space leaves only its id.
            [id] => (" ", id),
            [symbol, id] => (symbol, id),
            _ => ("", ""),
        };
        let Ok(id) = id.parse() else {
            bail!(
                "line {} of tokens.txt is `{line}`, not a symbol and its id",
                index + 1
            );
        };
        tokens.push(Token {
            symbol: symbol.to_owned(),
            id,
        });
    }
    Ok(tokens)
}
