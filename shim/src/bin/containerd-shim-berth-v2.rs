//! The runtime `io.containerd.berth.v2`.

// A container's life executes this program at least four times. Only glibc gives std the arguments
// without Rust's start.
#![cfg_attr(all(target_env = "gnu", not(test)), no_main)]

#[cfg(all(target_env = "gnu", not(test)))]
#[allow(unsafe_code, reason = "with `no_main`, nothing else has this name")]
#[unsafe(no_mangle)]
extern "C" fn main() -> std::ffi::c_int {
    berth_sys::entry::run(berth::command::main)
}

#[cfg(not(all(target_env = "gnu", not(test))))]
fn main() -> std::process::ExitCode {
    berth::command::main()
}
