//! Writes text into recipes, so that it stays text.

/// Doubles braces, so that they are not read as variables.
pub fn escaped(text: &str) -> String {
    text.replace('{', "{{").replace('}', "}}")
}

/// A TOML string on one line. JSON's escapes are all valid there.
pub fn quoted(text: &str) -> String {
    serde_json::Value::from(text)
        .to_string()
        .replace('\u{7f}', "\\u007f")
}

/// A TOML string that a recipe reads as exactly this text.
pub fn literal(text: &str) -> String {
    quoted(&escaped(text))
}

/// A TOML key, quoted only if it must be.
pub fn key(name: &str) -> String {
    let is_bare = !name.is_empty()
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    if is_bare {
        name.to_owned()
    } else {
        quoted(name)
    }
}

/// A TOML array of literals, one on each line.
pub fn list<'a>(items: impl IntoIterator<Item = &'a str>, indent: &str) -> String {
    let lines: String = items
        .into_iter()
        .map(|item| format!("{indent}    {},\n", literal(item)))
        .collect();
    if lines.is_empty() {
        "[]".to_owned()
    } else {
        format!("[\n{lines}{indent}]")
    }
}
