//! Writes text into recipes, so that it stays text.

use serde_json::{Map, Value};

/// A longer list of texts has a line for each.
const MAX_LINE: usize = 100;

/// Doubles braces, so that they are not read as variables.
pub fn escaped(text: &str) -> String {
    text.replace('{', "{{").replace('}', "}}")
}

/// A TOML string on one line. JSON's escapes are all valid there.
pub fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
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

/// A line of TOML for each key, which a recipe reads as exactly this value.
pub fn lines(keys: &Map<String, Value>) -> String {
    let mut text = String::new();
    for (name, value) in keys {
        let mut spelled = inline(value);
        let texts: Option<Vec<&str>> = value
            .as_array()
            .and_then(|items| items.iter().map(Value::as_str).collect());
        if let Some(texts) = texts
            && spelled.len() > MAX_LINE
        {
            spelled = list(texts, "");
        }
        text += &format!("{} = {spelled}\n", key(name));
    }
    text
}

fn inline(value: &Value) -> String {
    match value {
        Value::String(text) => literal(text),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(inline)).join(", ")),
        Value::Object(keys) => {
            let entries = keys
                .iter()
                .map(|(name, value)| format!("{} = {}", key(name), inline(value)));
            format!("{{ {} }}", Vec::from_iter(entries).join(", "))
        }
        other => other.to_string(),
    }
}
