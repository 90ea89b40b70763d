//! The texts of a file that has one on each line, plainly or as JSON.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use crate::suggest;

pub const MAX_RECORD_BYTES: usize = 1 << 20;
/// The column that is read if the recipe names none.
pub const DEFAULT_COLUMN: &str = "text";

pub struct TextRecord {
    /// Counted from one.
    pub line: usize,
    pub text: String,
    pub label: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Columns<'a> {
    pub text: Option<&'a str>,
    pub label: Option<&'a str>,
}

pub type VisitRecord<'a> = &'a mut dyn FnMut(TextRecord) -> Result<()>;

/// Visits each line with its number, without its end and without a byte order mark.
pub fn for_each_line(path: &Path, mut visit: impl FnMut(usize, &str) -> Result<()>) -> Result<()> {
    let mut file = BufReader::new(fs_err::File::open(path)?);
    let mut bytes = Vec::new();
    let mut number = 0;
    loop {
        bytes.clear();
        let mut bounded = (&mut file).take(MAX_RECORD_BYTES as u64 + 1);
        if bounded.read_until(b'\n', &mut bytes)? == 0 {
            return Ok(());
        }
        let next = number + 1;
        ensure!(
            bytes.len() <= MAX_RECORD_BYTES,
            "line {next} passes the limit of 1 MiB"
        );
        // UTF-16 without a byte order mark is valid UTF-8, with a zero after every letter.
        let text = match str::from_utf8(&bytes) {
            Ok(text) if !text.contains('\0') => text,
            _ => bail!("line {next} is not UTF-8 text; save the file as UTF-8"),
        };
        let text = text
            .trim_start_matches('\u{feff}')
            .trim_end_matches(['\n', '\r']);
        for line in text.split('\r') {
            number += 1;
            visit(number, line)?;
        }
    }
}

pub fn for_each_plain_line(path: &Path, visit: VisitRecord) -> Result<()> {
    for_each_line(path, |line, text| {
        visit_unless_blank(line, text, None, visit)
    })
}

pub fn for_each_json_line(path: &Path, columns: Columns, visit: VisitRecord) -> Result<()> {
    for_each_line(path, |line, json| {
        if json.trim().is_empty() {
            return Ok(());
        }
        let (text, label) =
            read_json_line(json, columns).with_context(|| format!("line {line}"))?;
        visit_unless_blank(line, &text, label, visit)
    })
}

pub fn visit_unless_blank(
    line: usize,
    text: &str,
    label: Option<String>,
    visit: VisitRecord,
) -> Result<()> {
    let text = text.trim();
    if text.is_empty() {
        return Ok(());
    }
    visit(TextRecord {
        line,
        text: text.to_owned(),
        label,
    })
}

/// The text and the label.
fn read_json_line(json: &str, columns: Columns) -> Result<(String, Option<String>)> {
    const EXPECTED: &str = "JSON Lines has one whole object on each line";
    let value = serde_json::from_str(json).map_err(|error| {
        // Python writes these, though JSON lacks them.
        let rest = json
            .get(error.column().saturating_sub(1)..)
            .unwrap_or_default();
        if rest.starts_with("NaN") || rest.starts_with("Infinity") {
            return anyhow!("JSON has no NaN or Infinity; write null in their place");
        }
        anyhow!(error).context(EXPECTED)
    });
    let fields = match value? {
        Value::Object(fields) => fields,
        Value::String(text) if columns.text.is_none() && columns.label.is_none() => {
            return Ok((text, None));
        }
        _ => bail!(EXPECTED),
    };
    let field = |name: &str| match fields.get(name) {
        Some(Value::String(text)) => Ok(text.clone()),
        Some(Value::Number(number)) => Ok(number.to_string()),
        Some(Value::Null) => Ok(String::new()),
        Some(_) => bail!("its `{name}` is no string"),
        None => {
            let hint = suggest::hint(name, fields.keys().map(String::as_str));
            bail!("it has no `{name}`, and `column` names the field with the text; {hint}")
        }
    };
    let text = field(columns.text.unwrap_or(DEFAULT_COLUMN))?;
    Ok((text, columns.label.map(field).transpose()?))
}
