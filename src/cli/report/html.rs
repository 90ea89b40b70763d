//! The report as one page that needs no other file and runs no script.

use html_escape::encode_text;

use super::{COLUMNS, Variant, grid, method, plot};
use crate::cli::table::figure;

const STYLE: &str = include_str!("style.css");

pub fn render(title: &str, variants: &[Variant]) -> String {
    let (titles, rows) = grid(variants);
    let method = method(variants).unwrap_or_else(|| {
        "Nothing was measured. Give a step a `verify` with `data` to see its error here.".to_owned()
    });
    let details: String = variants.iter().map(details).collect();
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{title} · qbuild report</title>\n<style>\n{STYLE}</style>\n<h1>{title}</h1>\n{}<p>{}</p>\n{}<h2>Details</h2>\n{details}</html>\n",
        table(&titles, &rows, |title| COLUMNS.contains(&title)),
        encode_text(&method),
        plot::render(variants),
        title = encode_text(title),
    )
}

fn details(variant: &Variant) -> String {
    let mut body = String::new();
    if let Some(verdict) = variant
        .step
        .verify
        .as_ref()
        .filter(|verdict| !verdict.checks.is_empty())
    {
        let rows = verdict.checks.iter().map(|check| {
            let result = if check.passed { "passed" } else { "failed" };
            vec![
                check.limit.to_owned(),
                check.output.clone().unwrap_or_default(),
                (check.measured as f32).to_string(),
                check.required.to_string(),
                result.to_owned(),
            ]
        });
        body += &table(
            &["limit", "output", "measured", "required", "gate"],
            &rows.collect::<Vec<_>>(),
            |title| matches!(title, "measured" | "required"),
        );
    }
    if let Some(measurement) = variant.measurement() {
        let rows = measurement.outputs.iter().map(|output| {
            let (kl, agreement) = (
                output.kl.map(figure).unwrap_or_default(),
                output
                    .top1_agreement
                    .map(|share| format!("{:.1}%", 100.0 * share))
                    .unwrap_or_default(),
            );
            vec![
                output.name.clone(),
                format!("{:.6}", output.cosine),
                figure(output.relative_error),
                figure(output.max_abs_diff),
                kl,
                agreement,
            ]
        });
        body += &table(
            &[
                "output",
                "cosine",
                "relative error",
                "max diff",
                "KL",
                "top-1 agreement",
            ],
            &rows.collect::<Vec<_>>(),
            |title| title != "output",
        );
    }
    let sides = ["input", "output"].into_iter().zip(variant.ports());
    let ports = sides.flat_map(|(side, ports)| {
        ports
            .iter()
            .map(move |port| vec![port.name.clone(), side.to_owned(), port.ty.clone()])
    });
    body += &table(
        &["name", "role", "type"],
        &ports.collect::<Vec<_>>(),
        |_| false,
    );
    let open = if variant.gate() == "failed" {
        " open"
    } else {
        ""
    };
    format!(
        "<details{open}><summary>{}</summary>\n{body}</details>\n",
        encode_text(&variant.name)
    )
}

fn table(titles: &[&str], rows: &[Vec<String>], is_number: impl Fn(&str) -> bool) -> String {
    let cell = |tag: &str, title: &str, text: &str| {
        let class = match (title, text) {
            ("gate", "passed" | "failed") => text,
            _ if is_number(title) => "number",
            _ => "text",
        };
        format!("<{tag} class=\"{class}\">{}</{tag}>", encode_text(text))
    };
    let head: String = titles
        .iter()
        .map(|title| cell("th", title, title))
        .collect();
    let row = |row: &Vec<String>| {
        format!(
            "<tr>{}</tr>\n",
            titles
                .iter()
                .zip(row)
                .map(|(title, text)| cell("td", title, text))
                .collect::<String>()
        )
    };
    format!(
        "<div class=\"scroll\"><table>\n<tr>{head}</tr>\n{}</table></div>\n",
        rows.iter().map(row).collect::<String>()
    )
}
