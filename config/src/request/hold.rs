//! The value of `berth.hold`.

const MAX_CHARS: usize = 128;

/// Checks a hold's name. It has no `/`, which sets a pod's namespace apart from it.
pub(super) fn parse_hold(text: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    let begins_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
    match begins_well && text.len() <= MAX_CHARS && text.chars().all(is_allowed) {
        true => Ok(text.to_owned()),
        false => Err(format!(
            "give a name of up to {MAX_CHARS} letters, digits and _.- that begins with a letter or a digit"
        )),
    }
}
