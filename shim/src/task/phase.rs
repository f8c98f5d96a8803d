//! A process's life as a function of values.

use crate::fault::{Fault, Kind};
use crate::reaper::Exit;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Created,
    /// An exit waits for this to end, so that it is never announced before the start.
    Starting,
    Running,
    /// Only init is ever paused; its execs are frozen with it.
    Paused,
    /// Dead, but not yet announced: its output, its execs and its CPUs come first.
    Exiting(Exit),
    Stopped(Exit),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    Start,
    Started,
    Pause,
    Resume,
    Died(Exit),
    /// Everything that precedes the announcement has been done.
    Settled,
    /// An exec that never came to run is given up.
    Abandon(Exit),
}

impl Phase {
    pub fn next(self, event: Event) -> Result<Self, Fault> {
        use Event::{Abandon, Died, Pause, Resume, Settled, Start, Started};
        use Phase::{Created, Exiting, Paused, Running, Starting, Stopped};
        let action = match (self, event) {
            (Created, Start) => return Ok(Starting),
            (Starting, Started) | (Paused, Resume) => return Ok(Running),
            (Running, Pause) => return Ok(Paused),
            // Init can be killed before anyone starts it.
            (Created | Running | Paused, Died(exit)) => return Ok(Exiting(exit)),
            (Exiting(exit), Settled) | (Created | Starting, Abandon(exit)) => {
                return Ok(Stopped(exit));
            }
            // The first report wins.
            (Exiting(_) | Stopped(_), Died(_)) | (Stopped(_), Abandon(_)) => return Ok(self),

            (Starting | Running | Paused | Exiting(_) | Stopped(_), Start) => "start",
            (Created | Running | Paused | Exiting(_) | Stopped(_), Started) => "finish starting",
            (Created | Starting | Paused | Exiting(_) | Stopped(_), Pause) => "pause",
            (Created | Starting | Running | Exiting(_) | Stopped(_), Resume) => "resume",
            (Running | Paused | Exiting(_), Abandon(_)) => "delete",
            (Starting, Died(_)) | (Created | Starting | Running | Paused | Stopped(_), Settled) => {
                "stop"
            }
        };
        Err(self.refuse(action))
    }

    /// The error for an `action` that this phase does not allow.
    pub fn refuse(self, action: &str) -> Fault {
        let state = match self {
            Self::Created => "not started",
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Exiting(_) | Self::Stopped(_) => "stopped",
        };
        Kind::FailedPrecondition.because(format_args!("cannot {action} a process that is {state}"))
    }

    /// The exit, once it has been announced.
    pub fn exit(self) -> Option<Exit> {
        match self {
            Self::Stopped(exit) => Some(exit),
            Self::Created | Self::Starting | Self::Running | Self::Paused | Self::Exiting(_) => {
                None
            }
        }
    }

    pub fn is_dead(self) -> bool {
        matches!(self, Self::Exiting(_) | Self::Stopped(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exit(status: u32) -> Exit {
        Exit { status, at: std::time::SystemTime::UNIX_EPOCH }
    }

    fn after(events: &[Event]) -> Result<Phase, Fault> {
        events.iter().try_fold(Phase::Created, |phase, &event| phase.next(event))
    }

    #[test]
    fn exit_before_start_keeps_its_code() {
        assert_eq!(after(&[Event::Died(exit(137)), Event::Settled]), Ok(Phase::Stopped(exit(137))));
        let late_start = after(&[Event::Died(exit(137)), Event::Start]).unwrap_err();
        assert_eq!(
            late_start,
            Kind::FailedPrecondition.because("cannot start a process that is stopped")
        );
    }

    #[test]
    fn no_order_of_events_changes_an_exit_or_revives_a_process() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut stopped = 0;
        for _ in 0..2000 {
            let mut phase = Phase::Created;
            for step in 0..12 {
                use Event::{Abandon, Died, Pause, Resume, Settled, Start, Started};
                let events =
                    [Start, Started, Pause, Resume, Died(exit(step)), Settled, Abandon(exit(step))];
                let next = phase.next(events[rng.usize(..events.len())]).unwrap_or(phase);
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
            stopped += u32::from(phase.exit().is_some());
        }
        assert!(stopped > 1000, "only {stopped} lives reached their end");
    }
}
