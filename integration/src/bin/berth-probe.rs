//! Does inside a container what busybox cannot.
//!
//! Without arguments, it makes some system calls and prints each result. `group COMMAND...` runs a
//! command in a new process group.

#![allow(unsafe_code, reason = "its purpose is raw system calls")]

use std::os::unix::process::CommandExt;
use std::process::Command;

/// Far above any call that Linux has.
const FUTURE_CALL: i64 = 4000;

fn main() {
    match Vec::from_iter(std::env::args().skip(1)).as_slice() {
        [verb, program, rest @ ..] if verb == "group" => {
            let error = Command::new(program).args(rest).process_group(0).exec();
            panic!("{program}: {error}");
        }
        _ => try_calls(),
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
        ("future", FUTURE_CALL, 0),
    ] {
        // SAFETY: every pointer argument is null, and a child that one of these makes has its own
        // copy of the memory.
        let result = unsafe { libc::syscall(number, argument, 0_usize, 0_usize, 0_usize, 0_usize) };
        match result {
            0 if number == libc::SYS_clone => std::process::exit(0),
            -1 => println!("{name}: {}", std::io::Error::last_os_error()),
            _ => println!("{name}: ok"),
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
