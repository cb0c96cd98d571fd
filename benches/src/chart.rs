//! SVG charts.

use anyhow::{Context, Result};
use plotters::prelude::*;
use std::path::Path;

const OURS: RGBColor = RGBColor(0x1f, 0x6f, 0xb5);
const OTHER: RGBColor = RGBColor(0xd9, 0x7b, 0x29);
const FONT: (&str, u32) = ("sans-serif", 15);
const WIDTH: u32 = 860;

fn swatch(colour: RGBColor) -> impl Fn((i32, i32)) -> Rectangle<(i32, i32)> {
    move |(x, y)| Rectangle::new([(x, y - 5), (x + 14, y + 5)], colour.filled())
}

fn draw_legend<'a, 'b: 'a>(
    chart: &mut ChartContext<'a, SVGBackend<'b>, impl CoordTranslate>,
) -> Result<()> {
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(SeriesLabelPosition::UpperRight).label_font(FONT).draw()?)
}

/// Draws live and reserved bytes against the operation count.
pub fn memory_over_time(path: &Path, title: &str, history: &[[usize; 2]]) -> Result<()> {
    let mib = |bytes: usize| bytes as f64 / f64::from(1 << 20);
    let top = mib(history.iter().map(|[_, reserved]| *reserved).max().unwrap_or(1)) * 1.2;
    let area = SVGBackend::new(path, (WIDTH, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, FONT)
        .margin(16)
        .x_label_area_size(40)
        .y_label_area_size(70)
        .build_cartesian_2d(0..history.len(), 0.0..top)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .x_desc("operation")
        .y_desc("MiB")
        .draw()?;
    // One point per pixel, the highest, so that no peak is lost.
    let step = history.len().div_ceil(WIDTH as usize).max(1);
    for (series, (name, colour)) in [("live", OURS), ("reserved", OTHER)].into_iter().enumerate() {
        let highest =
            |part: &[[usize; 2]]| part.iter().map(|sample| sample[series]).max().unwrap_or(0);
        let points =
            history.chunks(step).enumerate().map(|(at, part)| (at * step, mib(highest(part))));
        chart.draw_series(LineSeries::new(points, colour))?.label(name).legend(swatch(colour));
    }
    draw_legend(&mut chart)?;
    area.present().with_context(|| path.display().to_string())
}

/// Draws a pair of bars, ours and the fastest peer's, for each named row.
pub fn against_peers(path: &Path, rows: &[(String, [f64; 2])]) -> Result<()> {
    let longest = rows.iter().flat_map(|(_, times)| *times).fold(0.0, f64::max);
    let area = SVGBackend::new(path, (WIDTH, 90 + 42 * rows.len() as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(120)
        .build_cartesian_2d(0.0..longest * 1.1, rows.len() as f64 - 0.5..-0.5)?;
    let name = |y: &f64| rows.get(y.round() as usize).map_or(String::new(), |row| row.0.clone());
    chart
        .configure_mesh()
        .disable_mesh()
        .y_labels(rows.len())
        .y_label_formatter(&name)
        .x_label_formatter(&|x| format!("{x:.0}"))
        .label_style(FONT)
        .x_desc("nanoseconds per operation (less is better)")
        .draw()?;
    for (series, (name, colour)) in
        [("streamalloc", OURS), ("fastest peer", OTHER)].into_iter().enumerate()
    {
        let bars = || {
            rows.iter()
                .enumerate()
                .map(|(at, row)| (row.1[series], at as f64 + 0.38 * (series as f64 - 1.0)))
        };
        let shapes =
            bars().map(|(ns, y)| Rectangle::new([(0.0, y), (ns, y + 0.36)], colour.filled()));
        chart.draw_series(shapes)?.label(name).legend(swatch(colour));
        chart.draw_series(bars().map(|(ns, y)| {
            Text::new(format!("{ns:.0}"), (ns + longest / 150.0, y + 0.05), FONT)
        }))?;
    }
    draw_legend(&mut chart)?;
    area.present().with_context(|| path.display().to_string())
}
