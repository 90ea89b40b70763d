//! The report as a section for a model card.

use super::figures::FIGURE_TITLES;
use super::overview::{Overview, lists, measurement_note};
use super::variant::Variant;

pub fn render(variants: &[Variant]) -> String {
    let Overview { titles, rows } = Overview::of(variants);
    let alignments: Vec<&str> = titles
        .iter()
        .map(|title| {
            if FIGURE_TITLES.contains(title) {
                "--:"
            } else {
                ":--"
            }
        })
        .collect();

    let mut text = "## Variants\n\n".to_owned();
    text += &format!("| {} |\n", titles.join(" | "));
    text += &format!("| {} |\n", alignments.join(" | "));
    for row in &rows {
        let cells: Vec<String> = row.iter().map(|cell| escape(cell)).collect();
        text += &format!("| {} |\n", cells.join(" | "));
    }
    if let Some(note) = measurement_note(variants) {
        text += &format!("\n{}\n", escape(&note));
    }
    for (title, lines) in lists(variants) {
        text += &format!("\n### {title}\n\n");
        for line in lines {
            text += &format!("- {}\n", escape(&line));
        }
    }
    text
}

/// Names stay text: they open no link, tag, emphasis or new cell.
pub(super) fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in html_escape::encode_text(text).chars() {
        if character.is_control() {
            escaped.push(' ');
            continue;
        }
        if "\\`*_[]|~$".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::escape;

    #[test]
    fn a_name_cannot_open_markup() {
        assert_eq!(escape("<b>a_b|\n[c]"), "&lt;b&gt;a\\_b\\| \\[c\\]");
    }
}
