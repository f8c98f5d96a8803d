//! Output that is buffered on disk while a FIFO has no reader.
//!
//! The file has no name, so a crash cannot leave it behind. It exists only while it holds data.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use berth_config::settings::Logs;
use rustix::fs::{FallocateFlags, Mode, OFlags};

use super::source::CHUNK_BYTES;
use crate::logs::create_dir;

/// Holes are punched in units of this size, a multiple of any filesystem's block size.
const HOLE_BYTES: u64 = 256 << 10;

/// A queue of bytes.
pub struct Spool {
    dir: PathBuf,
    capacity: u64,
    /// The free capacity, which the container's two spools share.
    room: Arc<AtomicU64>,
    length: u64,
    ring: Ring,
}

/// A ring buffer in a file. `start` and `end` count bytes since it was last empty, and a file
/// offset is such a position modulo the capacity.
#[derive(Default)]
struct Ring {
    file: Option<File>,
    start: u64,
    end: u64,
}

impl Spool {
    /// A spool for stdout and one for stderr, which share `logs.spool`.
    pub fn pair(logs: &Logs) -> [Self; 2] {
        let (capacity, room) = (logs.spool.0, Arc::new(AtomicU64::new(logs.spool.0)));
        [(); 2].map(|()| {
            let (dir, room) = (logs.dir.clone(), Arc::clone(&room));
            Self { dir, capacity, room, length: 0, ring: Ring::default() }
        })
    }

    pub fn len(&self) -> u64 {
        self.length
    }

    pub fn room(&self) -> usize {
        self.room.load(SeqCst).try_into().unwrap_or(usize::MAX)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Appends `marker` and as much of `output` as fits, and returns how much that is. Appends
    /// nothing if that is none, or on failure.
    pub fn push(&mut self, marker: &[u8], output: &[u8]) -> io::Result<usize> {
        let (least, most) = (marker.len() as u64 + 1, (marker.len() + output.len()) as u64);
        let take = |room: u64| (room >= least).then(|| room.saturating_sub(most));
        let Ok(room) = self.room.fetch_update(SeqCst, SeqCst, take) else { return Ok(0) };
        let taken = room.min(most);
        let output = &output[..taken as usize - marker.len()];
        let pushed = self.ring.push(&[marker, output].concat(), &self.dir, self.capacity);
        match pushed {
            Ok(()) => self.length += taken,
            Err(_) => _ = self.room.fetch_add(taken, SeqCst),
        }
        pushed.map(|()| output.len())
    }

    /// Removes and returns the oldest bytes, at most one chunk.
    pub fn pop(&mut self) -> io::Result<Vec<u8>> {
        let bytes = self.ring.pop(self.capacity)?;
        self.length -= bytes.len() as u64;
        self.room.fetch_add(bytes.len() as u64, SeqCst);
        Ok(bytes)
    }

    /// Discards the content, and returns its length.
    pub fn clear(&mut self) -> u64 {
        self.ring = Ring::default();
        self.room.fetch_add(self.length, SeqCst);
        std::mem::take(&mut self.length)
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Ring {
    fn push(&mut self, bytes: &[u8], dir: &Path, capacity: u64) -> io::Result<()> {
        let file = self.file.take().map_or_else(|| create(dir), Ok)?;
        let at = self.end % capacity;
        let (first, wrapped) = bytes.split_at((capacity - at).min(bytes.len() as u64) as usize);
        let written = file.write_all_at(first, at).and_then(|()| file.write_all_at(wrapped, 0));
        self.end += if written.is_ok() { bytes.len() as u64 } else { 0 };
        self.file = Some(file).filter(|_| self.end > self.start);
        written
    }

    fn pop(&mut self, capacity: u64) -> io::Result<Vec<u8>> {
        let Some(file) = &self.file else { return Ok(Vec::new()) };
        let at = self.start % capacity;
        let count = (self.end - self.start).min(capacity - at).min(CHUNK_BYTES as u64);
        let mut bytes = vec![0; count as usize];
        file.read_exact_at(&mut bytes, at)?;
        self.start += count;
        let [from, to] = [at, at + count].map(|offset| offset - offset % HOLE_BYTES);
        // Newer bytes may have wrapped into that unit already.
        let is_consumed = to > from && self.end - self.start + (at + count - from) <= capacity;
        if self.start == self.end {
            *self = Self::default();
        } else if is_consumed {
            // On a filesystem without holes this fails, and the capacity still bounds the file.
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(file, hole, from, to - from);
        }
        Ok(bytes)
    }
}

fn create(dir: &Path) -> io::Result<File> {
    create_dir(dir)?;
    let (flags, mode) = (OFlags::RDWR | OFlags::CLOEXEC, Mode::from(0o600));
    let named = |_| {
        let path = dir.join(format!(".spool.{}", rustix::thread::gettid().as_raw_pid()));
        let file = rustix::fs::open(&path, flags | OFlags::CREATE | OFlags::EXCL, mode);
        rustix::fs::unlink(&path).and(file)
    };
    Ok(rustix::fs::open(dir, flags | OFlags::TMPFILE, mode).or_else(named)?.into())
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    #[derive(Debug, Clone, Copy)]
    enum Operation {
        /// Pushes this much pseudo-random data, or as much as fits.
        Push {
            bytes: usize,
            seed: u32,
        },
        Pop,
    }

    /// Phases that fill and drain by turns, so that the ring wraps and is rarely empty.
    fn any_operations() -> impl Strategy<Value = Vec<Operation>> {
        let phase = |pushes: u32| {
            let push = (0..=CHUNK_BYTES, any::<u32>())
                .prop_map(|(bytes, seed)| Operation::Push { bytes, seed });
            vec(prop_oneof![pushes => push, 10 - pushes => Just(Operation::Pop)], 0..100)
        };
        vec([phase(8), phase(4)], 1..=4).prop_map(|phases| phases.concat().concat())
    }

    /// Bytes without a short period, so that a read at a wrong offset is noticed.
    fn data(count: usize, seed: u32) -> Vec<u8> {
        let hash = |index: u32| (index.wrapping_add(seed).wrapping_mul(0x9e37_79b1) >> 24) as u8;
        (0..count as u32).map(hash).collect()
    }

    #[test]
    fn the_ring_is_a_queue_that_never_exceeds_its_capacity() {
        let capacity = select(&[1_usize, 1000, 300_000, 1 << 20][..]);
        berth_fuzz::check_cases(24, (capacity, any_operations()), |(capacity, operations)| {
            let dir = tempfile::tempdir().unwrap();
            let (mut ring, mut model) = (Ring::default(), VecDeque::new());
            for operation in operations {
                match operation {
                    Operation::Push { bytes, seed } => {
                        let bytes = data(bytes.min(capacity - model.len()), seed);
                        ring.push(&bytes, dir.path(), capacity as u64).unwrap();
                        model.extend(bytes);
                    }
                    Operation::Pop => {
                        let bytes = ring.pop(capacity as u64).unwrap();
                        assert!(model.drain(..bytes.len()).eq(bytes));
                    }
                }
                let size = ring.file.as_ref().map(|file| file.metadata().unwrap().len());
                assert!(size.is_none() == model.is_empty() && size <= Some(capacity as u64));
            }
            assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 0);
        });
    }
}
