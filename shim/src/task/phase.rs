//! A process's life as a function of values.

use crate::exit::Exit;
use crate::status::{Code, Status};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Created,
    /// An exit waits for this to end, so that it is never published before the start.
    Starting,
    Running,
    /// Only init is ever paused; its execs are frozen with it.
    Paused,
    /// Exited, but not yet published: its output, its execs and its CPUs come first.
    Exiting(Exit),
    Stopped(Exit),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Start,
    Started,
    Pause,
    Resume,
    Exited(Exit),
    /// Everything that must precede the `TaskExit` event has been done, and it has been published.
    Published,
    /// An exec that never ran is deleted, or has failed to start.
    Cancel(Exit),
}

impl Phase {
    pub fn next(self, event: Event) -> Result<Self, Status> {
        use Event::{Cancel, Exited, Pause, Published, Resume, Start, Started};
        use Phase::{Created, Exiting, Paused, Running, Starting, Stopped};
        let action = match (self, event) {
            (Created, Start) => return Ok(Starting),
            (Starting, Started) | (Paused, Resume) => return Ok(Running),
            (Running, Pause) => return Ok(Paused),
            // Init can be killed before anyone starts it.
            (Created | Running | Paused, Exited(exit)) => return Ok(Exiting(exit)),
            (Exiting(exit), Published) | (Created | Starting, Cancel(exit)) => {
                return Ok(Stopped(exit));
            }
            // The first report wins.
            (Exiting(_) | Stopped(_), Exited(_)) | (Stopped(_), Cancel(_)) => return Ok(self),

            (Starting | Running | Paused | Exiting(_) | Stopped(_), Start) => "start",
            (Created | Running | Paused | Exiting(_) | Stopped(_), Started) => "finish starting",
            (Created | Starting | Paused | Exiting(_) | Stopped(_), Pause) => "pause",
            (Created | Starting | Running | Exiting(_) | Stopped(_), Resume) => "resume",
            (Running | Paused | Exiting(_), Cancel(_)) => "delete",
            (Starting, Exited(_))
            | (Created | Starting | Running | Paused | Stopped(_), Published) => "stop",
        };
        Err(self.refusal(action))
    }

    /// The error for an `action` that this phase does not allow.
    pub fn refusal(self, action: &str) -> Status {
        let state = match self {
            Self::Created => "not started",
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Exiting(_) | Self::Stopped(_) => "stopped",
        };
        Status::new(
            Code::FailedPrecondition,
            format_args!("cannot {action} a process that is {state}"),
        )
    }

    /// The exit, once it has been published.
    pub fn exit(self) -> Option<Exit> {
        match self {
            Self::Stopped(exit) => Some(exit),
            Self::Created | Self::Starting | Self::Running | Self::Paused | Self::Exiting(_) => {
                None
            }
        }
    }

    pub fn has_exited(self) -> bool {
        matches!(self, Self::Exiting(_) | Self::Stopped(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exit(status: u32) -> Exit {
        Exit { status, at: std::time::SystemTime::UNIX_EPOCH }
    }

    fn after(events: &[Event]) -> Result<Phase, Status> {
        events.iter().try_fold(Phase::Created, |phase, &event| phase.next(event))
    }

    #[test]
    fn exit_before_start_keeps_its_code() {
        assert_eq!(
            after(&[Event::Exited(exit(137)), Event::Published]),
            Ok(Phase::Stopped(exit(137)))
        );
        let late_start = after(&[Event::Exited(exit(137)), Event::Start]).unwrap_err();
        assert_eq!(
            late_start,
            Status::new(Code::FailedPrecondition, "cannot start a process that is stopped")
        );
    }

    #[test]
    fn no_order_of_events_changes_an_exit_or_revives_a_process() {
        let stopped = std::cell::Cell::new(0);
        berth_fuzz::check_cases(2000, proptest::collection::vec(0..7_usize, 12), |choices| {
            let mut phase = Phase::Created;
            for (step, choice) in (0..).zip(choices) {
                use Event::{Cancel, Exited, Pause, Published, Resume, Start, Started};
                let events = [
                    Start,
                    Started,
                    Pause,
                    Resume,
                    Exited(exit(step)),
                    Published,
                    Cancel(exit(step)),
                ];
                let next = phase.next(events[choice]).unwrap_or(phase);
                match phase {
                    Phase::Stopped(_) => assert_eq!(next, phase),
                    Phase::Exiting(first) => {
                        assert!(next == phase || next == Phase::Stopped(first))
                    }
                    Phase::Starting => assert!(!matches!(next, Phase::Exiting(_))),
                    _ => {}
                }
                phase = next;
            }
            stopped.set(stopped.get() + u32::from(phase.exit().is_some()));
        });
        let stopped = stopped.get();
        assert!(stopped > 1000, "only {stopped} processes stopped");
    }
}
