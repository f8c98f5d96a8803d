//! `docs/metrics.md` must list the metrics that `berth metrics` exports.

use anyhow::Result;

use crate::read_page;

#[test]
fn the_manual_lists_every_metric_with_its_help_text() -> Result<()> {
    let rows =
        berth_cli::metric_descriptions().map(|it| format!("| `{}` | {} |\n", it.name, it.help));
    let rows = String::from_iter(rows);
    assert!(read_page("metrics.md")?.contains(&format!("{rows}\n")), "{rows}");
    Ok(())
}
