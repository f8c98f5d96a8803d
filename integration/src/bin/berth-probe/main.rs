//! Does inside a container what busybox cannot.
//!
//! Without arguments, it makes some system calls and prints each result. Otherwise:
//!
//! - `die-with-parent` asks for SIGKILL when its parent exits, prints `ready`, and waits.
//! - `group COMMAND...` runs a command in a new process group.
//! - `hold FD FILE` makes a file, and then holds the lock of the pipe FD until it is killed.
//! - `observe PATH...` prints how it is confined, and what it finds at each path.
//! - `observe-and-stay PATH...` then prints `done`, and waits to be killed.
//! - `spin` keeps a CPU busy. Each second it prints the share of that second in which it did not run.
//! - `hook FILE` appends the same, and the state that it is given, to a file.

#![allow(unsafe_code, reason = "its purpose is raw system calls")]

mod observe;

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::pipe::SpliceFlags;

use self::observe::{observe, observe_inside};

/// Far above any call that Linux has.
const FUTURE_CALL: i64 = 4000;

fn main() -> io::Result<()> {
    match Vec::from_iter(std::env::args().skip(1)).as_slice() {
        [verb] if verb == "die-with-parent" => {
            rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
            println!("ready");
            loop {
                std::thread::park();
            }
        }
        [verb, program, rest @ ..] if verb == "group" => {
            return Err(Command::new(program).args(rest).process_group(0).exec());
        }
        [verb, fd, file] if verb == "hold" => hold(fd, file)?,
        [verb, paths @ ..] if verb == "observe" => {
            print!("{}{}", observe("", paths), observe_inside());
        }
        [verb, paths @ ..] if verb == "observe-and-stay" => {
            println!("{}{}done", observe("", paths), observe_inside());
            loop {
                std::thread::park();
            }
        }
        [verb, file] if verb == "hook" => {
            let state = io::read_to_string(io::stdin())?;
            let text = format!("{}state: {state}\n", observe("/rootfs", &[]));
            std::fs::File::options().append(true).open(file)?.write_all(text.as_bytes())?;
        }
        [verb] if verb == "spin" => spin(),
        _ => try_calls(),
    }
    Ok(())
}

fn spin() -> ! {
    /// Reading the clock takes a small part of this.
    const GAP: Duration = Duration::from_micros(1);
    loop {
        let began = Instant::now();
        let (mut last, mut lost) = (began, Duration::ZERO);
        while last - began < Duration::from_secs(1) {
            let now = Instant::now();
            lost += Some(now - last).filter(|&gap| gap > GAP).unwrap_or_default();
            last = now;
        }
        println!("{}", lost.div_duration_f64(last - began));
    }
}

/// A splice keeps a pipe locked while it waits for a socket: an idle one, or for stdin a full one.
fn hold(fd: &str, file: &str) -> io::Result<()> {
    let (mut socket, _peer) = UnixStream::pair()?;
    let splice = |from: BorrowedFd<'_>, to: BorrowedFd<'_>| {
        std::fs::write(file, "")?;
        Ok(rustix::pipe::splice(from, None, to, None, 4096, SpliceFlags::empty()).map(drop)?)
    };
    match fd {
        "0" => {
            socket.set_nonblocking(true)?;
            while socket.write(&[0; 4096]).is_ok() {}
            socket.set_nonblocking(false)?;
            splice(io::stdin().as_fd(), socket.as_fd())
        }
        "1" => splice(socket.as_fd(), io::stdout().as_fd()),
        _ => splice(socket.as_fd(), io::stderr().as_fd()),
    }
}

/// Makes a system call with one argument that is not a pointer, and zero for the others.
fn call(number: i64, argument: usize) -> io::Result<i64> {
    // SAFETY: every pointer argument is null, and a child that one of these makes has its own copy
    // of the memory.
    match unsafe { libc::syscall(number, argument, 0_usize, 0_usize, 0_usize, 0_usize) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

fn try_calls() {
    let user_namespace = (libc::CLONE_NEWUSER | libc::SIGCHLD) as usize;
    for (name, number, argument) in [
        ("clone", libc::SYS_clone, libc::SIGCHLD as usize),
        ("clone-newuser", libc::SYS_clone, user_namespace),
        ("clone3", libc::SYS_clone3, 0),
        ("unshare-newuser", libc::SYS_unshare, libc::CLONE_NEWUSER as usize),
        ("personality-norandom", libc::SYS_personality, libc::ADDR_NO_RANDOMIZE as usize),
        ("keyctl", libc::SYS_keyctl, usize::MAX),
        ("mseal", 462, 1),
        ("future", FUTURE_CALL, 0),
    ] {
        match call(number, argument) {
            Ok(0) if number == libc::SYS_clone => std::process::exit(0),
            Ok(_) => println!("{name}: ok"),
            Err(error) => println!("{name}: {error}"),
        }
    }
    let mut description = [0_u8; 256];
    let (session, size) = (libc::KEY_SPEC_SESSION_KEYRING, description.len());
    // SAFETY: the kernel writes at most `size` bytes, which is the array's length.
    unsafe {
        libc::syscall(
            libc::SYS_keyctl,
            libc::KEYCTL_DESCRIBE,
            session,
            description.as_mut_ptr(),
            size,
        )
    };
    // Without the container's id, which ends the name.
    println!(
        "keyring: {}",
        String::from_utf8_lossy(&description).split(['.', '\0']).next().unwrap_or_default()
    );
}
