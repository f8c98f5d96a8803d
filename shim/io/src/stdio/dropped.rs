//! Counting output that was dropped for lack of space, and the marker line that replaces it.

use berth_config::settings::WhenFull;

#[derive(Default)]
pub struct DroppedBytes {
    /// The name of the stream or its file in messages.
    pub name: String,
    /// Bytes dropped since the last marker.
    pending: u64,
    /// All bytes dropped so far, including the pending ones.
    total: u64,
}

impl DroppedBytes {
    pub fn new(name: String) -> Self {
        Self { name, pending: 0, total: 0 }
    }

    pub fn add(&mut self, bytes: usize) {
        self.pending += bytes as u64;
        self.total += bytes as u64;
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn is_pending(&self) -> bool {
        self.pending > 0
    }

    /// The line that reports the pending bytes. It starts with a newline, because the loss may have
    /// begun in the middle of a line.
    pub fn marker(&self) -> Option<Vec<u8>> {
        let marker =
            || format!("\n[berth: dropped {} bytes of output]\n", self.pending).into_bytes();
        self.is_pending().then(marker)
    }

    /// Logs and resets the pending count, once its marker has been written or never will be.
    pub fn clear_pending(&mut self) {
        if self.is_pending() {
            log::warn!(
                "{}: dropped {} bytes of output",
                self.name,
                std::mem::take(&mut self.pending)
            );
        }
    }
}

impl Drop for DroppedBytes {
    fn drop(&mut self) {
        self.clear_pending();
    }
}

/// What happens to output while there is no space, for messages.
pub fn when_full_effect(when_full: WhenFull) -> &'static str {
    match when_full {
        WhenFull::Block => "output is held",
        WhenFull::Drop => "output is dropped",
    }
}
