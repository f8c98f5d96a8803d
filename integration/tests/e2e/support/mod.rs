//! Helpers that several test modules use.

mod iterations;
mod processes;
mod specs;
mod streams;
mod tool;
mod waits;

pub use self::iterations::*;
pub use self::processes::*;
pub use self::specs::*;
pub use self::streams::*;
pub use self::tool::*;
pub use self::waits::*;

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
