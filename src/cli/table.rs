//! Aligned columns on standard output.

pub use console::Alignment as Align;
use console::{measure_text_width, pad_str, style, truncate_str};

use super::terminal::{one_line, to_stdout};

const MAX_SECTION_CELL_WIDTH: usize = 100;

/// Each column is a title and an alignment. Those that are empty in every row are left out.
pub fn print(columns: &[(&str, Align)], rows: Vec<Vec<String>>) {
    let used_columns: Vec<usize> = (0..columns.len())
        .filter(|column| rows.iter().any(|row| !row[*column].is_empty()))
        .collect();
    if used_columns.is_empty() {
        return;
    }
    let header = columns
        .iter()
        .map(|(title, _)| style(title).bold().to_string());
    let mut lines: Vec<Vec<String>> = vec![header.collect()];
    lines.extend(rows);

    let mut widths = vec![0; columns.len()];
    for line in &lines {
        for (width, cell) in widths.iter_mut().zip(line) {
            *width = measure_text_width(cell).max(*width);
        }
    }
    for line in &lines {
        let mut cells = Vec::new();
        for &column in &used_columns {
            let (_, align) = columns[column];
            cells.push(pad_str(&line[column], widths[column], align, None));
        }
        to_stdout(cells.join("  ").trim_end());
    }
}

/// A blank line and a table of at most `max_rows`, or nothing if there are no rows. The cells may hold any text.
pub fn print_section(columns: &[(&str, Align)], rows: &[Vec<String>], max_rows: usize) {
    if rows.is_empty() {
        return;
    }
    let mut shown = Vec::new();
    for row in rows.iter().take(max_rows) {
        shown.push(row.iter().map(|cell| shorten(cell)).collect());
    }
    to_stdout("");
    print(columns, shown);
    if rows.len() > max_rows {
        to_stdout(&format!("and {} more", rows.len() - max_rows));
    }
}

fn shorten(cell: &str) -> String {
    truncate_str(&one_line(cell), MAX_SECTION_CELL_WIDTH, "…").into_owned()
}
