//! `docs/metrics.md`, the dashboard and the rules must have the metrics that `berth metrics` exports.

use anyhow::{Context, Result};
use berth_cli::{MetricDescription, metric_descriptions, node_metric_descriptions};
use berth_integration::read_example;
use serde_json::Value;

use crate::read_page;

#[test]
fn the_manual_lists_every_metric_with_its_help_text() -> Result<()> {
    let row = |it: MetricDescription| format!("| `{}` | {} |\n", it.name, it.help);
    let containers = String::from_iter(metric_descriptions().map(row));
    for rows in [containers, node_metric_descriptions().map(row).collect()] {
        assert!(read_page("metrics.md")?.contains(&format!("{rows}\n")), "{rows}");
    }
    Ok(())
}

/// Asserts that `query` has a metric, and only those that berth exports.
fn assert_names_berths_metrics(query: &str) {
    let exported = Vec::from_iter(metric_descriptions().chain(node_metric_descriptions()));
    let words = query.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names = Vec::from_iter(words.filter(|word| word.starts_with("berth_")));
    assert!(!names.is_empty(), "{query} has no metric");
    for name in names {
        assert!(exported.iter().any(|it| it.name == name), "berth has no {name}");
    }
}

#[test]
fn every_query_of_the_dashboard_and_the_rules_names_a_metric_that_berth_has() -> Result<()> {
    let dashboard: Value = serde_json::from_str(&read_example("monitoring/dashboard.json")?)?;
    let panels = dashboard["panels"].as_array().context("no panels")?;
    let targets = panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let mut queries = Vec::from_iter(targets.map(|target| &target["expr"]));
    assert!(queries.len() >= panels.len());
    queries.push(&dashboard["templating"]["list"][1]["query"]);
    queries.iter().for_each(|query| assert_names_berths_metrics(query.as_str().unwrap_or("")));
    assert_names_berths_metrics(&read_example("monitoring/rules.yaml")?);
    Ok(())
}
