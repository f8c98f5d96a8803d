//! Output that waits on disk for the engine to return.
//!
//! The file has no name, so no crash leaves it behind, and it exists only while it holds something.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use berth_config::Logs;
use rustix::fs::{FallocateFlags, Mode, OFlags};

use super::disk;
use super::source::CHUNK_BYTES;
use crate::logs::store;

/// Space is given back in these units, which any filesystem's blocks divide.
const HOLE_BYTES: u64 = 256 << 10;

/// A queue of bytes.
pub struct Spool {
    dir: PathBuf,
    capacity: u64,
    /// What the container's spools may still take, together.
    room: Rc<Cell<u64>>,
    length: u64,
    ring: Ring,
}

/// Positions count from when it was last empty, and wrap at the capacity.
#[derive(Default)]
struct Ring {
    file: Option<File>,
    start: u64,
    end: u64,
}

impl Spool {
    /// One for each stream.
    pub fn pair(logs: &Logs) -> [Self; 2] {
        let (capacity, room) = (logs.spool.0, Rc::new(Cell::new(logs.spool.0)));
        [(); 2].map(|()| {
            let (dir, room) = (logs.dir.clone(), Rc::clone(&room));
            Self { dir, capacity, room, length: 0, ring: Ring::default() }
        })
    }

    pub fn len(&self) -> u64 {
        self.length
    }

    pub fn room(&self) -> usize {
        self.room.get().try_into().unwrap_or(usize::MAX)
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Adds all of `bytes`, for which there must be room, or none.
    pub async fn push(&mut self, bytes: Vec<u8>) -> io::Result<()> {
        let (count, dir, capacity) = (bytes.len() as u64, self.dir.clone(), self.capacity);
        self.room.set(self.room.get() - count);
        let pushed = disk::run(&mut self.ring, move |ring| ring.push(&bytes, &dir, capacity)).await;
        match pushed {
            Ok(()) => self.length += count,
            Err(_) => self.room.set(self.room.get() + count),
        }
        pushed
    }

    /// Takes the oldest bytes.
    pub async fn pop(&mut self) -> io::Result<Vec<u8>> {
        let capacity = self.capacity;
        let bytes = disk::run(&mut self.ring, move |ring| ring.pop(capacity)).await?;
        self.length -= bytes.len() as u64;
        self.room.set(self.room.get() + bytes.len() as u64);
        Ok(bytes)
    }

    /// Returns how many bytes it held.
    pub fn clear(&mut self) -> u64 {
        disk::discard(std::mem::take(&mut self.ring).file);
        self.room.set(self.room.get() + self.length);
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
        let is_spent = to > from && self.end - self.start + (at + count - from) <= capacity;
        if self.start == self.end {
            *self = Self::default();
        } else if is_spent {
            // Where there are no holes, the capacity is still the bound.
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(file, hole, from, to - from);
        }
        Ok(bytes)
    }
}

fn create(dir: &Path) -> io::Result<File> {
    store::create_dir(dir)?;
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

    use super::*;

    #[test]
    fn the_ring_is_a_queue_that_never_outgrows_its_capacity() {
        let (dir, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(3));
        for capacity in [1, 1000, 300_000, 1 << 20] {
            let (mut ring, mut model) = (Ring::default(), VecDeque::new());
            for step in 0..400 {
                // It fills and drains by turns, and is rarely empty.
                if rng.u8(..10) < [8, 4][step / 50 % 2] {
                    let mut bytes = vec![0; rng.usize(..=CHUNK_BYTES.min(capacity - model.len()))];
                    rng.fill(&mut bytes);
                    ring.push(&bytes, dir.path(), capacity as u64).unwrap();
                    model.extend(bytes);
                } else {
                    let bytes = ring.pop(capacity as u64).unwrap();
                    assert!(model.drain(..bytes.len()).eq(bytes), "step {step} of {capacity}");
                }
                let size = ring.file.as_ref().map(|file| file.metadata().unwrap().len());
                assert!(size.is_none() == model.is_empty() && size <= Some(capacity as u64));
            }
        }
        assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 0);
    }
}
