//! containerd's task protocol, over ttrpc.

mod call;
mod server;
mod service;

pub use self::server::{Setup, serve};
