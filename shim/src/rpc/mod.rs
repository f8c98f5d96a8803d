//! containerd's task protocol, over ttrpc.

mod call;
mod lifetime;
mod server;
mod service;

pub use self::server::{Setup, serve};
