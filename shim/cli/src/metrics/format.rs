//! Prometheus's text format.

use berth_config::is_unprintable;

/// The samples of one metric, each with its labels. Nothing if there is none.
pub fn family(name: &str, help: &str, samples: impl Iterator<Item = (String, f64)>) -> String {
    let samples = String::from_iter(samples.map(|(labels, value)| match labels.is_empty() {
        true => format!("berth_{name} {value}\n"),
        false => format!("berth_{name}{{{labels}}} {value}\n"),
    }));
    if samples.is_empty() {
        return samples;
    }
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP berth_{name} {help}\n# TYPE berth_{name} {kind}\n{samples}")
}

/// Formats the string members of an object as labels. Control characters that the format cannot
/// escape are replaced, since the text may go to a terminal.
pub fn labels(object: &serde_json::Value) -> String {
    let label = |(name, value): (&String, &serde_json::Value)| {
        let value = value.as_str()?.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Some(format!("{name}=\"{}\"", value.replace(is_unprintable, "\u{fffd}")))
    };
    Vec::from_iter(object.as_object().into_iter().flatten().filter_map(label)).join(",")
}
