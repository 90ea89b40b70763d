//! Aligned columns on standard output.

pub use console::Alignment as Align;
use console::{measure_text_width, pad_str, style};

use super::to_stdout;

/// Columns that are empty in every row are left out.
pub fn print(columns: &[(&str, Align)], rows: Vec<Vec<String>>) {
    let header: Vec<String> = columns
        .iter()
        .map(|(title, _)| style(title).bold().to_string())
        .collect();
    let used: Vec<usize> = (0..columns.len())
        .filter(|column| rows.iter().any(|row| !row[*column].is_empty()))
        .collect();
    let width = |column: &usize| {
        rows.iter()
            .chain([&header])
            .map(|row| measure_text_width(&row[*column]))
            .fold(0, usize::max)
    };
    let widths: Vec<usize> = used.iter().map(width).collect();
    for row in [&header]
        .into_iter()
        .chain(&rows)
        .filter(|_| !used.is_empty())
    {
        let cells = used
            .iter()
            .zip(&widths)
            .map(|(column, width)| pad_str(&row[*column], *width, columns[*column].1, None));
        to_stdout(cells.collect::<Vec<_>>().join("  ").trim_end());
    }
}

/// An error, to three digits.
pub fn figure(value: f64) -> String {
    match value {
        f64::MAX => "broken".to_owned(),
        0.0 => "0".to_owned(),
        0.001..1000.0 => format!("{value:.*}", (2.0 - value.log10().floor()) as usize),
        _ => format!("{value:.2e}"),
    }
}
