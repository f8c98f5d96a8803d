//! Text in columns, and figures for people.

use std::fmt::Display;

use berth_config::plain;

/// What stands for a figure that was not measured.
const ABSENT: &str = "-";

/// The lines of a table. A heading that starts with `>` is that of a column of figures.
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

/// In binary units, with at most three digits where there is room.
pub fn size(bytes: f64) -> String {
    let power = (bytes.max(1.0).log2() / 10.0).min(6.0) as usize;
    let (value, unit) = (bytes / 1024_f64.powi(power as i32), &"BKMGTPE"[power..=power]);
    format!("{value:.*}{unit}", usize::from(power > 0 && value < 99.95))
}

/// `1 container`, `2 containers`.
pub fn count(number: usize, noun: &str) -> String {
    let ending = if noun.ends_with('s') { "es" } else { "s" };
    format!("{number} {noun}{}", if number == 1 { "" } else { ending })
}

/// The first few of `names`, and how many more there are.
pub fn some_of(names: impl IntoIterator<Item = String>) -> String {
    const SHOWN: usize = 5;
    let mut names = Vec::from_iter(names);
    let more = names.len().checked_sub(SHOWN).filter(|&more| more > 0);
    names.truncate(SHOWN);
    names.join(", ") + &more.map(|more| format!(" and {more} more")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_line_up_and_stay_text() {
        let rows = [["a\x1b[2J\n", "5"], ["é", "100"]].map(|row| row.map(str::to_owned));
        assert_eq!(
            lines(["ID", ">N"], rows),
            ["ID              N", "a\\u{1b}[2J\\n    5", "é             100"]
        );
    }

    #[test]
    fn sizes_are_short() {
        let sizes = [0.0, 1023.0, 1024.0, 150e6, u64::MAX as f64].map(size);
        assert_eq!(sizes, ["0B", "1023B", "1.0K", "143M", "16.0E"]);
    }
}
