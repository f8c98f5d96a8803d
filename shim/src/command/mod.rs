//! The binary as containerd runs it: `start`, `delete`, `-info` and `-v`.

mod bootstrap;
mod delete;
mod dispatch;
mod invocation;
mod start;

pub use self::dispatch::main;
