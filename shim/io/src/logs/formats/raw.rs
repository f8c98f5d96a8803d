//! The raw format: the unmodified bytes, in separate files for each stream, without timestamps.

use std::io;
use std::os::fd::BorrowedFd;

use crate::logs::rotation::RotatingFiles;

/// Writes `output` and advances it past what was written. Rotates between lines where possible.
/// With `flush`, each append is all or nothing.
pub fn write(
    files: &mut RotatingFiles,
    dir: BorrowedFd<'_>,
    output: &mut &[u8],
    flush: bool,
) -> io::Result<()> {
    while !output.is_empty() {
        let (current, room) = files.current(dir, false)?;
        let fitting = match output.get(..room).filter(|_| output.len() > room) {
            None => output.len(),
            Some(head) => match memchr::memrchr(b'\n', head) {
                Some(at) => at + 1,
                None if current.ends_line && current.size > 0 => 0,
                None => room,
            },
        };
        let written = match &output[..fitting] {
            [] => files.rotate(dir).map(|()| 0),
            bytes if flush => current.append_whole(bytes).map(|()| fitting),
            bytes => current.append(bytes),
        };
        *output = &output[written?..];
    }
    Ok(())
}
