//! Runs a property under libFuzzer, from inside a unit test.
//!
//! libFuzzer installs signal handlers, can run only once, and ends by exiting. So it runs in a
//! forked child, and the test carries on afterwards, with its destructors and further assertions.
//! The interface and the flags are described in <https://llvm.org/docs/LibFuzzer.html>.

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::{env, panic, ptr, slice};

// Builds and links libFuzzer.
use libfuzzer_sys as _;

use crate::mutation::{Input, TOKENS};
use crate::runner::seed;

type Property<'a> = &'a dyn Fn(&[u8]);

/// An input that takes longer than this is reported as a hang.
const INPUT_TIMEOUT_SECONDS: u32 = 20;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        argc: *mut c_int,
        argv: *mut *mut *const c_char,
        callback: unsafe extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
}

thread_local! {
    /// Points to the [`Property`] under test, since libFuzzer's callback takes no context.
    static PROPERTY: Cell<*const ()> = const { Cell::new(ptr::null()) };
}

/// Fuzzes for `$BERTH_FUZZ_SECONDS` in `$BERTH_FUZZ_DIR`, if `run.sh` has set them.
#[track_caller]
pub(crate) fn run_if_requested(samples: &[&[u8]], property: Property) {
    let (Ok(dir), Ok(seconds)) = (env::var("BERTH_FUZZ_DIR"), env::var("BERTH_FUZZ_SECONDS"))
    else {
        return;
    };
    write_corpus_and_dictionary(Path::new(&dir), samples).expect("cannot write the seed corpus");
    let failure = format!("{dir}/failure");
    let arguments = [
        "berth-fuzz".to_owned(),
        // libFuzzer's seed has 32 bits, and 0 asks for a random one.
        format!("-seed={}", (seed() as u32).max(1)),
        format!("-max_total_time={seconds}"),
        format!("-timeout={INPUT_TIMEOUT_SECONDS}"),
        format!("-dict={dir}/dictionary"),
        format!("-exact_artifact_path={failure}"),
        // Discards what the code under test prints and logs.
        "-close_fd_mask=3".to_owned(),
        format!("{dir}/corpus"),
    ];
    let status = in_child(|| drive(&arguments, property)).expect("cannot run libFuzzer");
    if !status.success() {
        match fs::read(&failure) {
            Ok(input) => panic!("BERTH_SEED={}, failing input: {:?}", seed(), Input(input)),
            Err(error) => panic!("libFuzzer ended with {status}; cannot read {failure}: {error}"),
        }
    }
}

fn write_corpus_and_dictionary(dir: &Path, samples: &[&[u8]]) -> io::Result<()> {
    fs::create_dir_all(dir.join("corpus"))?;
    for (index, sample) in samples.iter().enumerate() {
        fs::write(dir.join(format!("corpus/sample-{index}")), sample)?;
    }
    let mut dictionary = File::create(dir.join("dictionary"))?;
    for token in TOKENS {
        let escaped: String = token.bytes().map(|byte| format!("\\x{byte:02x}")).collect();
        writeln!(dictionary, "\"{escaped}\"")?;
    }
    Ok(())
}

fn in_child(body: impl FnOnce() -> c_int) -> io::Result<ExitStatus> {
    // SAFETY: `run.sh` runs one test per process, so no other test's thread can hold a lock that
    // the child needs. The child never returns from this function.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(io::Error::last_os_error());
    }
    if child == 0 {
        let code = panic::catch_unwind(panic::AssertUnwindSafe(body)).unwrap_or(1);
        // SAFETY: `_exit` has no preconditions.
        unsafe { libc::_exit(code) }
    }
    let mut status = 0;
    // SAFETY: `status` is valid for the one write.
    if unsafe { libc::waitpid(child, &raw mut status, 0) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(ExitStatus::from_raw(status))
}

fn drive(arguments: &[String], property: Property) -> c_int {
    // libFuzzer is about to discard stderr, and a panic's message must still be seen.
    let stderr = File::from(io::stderr().as_fd().try_clone_to_owned().expect("stderr is open"));
    panic::set_hook(Box::new(move |panic| drop(writeln!(&stderr, "{panic}"))));

    let arguments: Vec<_> =
        arguments.iter().map(|it| CString::new(it.as_str()).expect("it has no NUL")).collect();
    let mut pointers: Vec<_> =
        arguments.iter().map(|it| it.as_ptr()).chain([ptr::null()]).collect();
    let mut argc = arguments.len() as c_int;
    let mut argv = pointers.as_mut_ptr();
    PROPERTY.set((&raw const property).cast());
    // SAFETY: `argv` holds `argc` C strings and a null pointer. They and `property` outlive the
    // call, and libFuzzer calls `test_one_input` only during it, on this thread.
    unsafe { LLVMFuzzerRunDriver(&raw mut argc, &raw mut argv, test_one_input) }
}

/// A panic cannot unwind out of this function and aborts, which libFuzzer reports as a crash.
unsafe extern "C" fn test_one_input(data: *const u8, size: usize) -> c_int {
    // SAFETY: `drive`, which is further up this thread's stack, stored the address of its argument.
    let property = unsafe { *PROPERTY.get().cast::<Property>() };
    // SAFETY: libFuzzer passes an allocation of `size` bytes, which it keeps during the call.
    property(if size == 0 { &[] } else { unsafe { slice::from_raw_parts(data, size) } });
    0
}
