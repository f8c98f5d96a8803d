//! The size of a terminal.

use serde::{Deserialize, Serialize};

/// A terminal's size in characters.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WindowSize {
    /// The height.
    pub rows: u16,
    /// The width.
    pub columns: u16,
}

impl WindowSize {
    /// Takes the height first, like the kernel's `struct winsize`.
    pub fn new(rows: u16, columns: u16) -> Self {
        Self { rows, columns }
    }
}
