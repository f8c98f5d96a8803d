//! The names that this crate had at commit 4b80264. berth itself does not use them.

pub use crate::command::main as shim_main;
pub use crate::tool::main as tool_main;
