//! Reading OCI JSON into oci-spec's types, with the meaning that it has to runc. Every field that
//! is unknown or ignored is reported.

mod adapt;
mod json;
mod read;
mod schema;
#[cfg(test)]
mod tests;

pub(crate) use self::json::Skipped;
pub use self::read::{CheckedSpec, Decoded, Document, check, parse, read, resources};
pub(crate) use self::read::{parse_without, reread};
