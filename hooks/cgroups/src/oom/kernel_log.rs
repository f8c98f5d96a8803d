//! Counting a cgroup's OOM kills from the kernel's log.
//!
//! systemd removes a scope's cgroup as soon as it is empty, and the kernel's count with it. That
//! can happen before the server has heard of the kill that emptied it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

/// The inode of the first PID namespace, whose pids the log has (`PROC_PID_INIT_INO`).
const HOST_PIDS: u64 = 0xefff_fffc;
/// How the kernel begins the record of a kill. Other records hold names that a container can choose.
const CAUSES: [&str; 3] =
    ["Memory cgroup out of memory", "Out of memory", "Out of memory (oom_kill_allocating_task)"];

/// The log, from the time at which a container was created.
pub struct KernelLog {
    file: File,
    leaf: String,
    init: Option<u32>,
    victims: BTreeSet<u32>,
}

impl KernelLog {
    /// Opens the log at its end, for the cgroup whose last path component is `leaf`.
    pub fn open(leaf: &str, init: u32) -> io::Result<Self> {
        let mut file =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg")?;
        file.seek(io::SeekFrom::End(0))?;
        let init = (std::fs::metadata("/proc/self/ns/pid")?.ino() == HOST_PIDS).then_some(init);
        Ok(Self { file, leaf: leaf.to_owned(), init, victims: BTreeSet::new() })
    }

    /// The kills so far. The count can be too low, since the kernel rate-limits their details
    /// (`oom_kill_process` in mm/oom_kill.c).
    pub fn oom_kills(&mut self) -> u64 {
        let mut record = vec![0; 8192];
        loop {
            match self.file.read(&mut record) {
                Ok(count @ 1..) => {
                    let text = String::from_utf8_lossy(&record[..count]);
                    self.victims.extend(victim(&text, &self.leaf, self.init));
                }
                // Some records have been overwritten.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                Ok(0) | Err(_) => return self.victims.len() as u64,
            }
        }
    }
}

/// The process that a record says was killed, if that was `init` or in the cgroup `leaf`.
fn victim(record: &str, leaf: &str, init: Option<u32>) -> Option<u32> {
    let (header, message) = record.split_once(';')?;
    // A record from user space has a facility, which makes this 8 or more
    // (Documentation/ABI/testing/dev-kmsg).
    header.split(',').next()?.parse::<u32>().ok().filter(|&priority| priority < 8)?;
    if let Some(details) = message.strip_prefix("oom-kill:") {
        let (cgroup, rest) = details.split_once(",task_memcg=")?.1.split_once(",task=")?;
        let pid = rest.rsplit_once(",pid=")?.1.split(',').next()?.parse().ok();
        // The log escapes a backslash, which unit names have.
        return pid.filter(|_| cgroup.replace(r"\x5c", r"\").split('/').any(|name| name == leaf));
    }
    let (cause, rest) = message.split_once(": Killed process ")?;
    let pid = rest.split(' ').next()?.parse().ok();
    pid.filter(|_| pid == init && CAUSES.contains(&cause))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kernels_word_on_this_container_counts() {
        let details = "oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=c.scope,\
            mems_allowed=0,oom_memcg=/a.slice,task_memcg=/a.slice/c.scope/child,task=dd,pid=41,uid=0\n";
        let verdict = "Memory cgroup out of memory: Killed process 40 (sh) total-vm:67980kB\n";
        let read = |priority, message, leaf, init| {
            victim(&format!("{priority},812,5061,-;{message}"), leaf, init)
        };
        assert_eq!(read(6, details, "c.scope", None), Some(41));
        assert_eq!(read(3, verdict, "c.scope", Some(40)), Some(40));
        assert_eq!(read(6, details, "cc.scope", None), None);
        assert_eq!(read(3, verdict, "c.scope", Some(4)), None);
        assert_eq!(read(3, verdict, "c.scope", None), None);
        assert_eq!(
            read(6, "a[7]: segfault in Out of memory: Killed process 40 x", "c.scope", Some(40)),
            None
        );
        assert_eq!(read(14, details, "c.scope", None), None);
    }

    #[test]
    fn fuzz_no_record_is_taken_for_a_kill_of_another_process() {
        let samples = [
            "6,1,1,-;oom-kill:a,task_memcg=/a/b,task=dd,pid=41,uid=0",
            "3,1,1,-;Out of memory: Killed process 41 (sh)",
        ];
        berth_fuzz::fuzz(&samples, |_, text| {
            let is_named = text.contains("mine.scope") || text.contains("777777777");
            assert!(is_named || victim(text, "mine.scope", Some(777_777_777)).is_none());
        });
    }
}
