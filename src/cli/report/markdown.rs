//! The report as a section for a model card.

use super::{COLUMNS, Variant, grid, method};

pub fn render(variants: &[Variant]) -> String {
    let (titles, rows) = grid(variants);
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let mut text = format!(
        "## Variants\n\n{}",
        line(titles.iter().map(|title| (*title).to_owned()).collect())
    );
    text += &line(
        titles
            .iter()
            .map(|title| {
                if COLUMNS.contains(title) {
                    "--:"
                } else {
                    ":--"
                }
                .to_owned()
            })
            .collect(),
    );
    text.extend(
        rows.iter()
            .map(|row| line(row.iter().map(|cell| escape(cell)).collect())),
    );
    text + &method(variants)
        .map(|method| format!("\n{}\n", escape(&method)))
        .unwrap_or_default()
}

/// Names stay text: they open no link, tag, emphasis or new cell.
fn escape(text: &str) -> String {
    let escape = |character: char| match character {
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' => format!("\\{character}"),
        _ if character.is_control() => " ".to_owned(),
        _ => character.to_string(),
    };
    html_escape::encode_text(text).chars().map(escape).collect()
}
