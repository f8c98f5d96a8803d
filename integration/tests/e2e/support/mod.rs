//! What several tests use.

mod node;
mod rounds;
mod specs;
mod streams;

pub use self::node::*;
pub use self::rounds::*;
pub use self::specs::*;
pub use self::streams::*;

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
