//! Output that was dropped for lack of room, and the line that takes its place.

use berth_config::WhenFull;

#[derive(Default)]
pub struct Gap {
    /// What to call the stream or its file in a message.
    pub name: String,
    lost: u64,
    /// In this gap and all before it.
    total: u64,
}

impl Gap {
    pub fn new(name: String) -> Self {
        Self { name, lost: 0, total: 0 }
    }

    pub fn widen(&mut self, bytes: usize) {
        self.lost += bytes as u64;
        self.total += bytes as u64;
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn is_open(&self) -> bool {
        self.lost > 0
    }

    /// It begins with a newline of its own, since the gap may have begun anywhere.
    pub fn mark(&self) -> Option<Vec<u8>> {
        let mark = || format!("\n[berth: dropped {} bytes of output]\n", self.lost).into_bytes();
        self.is_open().then(mark)
    }

    /// Its mark has been written, or never will be.
    pub fn close(&mut self) {
        if self.is_open() {
            log::warn!("{}: dropped {} bytes of output", self.name, std::mem::take(&mut self.lost));
        }
    }
}

impl Drop for Gap {
    fn drop(&mut self) {
        self.close();
    }
}

/// What happens to output until there is room, for a message.
pub fn fate(when_full: WhenFull) -> &'static str {
    match when_full {
        WhenFull::Block => "output is held",
        WhenFull::Drop => "output is dropped",
    }
}
