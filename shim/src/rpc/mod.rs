//! containerd's task protocol, over ttrpc.

mod lifetime;
mod server;
mod service;

pub use self::server::{Setup, serve};
