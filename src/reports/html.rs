//! The report as one page that needs no other file and runs no script.

use html_escape::encode_text;

use super::figures::{FAILED_MARK, FIGURE_TITLES};
use super::numbers::figure;
use super::overview::{Overview, lists, measurement_note};
use super::plot;
use super::variant::Variant;
use crate::runtime::Measurement;

const STYLE: &str = include_str!("style.css");
const NOTHING_MEASURED: &str =
    "Nothing was measured. Give a step a `verify` with `data` to see its error here.";

pub fn render(title: &str, variants: &[Variant]) -> String {
    let title = encode_text(title);
    let overview = Overview::of(variants);
    let note = measurement_note(variants).unwrap_or_else(|| NOTHING_MEASURED.to_owned());

    let mut page = format!(
        "<!doctype html>\n\
         <html lang=\"en\">\n\
         <meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{title} · qbuild report</title>\n\
         <style>\n{STYLE}</style>\n\
         <h1>{title}</h1>\n"
    );
    page += &table(&overview.titles, &FIGURE_TITLES, &overview.rows);
    page += &format!("<p>{}</p>\n", encode_text(&note));
    for (title, lines) in lists(variants) {
        page += &list(title, &lines);
    }
    page += &plot::render(variants, plot::SIZE);
    page += &plot::render(variants, plot::TIME);
    page += "<h2>Details</h2>\n";
    for variant in variants {
        page += &details(variant);
    }
    page + "</html>\n"
}

fn list(title: &str, lines: &[String]) -> String {
    let mut items = String::new();
    for line in lines {
        items += &format!("<li>{}</li>\n", encode_text(line));
    }
    format!("<h2>{title}</h2>\n<ul>\n{items}</ul>\n")
}

/// A section that is folded, unless the variant failed its gate.
fn details(variant: &Variant) -> String {
    let mut body = checks_table(variant);
    if let Some(measurement) = variant.measurement() {
        body += &errors_table(measurement);
    }
    body += &ports_table(variant);

    let open = if variant.gate_word() == "failed" {
        " open"
    } else {
        ""
    };
    let name = encode_text(&variant.name);
    format!("<details{open}><summary>{name}</summary>\n{body}</details>\n")
}

/// Empty if the variant has no gate with limits.
fn checks_table(variant: &Variant) -> String {
    let checks = match &variant.step.verify {
        Some(verdict) if !verdict.checks.is_empty() => &verdict.checks,
        _ => return String::new(),
    };
    let mut rows = Vec::new();
    for check in checks {
        let result = if check.passed { "passed" } else { "failed" };
        rows.push(vec![
            check.limit.to_owned(),
            check.output.clone().unwrap_or_default(),
            // An f32 prints with few enough digits to read.
            (check.measured as f32).to_string(),
            check.required.to_string(),
            result.to_owned(),
        ]);
    }
    let titles = ["limit", "output", "measured", "required", "gate"];
    table(&titles, &["measured", "required"], &rows)
}

fn errors_table(measurement: &Measurement) -> String {
    let mut rows = Vec::new();
    for output in &measurement.outputs {
        let agreement = match output.top1_agreement {
            Some(share) => format!("{:.1}%", 100.0 * share),
            None => String::new(),
        };
        rows.push(vec![
            output.name.clone(),
            format!("{:.6}", output.cosine),
            figure(output.relative_error),
            figure(output.max_abs_diff),
            output.kl.map(figure).unwrap_or_default(),
            agreement,
        ]);
    }
    let titles = [
        "output",
        "cosine",
        "relative error",
        "max diff",
        "KL",
        "top-1 agreement",
    ];
    table(&titles, &titles[1..], &rows)
}

fn ports_table(variant: &Variant) -> String {
    let mut rows = Vec::new();
    for (role, ports) in [("input", variant.inputs()), ("output", variant.outputs())] {
        for port in ports {
            rows.push(vec![port.name.clone(), role.to_owned(), port.ty.clone()]);
        }
    }
    table(&["name", "role", "type"], &[], &rows)
}

/// `number_titles` are those of the columns that hold numbers.
fn table(titles: &[&str], number_titles: &[&str], rows: &[Vec<String>]) -> String {
    let mut html = "<div class=\"scroll\"><table>\n<tr>".to_owned();
    for title in titles {
        html += &cell("th", title, title, number_titles);
    }
    html += "</tr>\n";
    for row in rows {
        html += "<tr>";
        for (title, text) in titles.iter().zip(row) {
            html += &cell("td", text, title, number_titles);
        }
        html += "</tr>\n";
    }
    html + "</table></div>\n"
}

fn cell(tag: &str, text: &str, column_title: &str, number_titles: &[&str]) -> String {
    let class = if column_title == "gate" && matches!(text, "passed" | "failed") {
        text
    } else if number_titles.contains(&column_title) && text.ends_with(FAILED_MARK) {
        "number failed"
    } else if number_titles.contains(&column_title) {
        "number"
    } else {
        "text"
    };
    format!("<{tag} class=\"{class}\">{}</{tag}>", encode_text(text))
}
