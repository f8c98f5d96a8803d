//! The `berth` command-line tool.
//!
//! It has no daemon. It reads the ledger, the bundles and the kernel's files, and asks the shims
//! for their counters through the [`ShimClient`] that the caller passes to [`main`].
//!
//! `command_line` dispatches to one module for each subcommand: `ps`, `cores`, `plan`, `resize`,
//! `release`, `events`, `logs`, `stats`, `noise`, `metrics`, `device_plugin`, `doctor` and `setup`. The other modules are
//! shared by those.

mod arguments;
mod command_line;
mod container_metrics;
mod cores;
mod counters;
mod device_plugin;
mod doctor;
mod events;
mod host;
mod inventory;
mod logs;
mod metrics;
mod noise;
mod output;
mod plan;
mod ps;
mod release;
mod resize;
mod selection;
mod setup;
mod shim_client;
mod stats;
mod unmet;

pub use crate::command_line::main;
pub use crate::container_metrics::{MetricDescription, metric_descriptions};
pub use crate::metrics::node_metric_descriptions;
pub use crate::shim_client::{ShimAddress, ShimClient};
