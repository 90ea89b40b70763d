//! Size or time against error, as inline SVG.

use html_escape::encode_text;

use super::variant::Variant;

/// The edges of the area inside the axes.
const LEFT: f64 = 64.0;
const RIGHT: f64 = 700.0;
const TOP: f64 = 16.0;
const BOTTOM: f64 = 316.0;
/// The height of the picture, unless labels are pushed below that.
const MIN_HEIGHT: f64 = 364.0;

const LINE_HEIGHT: f64 = 15.0;
const CHARACTER_WIDTH: f64 = 7.0;
/// From the centre of a point to its label.
const LABEL_GAP: f64 = 10.0;

/// Smaller errors are drawn here, since a logarithmic axis has no zero.
const SMALLEST_ERROR: f64 = 1e-7;

/// What a plot has along its horizontal axis.
#[derive(Clone, Copy)]
pub struct Cost {
    title: &'static str,
    axis: &'static str,
    share_of_fp32: fn(&Variant) -> Option<f64>,
}

pub const SIZE: Cost = Cost {
    title: "Size",
    axis: "size",
    share_of_fp32: |variant| Some(variant.bytes as f64 / variant.step.source_bytes? as f64),
};

pub const TIME: Cost = Cost {
    title: "Time",
    axis: "time",
    share_of_fp32: |variant| Some(variant.step.latency.as_ref()?.ratio),
};

struct PlotPoint<'a> {
    variant: &'a Variant<'a>,
    percent_of_fp32: f64,
    /// To base 10.
    log_error: f64,
}

/// The ranges that the axes cover. Costs start at zero.
struct PlotAxes {
    max_percent: f64,
    min_log_error: f64,
    max_log_error: f64,
}

/// The room that a label takes.
struct LabelBox {
    left: f64,
    right: f64,
    y: f64,
}

/// Empty if nothing was measured.
pub fn render(variants: &[Variant], cost: Cost) -> String {
    let mut points: Vec<PlotPoint> = variants
        .iter()
        .filter_map(|variant| PlotPoint::of(variant, cost))
        .collect();
    if points.is_empty() {
        return String::new();
    }
    let axes = PlotAxes::around(&points);
    let mut shapes = axes.draw_grid();

    // From the top down, since labels give way downwards.
    points.sort_by(|a, b| b.log_error.total_cmp(&a.log_error));
    let mut labels = Vec::new();
    for point in &points {
        shapes += &point.draw(&axes, &mut labels);
    }
    let height = labels
        .iter()
        .map(|label| label.y + LINE_HEIGHT)
        .fold(MIN_HEIGHT, f64::max);
    let Cost { title, axis, .. } = cost;
    format!(
        "<h2>{title} against error</h2>\n\
         <div class=\"scroll\">\
         <svg viewBox=\"0 0 720 {height:.0}\" role=\"img\" aria-label=\"{title} against relative error\">\n\
         {shapes}\
         <text x=\"382\" y=\"356\" text-anchor=\"middle\">{axis}, as a share of fp32</text>\n\
         <text transform=\"translate(12 166) rotate(-90)\" text-anchor=\"middle\">relative error</text>\n\
         </svg></div>\n"
    )
}

impl<'a> PlotPoint<'a> {
    /// `None` for a variant that was not measured, or whose output is broken.
    fn of(variant: &'a Variant<'a>, cost: Cost) -> Option<Self> {
        let error = variant.highest(|output| output.relative_error)?;
        if error.is_nan() || error >= f64::MAX {
            return None;
        }
        Some(Self {
            variant,
            percent_of_fp32: 100.0 * (cost.share_of_fp32)(variant)?,
            log_error: error.max(SMALLEST_ERROR).log10(),
        })
    }

    /// Draws the point and its label, which goes below any of `labels` that it would cover, and joins them.
    fn draw(&self, axes: &PlotAxes, labels: &mut Vec<LabelBox>) -> String {
        let x = axes.x(self.percent_of_fp32);
        let y = axes.y(self.log_error);
        let width = CHARACTER_WIDTH * self.variant.name.chars().count() as f64;

        let fits_on_right = x + width <= RIGHT;
        let left = if fits_on_right { x } else { x - width };
        let right = left + width;
        let label_x = if fits_on_right {
            x + LABEL_GAP
        } else {
            x - LABEL_GAP
        };
        let anchor = if fits_on_right { "start" } else { "end" };

        let mut label_y = y;
        for other in labels.iter() {
            if left < other.right && other.left < right {
                label_y = label_y.max(other.y + LINE_HEIGHT);
            }
        }
        labels.push(LabelBox {
            left,
            right,
            y: label_y,
        });

        let class = self.variant.gate_word();
        let name = encode_text(&self.variant.name);
        format!(
            "<line x1=\"{x:.1}\" y1=\"{y:.1}\" x2=\"{label_x:.1}\" y2=\"{label_y:.1}\"/>\
             <circle class=\"{class}\" cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"5\"/>\
             <text x=\"{label_x:.1}\" y=\"{label_y:.1}\" dy=\"4\" text-anchor=\"{anchor}\">{name}</text>\n"
        )
    }
}

impl PlotAxes {
    /// Costs reach to a multiple of 100%, and errors to powers of ten.
    fn around(points: &[PlotPoint]) -> Self {
        let mut largest: f64 = 100.0;
        let mut lowest = f64::INFINITY;
        let mut highest = f64::NEG_INFINITY;
        for point in points {
            largest = largest.max(point.percent_of_fp32);
            lowest = lowest.min(point.log_error);
            highest = highest.max(point.log_error);
        }
        Self {
            max_percent: (largest / 100.0).ceil() * 100.0,
            min_log_error: lowest.floor(),
            max_log_error: highest.floor() + 1.0,
        }
    }

    fn x(&self, percent: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * percent / self.max_percent
    }

    fn y(&self, log_error: f64) -> f64 {
        let decades = self.max_log_error - self.min_log_error;
        BOTTOM - (BOTTOM - TOP) * (log_error - self.min_log_error) / decades
    }

    fn draw_grid(&self) -> String {
        let mut shapes = String::new();
        for quarter in 0..=4 {
            let percent = f64::from(quarter) * self.max_percent / 4.0;
            let x = self.x(percent);
            shapes += &format!(
                "<line x1=\"{x}\" x2=\"{x}\" y1=\"{TOP}\" y2=\"{BOTTOM}\"/>\
                 <text x=\"{x}\" y=\"334\" text-anchor=\"middle\">{percent}%</text>\n"
            );
        }
        for exponent in self.min_log_error as i32..=self.max_log_error as i32 {
            let y = self.y(exponent.into());
            shapes += &format!(
                "<line x1=\"{LEFT}\" x2=\"{RIGHT}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>\
                 <text x=\"56\" y=\"{y:.1}\" dy=\"4\" text-anchor=\"end\">1e{exponent}</text>\n"
            );
        }
        shapes
    }
}
