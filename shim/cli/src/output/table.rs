//! Lays text out in columns.

use std::fmt::Display;

use berth_config::plain;

/// Shown in place of a value that was not measured.
const ABSENT: &str = "-";

/// The lines of a table. A heading that starts with `>` makes its column right-aligned.
pub fn lines<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let head = headings.map(|heading| heading.trim_start_matches('>').to_owned());
    let rows = Vec::from_iter([head].into_iter().chain(rows).map(|row| row.map(plain)));
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).zip(headings).map(|((cell, width), heading)| {
            // A width in a format string panics above 65,535.
            let padding = " ".repeat(width - cell.chars().count());
            if heading.starts_with('>') { padding + cell } else { format!("{cell}{padding}") }
        });
        Vec::from_iter(cells).join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

pub fn or_absent(value: Option<impl Display>) -> String {
    value.map_or_else(|| ABSENT.to_owned(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_are_aligned_and_escaped() {
        let rows = [["a\x1b[2J\n", "5"], ["é", "100"]].map(|row| row.map(str::to_owned));
        assert_eq!(
            lines(["ID", ">N"], rows),
            ["ID              N", "a\\u{1b}[2J\\n    5", "é             100"]
        );
    }
}
