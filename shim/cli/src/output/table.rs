//! Lays text out in columns, within a width.

use std::fmt::Display;

use berth_config::plain;
use textwrap::core::display_width;

/// Shown in place of a value that was not measured.
const ABSENT: &str = "-";
const GAP: &str = "  ";

/// A column, and what becomes of it if the table is too wide.
#[derive(Clone, Copy)]
pub struct Column {
    heading: &'static str,
    is_right_aligned: bool,
    /// It is left out if there is no room, those with the lowest number first.
    drop_order: Option<u8>,
    /// Its cells are cut to this width before any column is left out.
    cut_to: usize,
    is_hidden_if_empty: bool,
}

impl Column {
    pub const fn left(heading: &'static str) -> Self {
        let (drop_order, cut_to) = (None, usize::MAX);
        Self { heading, is_right_aligned: false, drop_order, cut_to, is_hidden_if_empty: false }
    }

    pub const fn right(heading: &'static str) -> Self {
        Self { is_right_aligned: true, ..Self::left(heading) }
    }

    pub const fn dropped(self, order: u8) -> Self {
        Self { drop_order: Some(order), ..self }
    }

    pub const fn cut_to(self, cut_to: usize) -> Self {
        Self { cut_to, ..self }
    }

    pub const fn hidden_if_empty(self) -> Self {
        Self { is_hidden_if_empty: true, ..self }
    }
}

/// The lines of a table, none of them wider than `width`.
pub fn lines<const N: usize>(
    columns: [Column; N],
    rows: impl IntoIterator<Item = [String; N]>,
    width: usize,
) -> Vec<String> {
    let head = columns.map(|column| column.heading.to_owned());
    let rows = Vec::from_iter([head].into_iter().chain(rows).map(|row| row.map(plain)));
    let has_values = |at: usize| rows[1..].iter().any(|row| row[at] != ABSENT);
    let widest = |at: usize| rows.iter().map(|row| display_width(&row[at])).max().unwrap_or(0);
    let shown = (0..N).filter(|&at| !columns[at].is_hidden_if_empty || has_values(at));
    let shown = fit(&columns, shown.map(|at| (at, widest(at))).collect(), width);
    let line = |row: &[String; N]| {
        let cells = shown.iter().map(|&(at, width)| {
            let cell = cut(&row[at], width);
            // A width in a format string panics above 65,535.
            let padding = " ".repeat(width.saturating_sub(display_width(&cell)));
            if columns[at].is_right_aligned { padding + &cell } else { cell + &padding }
        });
        Vec::from_iter(cells).join(GAP).trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// Narrows `shown`, the index and the width of each column, until they fit.
fn fit(columns: &[Column], mut shown: Vec<(usize, usize)>, width: usize) -> Vec<(usize, usize)> {
    let total = |shown: &[(usize, usize)], is_cut: bool| {
        let each =
            shown.iter().map(|&(at, own)| if is_cut { own.min(columns[at].cut_to) } else { own });
        each.sum::<usize>() + GAP.len() * shown.len().saturating_sub(1)
    };
    while total(&shown, true) > width
        && let Some(first) = shown.iter().filter_map(|&(at, _)| columns[at].drop_order).min()
    {
        shown.retain(|&(at, _)| columns[at].drop_order != Some(first));
    }
    shown.iter_mut().for_each(|(_, own)| *own = width.min(*own));
    while total(&shown, false) > width {
        match shown.iter_mut().max_by_key(|(at, own)| (*own > columns[*at].cut_to, *own)) {
            Some((_, own @ 2..)) => *own -= 1,
            _ => drop(shown.pop()),
        }
    }
    shown
}

/// Names differ most at their ends, so the middle goes.
fn cut(cell: &str, width: usize) -> String {
    if display_width(cell) <= width {
        return cell.to_owned();
    }
    let take = |chars: &mut dyn Iterator<Item = char>, mut room: usize| {
        let fits = |c: &char| {
            room.checked_sub(display_width(c.encode_utf8(&mut [0; 4])))
                .map(|left| room = left)
                .is_some()
        };
        Vec::from_iter(chars.take_while(fits))
    };
    let Some(room) = width.checked_sub(1) else { return String::new() };
    let (start, end) =
        (take(&mut cell.chars(), room / 2), take(&mut cell.chars().rev(), room - room / 2));
    start.iter().chain(&['…']).chain(end.iter().rev()).collect()
}

pub fn or_absent(value: Option<impl Display>) -> String {
    value.map_or_else(|| ABSENT.to_owned(), |value| value.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    const COLUMNS: [Column; 4] = [
        Column::left("ID"),
        Column::right("N").dropped(0),
        Column::left("HOLD").hidden_if_empty(),
        Column::left("NAME").cut_to(8),
    ];

    #[test]
    fn cells_are_aligned_and_escaped() {
        let rows = [["a\x1b[2J\n", "5", "-", "x"], ["é", "100", "-", "y"]];
        assert_eq!(
            lines(COLUMNS, rows.map(|row| row.map(str::to_owned)), 80),
            ["ID              N  NAME", "a\\u{1b}[2J\\n    5  x", "é             100  y"]
        );
    }

    #[test]
    fn a_name_is_cut_in_the_middle_before_a_column_is_left_out() {
        let row = |width| {
            lines(COLUMNS, [["a", "1", "-", "shop-redis-1"].map(str::to_owned)], width).remove(1)
        };
        assert_eq!(
            [19, 15, 14].map(row),
            ["a   1  shop-redis-1", "a   1  sho…is-1", "a   shop…dis-1"]
        );
    }

    #[test]
    fn fuzz_no_line_is_wider_than_the_terminal() {
        berth_fuzz::fuzz(
            &["default/web-5d8f7c9b6-abcde/app", "日本語の名前\u{301}\t"],
            |bytes, text| {
                let width = usize::from(bytes.first().copied().unwrap_or(80)) % 100;
                let drawn = lines(COLUMNS, [[text; 4].map(str::to_owned)], width);
                assert!(drawn.iter().all(|line| display_width(line) <= width), "{drawn:?}");
            },
        );
    }
}
