//! Loop devices.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use crate::errno::check;

const LOOP_CONFIGURE: libc::Ioctl = 0x4c0a;
const LOOP_CTL_GET_FREE: libc::Ioctl = 0x4c82;
const READ_ONLY: u32 = 1;
const AUTOCLEAR: u32 = 4;
/// Another program can take a free device before it is configured.
const ATTEMPTS: u32 = 100;

/// The kernel's `struct loop_config`, of which berth sets two fields.
#[repr(C, align(8))]
struct Config {
    fd: u32,
    before_flags: [u32; 14],
    flags: u32,
    after_flags: [u32; 60],
}

/// Attaches `file` to a free loop device, and returns that and its path. The kernel detaches the file
/// when the device is neither open nor mounted.
pub fn attach_loop_device(file: &File, read_only: bool) -> io::Result<(File, String)> {
    let open = |path: &str| File::options().read(true).write(true).open(path);
    let control = open("/dev/loop-control")?;
    let flags = AUTOCLEAR | if read_only { READ_ONLY } else { 0 };
    let config =
        Config { fd: file.as_raw_fd() as u32, before_flags: [0; 14], flags, after_flags: [0; 60] };
    for _ in 0..ATTEMPTS {
        // SAFETY: this request takes no argument.
        let number = check(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE) })?;
        let path = format!("/dev/loop{number}");
        let device = open(&path)?;
        // SAFETY: the kernel reads a `struct loop_config`, whose 304 bytes are `Config`'s.
        match check(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE, &raw const config) }) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {}
            result => return result.map(|_| (device, path)),
        }
    }
    Err(io::Error::from_raw_os_error(libc::EBUSY))
}

const _: () = assert!(size_of::<Config>() == 304);
