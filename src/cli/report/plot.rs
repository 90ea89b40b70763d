//! Size against error, as inline SVG.

use html_escape::encode_text;

use super::Variant;

const LEFT: f64 = 64.0;
const RIGHT: f64 = 700.0;
const TOP: f64 = 16.0;
const BOTTOM: f64 = 316.0;
const LINE_HEIGHT: f64 = 15.0;
/// Smaller errors are drawn here, since a logarithmic axis has no zero.
const SMALLEST_ERROR: f64 = 1e-7;

/// Empty if nothing was measured.
pub fn render(variants: &[Variant]) -> String {
    let point = |variant: &Variant| {
        let error = variant
            .worst(|output| output.relative_error)
            .filter(|error| *error < f64::MAX)?;
        Some((
            100.0 * variant.bytes as f64 / variant.step.source_bytes? as f64,
            error.max(SMALLEST_ERROR).log10(),
        ))
    };
    let mut points: Vec<(&Variant, (f64, f64))> = variants
        .iter()
        .filter_map(|variant| Some((variant, point(variant)?)))
        .collect();
    points.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
    let (Some((_, (_, highest))), Some((_, (_, lowest)))) = (points.first(), points.last()) else {
        return String::new();
    };
    let (low, high) = (lowest.floor(), highest.floor() + 1.0);
    let widest = (points
        .iter()
        .map(|(_, (share, _))| *share)
        .fold(100.0, f64::max)
        / 100.0)
        .ceil()
        * 100.0;
    let x = |share: f64| LEFT + (RIGHT - LEFT) * share / widest;
    let y = |decade: f64| BOTTOM - (BOTTOM - TOP) * (decade - low) / (high - low);

    let mut shapes = String::new();
    for share in (0..=4).map(|quarter| f64::from(quarter) * widest / 4.0) {
        let x = x(share);
        shapes += &format!(
            "<line x1=\"{x}\" x2=\"{x}\" y1=\"{TOP}\" y2=\"{BOTTOM}\"/><text x=\"{x}\" y=\"334\" text-anchor=\"middle\">{share}%</text>\n"
        );
    }
    for decade in low as i32..=high as i32 {
        let y = y(decade.into());
        shapes += &format!(
            "<line x1=\"{LEFT}\" x2=\"{RIGHT}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/><text x=\"56\" y=\"{y:.1}\" dy=\"4\" text-anchor=\"end\">1e{decade}</text>\n"
        );
    }
    // Each label's left end, right end and line. From the top down, a label moves below any that it would cover.
    let mut labels: Vec<(f64, f64, f64)> = Vec::new();
    for (variant, (share, error)) in points {
        let (x, y, width) = (
            x(share),
            y(error),
            7.0 * variant.name.chars().count() as f64,
        );
        let is_on_left = x + width > RIGHT;
        let (start, anchor, edge) = if is_on_left {
            (x - width, "end", x - 10.0)
        } else {
            (x, "start", x + 10.0)
        };
        let in_the_way = labels
            .iter()
            .filter(|(left, right, _)| start < *right && *left < start + width);
        let line = in_the_way
            .map(|(_, _, line)| line + LINE_HEIGHT)
            .fold(y, f64::max);
        labels.push((start, start + width, line));
        shapes += &format!(
            "<line x1=\"{x:.1}\" y1=\"{y:.1}\" x2=\"{edge:.1}\" y2=\"{line:.1}\"/><circle class=\"{}\" cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"5\"/>\
             <text x=\"{edge:.1}\" y=\"{line:.1}\" dy=\"4\" text-anchor=\"{anchor}\">{}</text>\n",
            variant.gate(),
            encode_text(&variant.name),
        );
    }
    let height = labels
        .iter()
        .map(|(_, _, line)| line + LINE_HEIGHT)
        .fold(364.0, f64::max);
    format!(
        "<h2>Size against error</h2>\n<div class=\"scroll\"><svg viewBox=\"0 0 720 {height:.0}\" role=\"img\" aria-label=\"Size against relative error\">\n{shapes}\
         <text x=\"382\" y=\"356\" text-anchor=\"middle\">size, as a share of fp32</text>\n\
         <text transform=\"translate(12 166) rotate(-90)\" text-anchor=\"middle\">relative error</text>\n</svg></div>\n"
    )
}
