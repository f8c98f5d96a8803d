//! Whether containerd has abandoned a container. It makes no call when it does, so only the bundle
//! shows that.

use berth_engine::Bundle;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BundleState {
    InUse,
    /// containerd has run the `delete` command, which has removed the container from the host and
    /// may have yet to read `berth.exit`. It does so when a server does not answer in time after a
    /// restart (`cleanupAfterDeadShim`), and then publishes the container's exit itself.
    Deleted,
    /// containerd has removed the bundle.
    Gone,
    /// It has the record of a container with another init.
    Reused,
}

impl BundleState {
    /// `init` is the pid of the container's init, or `None` before its `Create`. A file that cannot
    /// be read proves nothing, and leaves the bundle in use.
    pub fn of(bundle: &Bundle, init: Option<u32>) -> Self {
        if init.is_none() {
            return if bundle.dir().exists() { Self::InUse } else { Self::Gone };
        }
        let has_record = !matches!(bundle.read_record(), Ok(None));
        let has_same_init = !bundle.read_pid().is_ok_and(|pid| pid != init);
        match (has_record, has_same_init) {
            (true, true) => Self::InUse,
            (false, true) => Self::Deleted,
            (false, false) => Self::Gone,
            (true, false) => Self::Reused,
        }
    }

    /// Whether the server is to drop the container. `init.pid` alone is no proof of that, since a
    /// hook can change it.
    pub fn is_abandoned(self) -> bool {
        matches!(self, Self::Deleted | Self::Gone)
    }

    /// Whether the files in the bundle are still this container's.
    pub fn is_own(self) -> bool {
        matches!(self, Self::InUse | Self::Deleted)
    }
}

#[cfg(test)]
mod tests {
    use super::BundleState::{Deleted, Gone, InUse, Reused};
    use super::*;

    #[test]
    fn a_bundle_shows_how_far_containerd_has_got_in_abandoning_it() {
        let dir = tempfile::tempdir().unwrap();
        let bundle = Bundle::new(dir.path());
        assert_eq!(BundleState::of(&bundle, None), InUse);

        bundle.write_pid(7).unwrap();
        std::fs::write(dir.path().join("berth.json"), "unreadable").unwrap();
        assert_eq!([7, 8].map(|pid| BundleState::of(&bundle, Some(pid))), [InUse, Reused]);
        bundle.remove_record().unwrap();
        assert_eq!(BundleState::of(&bundle, Some(7)), Deleted);
        drop(dir);
        assert_eq!([None, Some(7)].map(|init| BundleState::of(&bundle, init)), [Gone, Gone]);
    }
}
