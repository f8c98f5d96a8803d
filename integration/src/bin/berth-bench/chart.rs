//! A bar chart in SVG.

use crate::page::figure;

const WIDTH: usize = 720;
const BARS_AT: usize = 300;
const LONGEST_BAR: f64 = 360.0;
const LINE: usize = 17;

/// Draws a group of bars for each metric, relative to the first stack. The last stack is
/// highlighted.
pub fn of_ratios<const S: usize>(stacks: [&str; S], metrics: &[(&str, [f64; S])]) -> String {
    let shares = Vec::from_iter(
        metrics.iter().map(|(name, values)| (*name, values.map(|it| it / values[0]))),
    );
    let longest = shares.iter().flat_map(|it| it.1).fold(1.0, f64::max);
    let title = format!("Cost as a share of that of {}; less is better", stacks[0]);
    draw(&title, stacks, &shares, |_| longest, |share| format!("{share:.2}"))
}

/// The same with the values themselves, and a scale for each metric.
pub fn of_values<const S: usize>(
    title: &str,
    stacks: [&str; S],
    metrics: &[(&str, [f64; S])],
) -> String {
    draw(title, stacks, metrics, |values| values.into_iter().fold(0.0, f64::max), figure)
}

fn draw<const S: usize>(
    title: &str,
    stacks: [&str; S],
    metrics: &[(&str, [f64; S])],
    longest: impl Fn([f64; S]) -> f64,
    label: impl Fn(f64) -> String,
) -> String {
    let (mut body, mut y) = (String::new(), 2 * LINE);
    for (name, values) in metrics {
        body += &format!("<text x='10' y='{}' font-weight='bold'>{name}</text>\n", y + LINE);
        for (at, (stack, &value)) in stacks.iter().zip(values).enumerate() {
            y += LINE;
            let width = (value / longest(*values) * LONGEST_BAR).ceil() as usize;
            let colour = if at + 1 == S { "#0969da" } else { "#afb8c1" };
            body += &format!(
                "<text x='{}' y='{y}' text-anchor='end'>{stack}</text>\
                <rect x='{BARS_AT}' y='{}' width='{width}' height='13' fill='{colour}'/>\
                <text x='{}' y='{y}'>{}</text>\n",
                BARS_AT - 8,
                y - 11,
                BARS_AT + width + 6,
                label(value),
            );
        }
        y += LINE / 2;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{}' font-family='sans-serif' font-size='12'>\n\
        <rect width='100%' height='100%' fill='white'/>\n\
        <text x='10' y='20' font-size='14'>{title}</text>\n{body}</svg>\n",
        y + LINE / 2,
    )
}
