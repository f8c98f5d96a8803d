//! Adds berth's CRI handler to containerd's configuration, and removes it.
//!
//! The `files` are merged into a `view` by the rules of the `installed` release. `add` and `remove`
//! compute their edits from that view. `plan` then has `verify` compare the views before and after:
//! first as berth computes them, and then as `containerd config dump` prints them.

mod add;
mod document;
mod files;
mod generated;
mod handler;
mod inherit;
mod installed;
mod load;
mod paths;
mod plan;
mod remove;
mod snippet;
#[cfg(test)]
mod tests;
mod verify;
mod view;

pub use self::files::Files;
pub use self::handler::{Handler, RUNC};
pub use self::installed::Installed;
pub use self::load::merge_rules;
pub use self::paths::{FILE, file_of, main_files};
pub use self::plan::plan;
pub use self::snippet::handler_snippet;
pub use self::view::{View, is_unset};
