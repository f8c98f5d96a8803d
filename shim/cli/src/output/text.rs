//! Formats sizes, counts and lists for people to read.

use textwrap::{Options, WordSplitter};

/// Formats bytes in binary units, with one decimal for values below 100.
pub fn format_size(bytes: f64) -> String {
    let power = (bytes.max(1.0).log2() / 10.0).min(6.0) as usize;
    let (value, unit) = (bytes / 1024_f64.powi(power as i32), &"BKMGTPE"[power..=power]);
    format!("{value:.*}{unit}", usize::from(power > 0 && value < 99.95))
}

/// `1 container`, `2 containers`.
pub fn count(number: usize, noun: &str) -> String {
    let ending = if noun.ends_with('s') { "es" } else { "s" };
    format!("{number} {noun}{}", if number == 1 { "" } else { ending })
}

/// Joins the first few of `names`, and says how many more there are.
pub fn short_list(names: impl IntoIterator<Item = String>) -> String {
    const SHOWN: usize = 5;
    let mut names = Vec::from_iter(names);
    let more = names.len().checked_sub(SHOWN).filter(|&more| more > 0);
    names.truncate(SHOWN);
    names.join(", ") + &more.map(|more| format!(" and {more} more")).unwrap_or_default()
}

/// `text` in lines of at most `width` columns, each with its line end. All but the first are indented.
pub fn wrap(text: &str, indent: usize, width: usize) -> String {
    let indent = " ".repeat(indent.min(width / 2));
    let options = Options::new(width).subsequent_indent(&indent);
    textwrap::fill(text, options.word_splitter(WordSplitter::NoHyphenation)) + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_short() {
        let sizes = [0.0, 1023.0, 1024.0, 150e6, u64::MAX as f64].map(format_size);
        assert_eq!(sizes, ["0B", "1023B", "1.0K", "143M", "16.0E"]);
    }
}
