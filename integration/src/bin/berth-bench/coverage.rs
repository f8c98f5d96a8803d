//! Which functions of a program each process runs, found with a breakpoint on every function.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::mpsc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Event, Options};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

const INT3: u8 = 0xcc;

/// For each process, in the order in which they began, the addresses of the functions that it ran.
pub type Coverage = Vec<BTreeSet<u64>>;

/// Traces `root` and its descendants until all have exited. `program` must have a fixed address,
/// and `functions` are the sorted addresses of its functions.
pub fn trace(
    root: u32,
    program: &Path,
    functions: Vec<u64>,
) -> Result<JoinHandle<Result<Coverage>>> {
    let (inode, (attached, is_attached)) = (program.metadata()?.ino(), mpsc::channel());
    let tracer = std::thread::spawn(move || {
        attached.send(attach(root))?;
        Tracer { inode, functions, ..Tracer::default() }.run()
    });
    is_attached.recv()?.map(|()| tracer)
}

fn attach(pid: u32) -> Result<()> {
    let options = Options::PTRACE_O_TRACEFORK
        | Options::PTRACE_O_TRACEVFORK
        | Options::PTRACE_O_TRACECLONE
        | Options::PTRACE_O_TRACEEXEC;
    std::fs::read_dir(format!("/proc/{pid}/task"))?.try_for_each(|thread| {
        let tid = thread?.file_name().to_string_lossy().parse()?;
        ptrace::seize(Pid::from_raw(tid), options).context("attach to containerd")
    })
}

#[derive(Default)]
struct Tracer {
    inode: u64,
    functions: Vec<u64>,
    /// The program's code from its first function to its last, without breakpoints.
    code: Vec<u8>,
    /// For each process that has breakpoints, its index in `coverage`.
    processes: HashMap<u32, usize>,
    coverage: Coverage,
}

impl Tracer {
    fn run(mut self) -> Result<Coverage> {
        loop {
            let flags = WaitPidFlag::__WALL | WaitPidFlag::__WNOTHREAD;
            let (tid, signal) = match waitpid(None, Some(flags)) {
                Err(Errno::ECHILD) => return Ok(self.coverage),
                Ok(WaitStatus::PtraceEvent(tid, _, event)) => {
                    if event == Event::PTRACE_EVENT_EXEC as i32 && self.runs_program(tid) {
                        self.set_breakpoints(tid)?;
                    }
                    (tid, None)
                }
                Ok(WaitStatus::Stopped(tid, Signal::SIGTRAP)) => {
                    // This fails if the process has been killed meanwhile.
                    let _ = self.note_breakpoint(tid);
                    (tid, None)
                }
                Ok(WaitStatus::Stopped(tid, signal)) => (tid, Some(signal)),
                other => {
                    other?;
                    continue;
                }
            };
            let _ = ptrace::cont(tid, signal);
        }
    }

    fn runs_program(&self, pid: Pid) -> bool {
        std::fs::metadata(format!("/proc/{pid}/exe")).is_ok_and(|exe| exe.ino() == self.inode)
    }

    fn range(&self) -> Range<u64> {
        self.functions.first().map_or(0, |&it| it)..self.functions.last().map_or(0, |it| it + 1)
    }

    fn set_breakpoints(&mut self, pid: Pid) -> Result<()> {
        let (memory, Range { start, end }) = (memory_of(pid)?, self.range());
        if self.code.is_empty() {
            self.code.resize((end - start) as usize, 0);
            memory.read_exact_at(&mut self.code, start)?;
        }
        let mut code = self.code.clone();
        self.functions.iter().for_each(|address| code[(address - start) as usize] = INT3);
        memory.write_all_at(&code, start)?;
        self.processes.insert(process_of(pid)?, self.coverage.len());
        self.coverage.push(BTreeSet::new());
        Ok(())
    }

    /// Records the function, removes its breakpoint, and has the thread run it from its start.
    fn note_breakpoint(&mut self, tid: Pid) -> Result<()> {
        let process = process_of(tid)?;
        // A fork has only the breakpoints that its parent had left.
        if !self.processes.contains_key(&process) {
            self.set_breakpoints(tid)?;
        }
        let address = step_back(tid)?;
        self.coverage[self.processes[&process]].insert(address);
        let at = (address - self.range().start) as usize;
        Ok(memory_of(tid)?.write_all_at(&self.code[at..=at], address)?)
    }
}

#[cfg(target_arch = "x86_64")]
fn step_back(tid: Pid) -> Result<u64> {
    let mut registers = ptrace::getregs(tid)?;
    registers.rip -= 1;
    Ok(ptrace::setregs(tid, registers).map(|()| registers.rip)?)
}

#[cfg(not(target_arch = "x86_64"))]
fn step_back(_: Pid) -> Result<u64> {
    anyhow::bail!("the breakpoints are x86's")
}

fn memory_of(pid: Pid) -> Result<File> {
    Ok(File::options().read(true).write(true).open(format!("/proc/{pid}/mem"))?)
}

fn process_of(tid: Pid) -> Result<u32> {
    let status = std::fs::read_to_string(format!("/proc/{tid}/status"))?;
    let tgid = status.lines().find_map(|line| line.strip_prefix("Tgid:"));
    Ok(tgid.context("the thread has no process")?.trim().parse()?)
}
