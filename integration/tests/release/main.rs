//! A program written against `berth-config`, `berth-hooks` and `berth` as of commit 4b80264. It
//! uses every public item of that commit, and must keep compiling and passing.
//!
//! Do not adapt it to a change in those crates: fix their `compat` modules instead. It must also
//! pass when this folder is copied into a checkout of that commit, given the same dev-dependencies.

#![allow(deprecated, reason = "the old API is what is tested")]
#![allow(clippy::type_complexity, reason = "signatures are written out as fn pointer types")]
#![allow(clippy::unwrap_used, reason = "helper functions may panic, as tests do")]

#[macro_use]
mod shape;

mod admission;
mod cgroup;
mod entry_points;
mod errors;
mod files;
mod host;
mod ledger;
mod node;
mod placement;
mod request;
mod settings;
mod spec;
mod support;
mod values;
