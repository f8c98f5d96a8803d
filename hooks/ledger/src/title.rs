//! How messages and tables refer to a container.

const SHORT_ID_LENGTH: usize = 12;

/// The id, shortened as Docker and crictl do if it consists of 64 hex digits.
pub fn short_id(id: &str) -> &str {
    let is_random = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_random { &id[..SHORT_ID_LENGTH] } else { id }
}

/// `NAMESPACE/ID (NAME)`, with a short id.
pub fn title(namespace: &str, id: &str, name: Option<&str>) -> String {
    let name = name.map(|name| format!(" ({name})")).unwrap_or_default();
    format!("{namespace}/{}{name}", short_id(id))
}
