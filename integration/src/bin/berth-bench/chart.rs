//! A bar chart in SVG.

const WIDTH: usize = 720;
const BARS_AT: usize = 300;
const LONGEST_BAR: f64 = 360.0;
const LINE: usize = 17;

/// Draws a group of bars for each metric, relative to the first stack. The last stack is
/// highlighted.
pub fn draw<const S: usize>(stacks: [&str; S], metrics: &[(&str, [f64; S])]) -> String {
    let shares = |values: &[f64; S]| values.map(|value| value / values[0]);
    let longest = metrics.iter().flat_map(|(_, values)| shares(values)).fold(1.0, f64::max);
    let (mut body, mut y) = (String::new(), 2 * LINE);
    for (name, values) in metrics {
        body += &format!("<text x='10' y='{}' font-weight='bold'>{name}</text>\n", y + LINE);
        for (at, (stack, share)) in stacks.iter().zip(shares(values)).enumerate() {
            y += LINE;
            let width = (share / longest * LONGEST_BAR).ceil() as usize;
            let colour = if at + 1 == S { "#0969da" } else { "#afb8c1" };
            body += &format!(
                "<text x='{}' y='{y}' text-anchor='end'>{stack}</text>\
                <rect x='{BARS_AT}' y='{}' width='{width}' height='13' fill='{colour}'/>\
                <text x='{}' y='{y}'>{share:.2}</text>\n",
                BARS_AT - 8,
                y - 11,
                BARS_AT + width + 6,
            );
        }
        y += LINE / 2;
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{}' font-family='sans-serif' font-size='12'>\n\
        <rect width='100%' height='100%' fill='white'/>\n\
        <text x='10' y='20' font-size='14'>Cost as a share of that of {}; less is better</text>\n{body}</svg>\n",
        y + LINE / 2,
        stacks[0],
    )
}
