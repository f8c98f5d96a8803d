//! Checks the rules under "Crates" in `docs/architecture.md`. These tests need no root.

mod crates;
mod failpoints;
mod modules;
mod sources;
