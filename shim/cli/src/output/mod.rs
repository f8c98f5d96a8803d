//! Formatting and printing.

pub mod keyboard;
mod stdout;
pub mod table;
pub mod terminal;
pub mod text;

pub use self::stdout::{print, print_json};
