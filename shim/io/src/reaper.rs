//! What this crate needs from the one place in the shim that waits for children.

use std::io;
use std::pin::Pin;
use std::rc::Rc;

/// Reaps the children of this process.
pub trait Reaper {
    /// Starts watching a child that was spawned since the event loop last ran.
    fn watch(&self, pid: u32) -> Rc<dyn ChildProcess>;
}

/// A watched child, running or exited.
pub trait ChildProcess {
    /// Waits for the exit. Returns the exit code, or 128 plus the signal that killed the child.
    fn exit_status(&self) -> Pin<Box<dyn Future<Output = u32> + '_>>;

    /// Sends a signal to the child, and never to a later process with the same pid.
    fn signal(&self, signal: u32) -> io::Result<()>;

    /// Sends SIGKILL to the process group that the child leads.
    fn kill_group(&self);
}
