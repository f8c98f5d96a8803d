//! Finds what disturbs isolated CPUs, and only a parameter of the kernel can stop. See
//! Documentation/admin-guide/kernel-parameters.txt.

use std::path::Path;

use anyhow::Result;
use berth_config::CpuSet;
use berth_sys::interrupts::Source;
use berth_sys::{files, online_cpus};

use super::finding::{Check, Finding};
use super::interrupts::sent_to;
use crate::inventory::Container;
use crate::output::text::short_list;

const CHECK: Check = Check("boot");

/// What the kernel was booted with.
struct Boot {
    command_line: String,
    last_cpu: u32,
    /// `None` if the kernel was built without it.
    nohz_full: Option<CpuSet>,
}

/// For the reservations that have asked for more isolation than from other containers.
pub fn check(owners: &[&Container]) -> Result<Option<Finding>> {
    let isolated = owners.iter().filter(|it| it.claim.terms.partition);
    let cpus: CpuSet = isolated.map(|it| &it.claim.placement.cpus).sum();
    if cpus.is_empty() {
        return Ok(None);
    }
    let nohz_full = files::read(Path::new("/sys/devices/system/cpu/nohz_full")).ok();
    let boot = Boot {
        command_line: files::read(Path::new("/proc/cmdline"))?,
        last_cpu: online_cpus()?.iter().last().unwrap_or(0),
        nohz_full: nohz_full.map(|list| list.trim().parse().unwrap_or_default()),
    };
    Ok(Some(boot.check(&cpus, sent_to(&Source::hardware()?, &cpus, false))))
}

impl Boot {
    /// `managed` are the interrupts on `cpus` that cannot be moved.
    fn check(&self, cpus: &CpuSet, managed: Vec<String>) -> Finding {
        let (mut problems, mut parameters) = (Vec::new(), Vec::new());
        match &self.nohz_full {
            Some(nohz_full) if cpus.is_subset(nohz_full) => {}
            Some(nohz_full) => {
                problems.push("the scheduler's tick".to_owned());
                parameters.push(format!("nohz_full={}", cpus | nohz_full));
            }
            None => problems.push(
                "the scheduler's tick, which this kernel cannot stop: it lacks CONFIG_NO_HZ_FULL"
                    .to_owned(),
            ),
        }
        // `nohz_full` implies `rcu_nocbs`.
        let offloaded = &self.list("rcu_nocbs").1 | &self.nohz_full.clone().unwrap_or_default();
        if !cpus.is_subset(&offloaded) {
            problems.push("RCU callbacks".to_owned());
            parameters.push(format!("rcu_nocbs={}", cpus | &offloaded));
        }
        let (mut flags, isolcpus) = self.list("isolcpus");
        let is_set = flags.contains(&"managed_irq") && cpus.is_subset(&isolcpus);
        if !is_set && !managed.is_empty() {
            problems.push(format!("the managed interrupts {}", short_list(managed)));
            // Without any flag, the parameter stands for `domain`. All of its flags apply to one list.
            let stops_balancing =
                flags.contains(&"domain") || (flags.is_empty() && !isolcpus.is_empty());
            flags.extend((flags.is_empty() && stops_balancing).then_some("domain"));
            flags.extend((!flags.contains(&"managed_irq")).then_some("managed_irq"));
            let note = match stops_balancing && !cpus.is_subset(&isolcpus) {
                true => format!(" (which also stops load balancing on CPUs {cpus})"),
                false => String::new(),
            };
            parameters.push(format!("isolcpus={},{}{note}", flags.join(","), cpus | &isolcpus));
        }
        let fix = match parameters.is_empty() {
            true => "use a kernel that has it".to_owned(),
            false => {
                format!("add to the kernel's command line, and reboot: {}", parameters.join(" "))
            }
        };
        match problems.is_empty() {
            true => CHECK.ok(format!("the kernel's command line suits CPUs {cpus}")),
            false => CHECK.warn(format!("CPUs {cpus} still have {}", problems.join("; ")), fix),
        }
    }

    /// The flags and the CPUs of a parameter such as `isolcpus=domain,2-3`.
    fn list(&self, name: &str) -> (Vec<&str>, CpuSet) {
        let mut words = self.command_line.split_whitespace().rev();
        let value = words.find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let parts = value.into_iter().flat_map(|value| value.split(','));
        let is_flag =
            |part: &&str| part.starts_with(|c: char| c.is_ascii_lowercase()) && *part != "all";
        let (flags, cpus): (Vec<_>, Vec<_>) = parts.partition(is_flag);
        (flags, CpuSet::from_kernel_list(&cpus.join(","), || self.last_cpu).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_line_to_add_keeps_what_the_parameters_have_already() {
        let fix = |command_line: &str, nohz_full: &str| {
            let boot = Boot {
                command_line: command_line.into(),
                last_cpu: 7,
                nohz_full: nohz_full.parse().ok(),
            };
            let fix = boot.check(&"4-5".parse().unwrap(), vec!["30 (nvme0q5)".into()]).fix;
            fix.map(|fix| fix.rsplit(": ").next().unwrap().to_owned())
        };
        assert_eq!(
            fix("quiet", "").unwrap(),
            "nohz_full=4-5 rcu_nocbs=4-5 isolcpus=managed_irq,4-5"
        );
        assert_eq!(
            fix("isolcpus=7 rcu_nocbs=2-N", "7").unwrap(),
            "nohz_full=4-5,7 isolcpus=domain,managed_irq,4-5,7 (which also stops load balancing on CPUs 4-5)"
        );
        assert_eq!(fix("isolcpus=managed_irq,4-7", "4-7"), None);
    }
}
