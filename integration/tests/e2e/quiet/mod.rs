//! `berth.isolation=quiet`, `berth.balance`, `berth.wake-latency` and `berth.near`. All but the first
//! test change the whole host, and so run only in the guest.

mod allocators;
pub mod host;

use anyhow::Result;
use berth_config::CpuSet;
use berth_integration::{Code, Events, Status, Task, TestEnv, await_eq, shim_binary};
use serde_json::{Value, json};

use crate::{IDLE, MASK, MIB, annotated, assert_contains, cgroup_file, findings};

const NONE: [&str; 0] = [];

fn test_env() -> Result<TestEnv> {
    let env = TestEnv::whole_guest()?;
    env.set_settings("allow_host_isolation = true")?;
    env.allow_partitions("1-7")?;
    Ok(env)
}

/// `keys` are annotations without their prefix, separated by spaces.
fn spec(env: &TestEnv, keys: &str) -> Result<Value> {
    let keys = Vec::from_iter(keys.split(' ').map(|key| format!("berth.{key}")));
    annotated(env, IDLE, &Vec::from_iter(keys.iter().filter_map(|key| key.split_once('='))))
}

fn launch<'a>(env: &'a TestEnv, id: &str, keys: &str) -> Result<Task<'a>> {
    env.launch(id, &spec(env, keys)?)
}

#[test]
fn what_takes_from_the_host_needs_the_setting_and_a_contradiction_is_refused() -> Result<()> {
    let env = TestEnv::new()?;
    for (keys, reason) in [
        ("cores=1 isolation=quiet", "\"quiet\" needs the setting cores.allow_host_isolation"),
        ("cores=1 wake-latency=0", "berth.wake-latency needs the setting"),
        ("cores=1 balance=off", "needs berth.isolation"),
        ("cores=1 near=absent0", "no such network interface"),
        ("cores=1 near=lo numa=spread", "cannot be combined"),
        ("near=lo", "berth.near applies to reserved CPUs"),
    ] {
        let refusal = Status::of(launch(&env, "c", keys))?;
        assert_eq!(refusal.code, Code::INVALID_ARGUMENT, "{keys}");
        assert_contains(&refusal.message, reason);
    }
    env.assert_clean()
}

#[test]
#[ignore = "needs the guest: it moves the host's interrupts"]
fn a_nics_interrupts_are_reported_under_host_and_gone_under_quiet() -> Result<()> {
    let (env, cpus) = (test_env()?, "4-7".parse::<CpuSet>()?);
    host::send_packets(10)?;
    let irqs = host::nic_interrupts(1)?;
    for irq in &irqs {
        std::fs::write(irq.affinity_file(), "4-7")?;
    }
    let before = host::affinities()?;
    for isolation in ["containers", "host", "quiet"] {
        let db = launch(&env, "db", &format!("cpuset=4-7 isolation={isolation}"))?;
        // On x86 an interrupt moves when it next occurs.
        host::send_packets(10)?;
        let (interrupts, runs) = (host::count_on(&cpus, &irqs)?, host::runs_on(&cpus));
        host::send_packets(1000)?;
        let interrupts = host::count_on(&cpus, &irqs)? - interrupts;
        let mut ran = host::runs_on(&cpus);
        ran.retain(|thread, count| runs.get(thread) != Some(count));
        println!(
            "{isolation}: {interrupts} interrupts of the NIC, {} other threads: {ran:?}",
            ran.len()
        );

        let warnings = findings(&env, "warn")?;
        match isolation {
            "quiet" => {
                assert!(interrupts <= irqs.len() as u64, "each may occur once more");
                assert_eq!(host::reaching("4-7")?, NONE);
                assert!(!warnings.contains("interrupts:"), "{warnings}");
                assert_contains(&warnings, "the managed interrupts");
                assert_contains(
                    &env.berth("doctor")?.stdout,
                    "rcu_nocbs=4-7 isolcpus=managed_irq,4-7",
                );
                env.await_log("the kernel lets nobody move the interrupts")?;
            }
            "host" => assert_contains(
                &warnings,
                "interrupts: interrupts are sent to CPUs 4-7 of default/db",
            ),
            _ => assert!(interrupts > 0),
        }
        db.remove()?;
        assert_eq!(host::affinities()?, before);
    }
    env.assert_clean()
}

#[test]
#[ignore = "needs the guest: it moves the host's interrupts"]
fn after_several_owners_the_hosts_values_are_its_own_or_the_operators() -> Result<()> {
    let env = test_env()?;
    env.override_cores("isolation = 'quiet'")?;
    let (mut before, latencies) = (host::affinities()?, host::wake_latencies()?);
    let a = launch(&env, "a", "cpuset=2-3 wake-latency=10us balance=off")?;
    let b = launch(&env, "b", "cpuset=4 smt=off wake-latency=0 exec-cpus=shared")?;
    let plain = launch(&env, "plain", "cpuset=7 isolation=containers")?;
    assert_eq!(
        (host::reaching("2-5")?, host::wake_latencies()?),
        (vec![], "0 0 10 10 n/a 0 0 0".into())
    );
    assert_eq!(cgroup_file(&env, "reserved", "a", "cpuset.cpus.partition")?, "isolated");
    assert_eq!([env.mask(b.pid)?, b.exec(MASK)?], ["4", "0-1,6"]);
    plain.remove()?;

    let changed = host::nic_interrupts(0)?[0].affinity_file();
    std::fs::write(&changed, "1")?;
    before.insert(changed.display().to_string(), "1".parse()?);
    env.berth("resize b cpuset=6")?.ok()?;
    assert_eq!(
        (host::reaching("2-3,6-7")?, host::wake_latencies()?),
        (vec![], "0 0 10 10 0 0 n/a 0".into())
    );

    let mut events = Events::subscribe(&env)?;
    env.sh("rm -r /run/berth/ledger")?;
    env.kill("KILL", env.status(a.pid, "PPid")?.parse()?)?;
    events.until("exit a")?;
    assert_eq!(host::reaching("6-7")?, NONE);
    assert!(host::reaching("2")?.iter().any(|file| file == host::WORKQUEUES));
    b.remove()?;
    assert_eq!((host::affinities()?, host::wake_latencies()?), (before, latencies));
    env.assert_clean().map(|()| assert_eq!(env.list("/run/berth/host"), NONE))
}

#[test]
#[ignore = "needs the guest: it moves the host's interrupts"]
fn a_device_that_appears_later_stays_off_the_cpus_and_gets_them_afterwards() -> Result<()> {
    let env = test_env()?;
    let driver = |action| {
        host::sh(&format!(
            "echo {} >/sys/bus/pci/drivers/virtio-pci/{action}",
            host::pci_address(1)
        ))
    };
    driver("unbind")?;
    let db = launch(&env, "db", "cpuset=4-5 isolation=quiet");
    driver("bind")?;
    let db = db?;
    await_eq(|| host::reaching("4-5"), NONE)?;
    db.remove()?;
    for irq in host::nic_interrupts(1)? {
        assert!(
            host::reaching("4")?.contains(&irq.affinity_file().display().to_string()),
            "{irq:?}"
        );
    }
    env.assert_clean()
}

#[test]
#[ignore = "needs the guest: it moves the host's interrupts"]
fn irqbalance_stays_off_the_cpus_through_a_restart_and_keeps_its_own_bans() -> Result<()> {
    let (env, before) = (test_env()?, host::affinities()?);
    env.sh("mkdir /run/irqbalance")?;
    let start = || {
        let words = "env IRQBALANCE_BANNED_CPULIST=1 stdbuf -oL irqbalance --foreground --debug --interval 3";
        let daemon = env.daemon("irqbalance", &Vec::from_iter(words.split(' ')))?;
        await_eq(
            || Ok(env.path(format!("/run/irqbalance/irqbalance{}.sock", daemon.pid)).exists()),
            true,
        )?;
        anyhow::Ok(daemon)
    };
    let log = || env.read("/var/log/irqbalance.log");
    let banned = || {
        Ok(log()?
            .lines()
            .rev()
            .find_map(|line| {
                line.strip_prefix("Banned CPUs: ").and_then(berth_sys::cpu_mask::parse)
            })
            .unwrap_or_default()
            .to_string())
    };
    // It prints its tree after each pass in which it has placed interrupts.
    let await_passes = || {
        let passes = || anyhow::Ok(log()?.matches("Package 0:").count());
        let then = passes()?;
        await_eq(|| host::send_packets(50).and_then(|()| Ok(passes()? >= then + 2)), true)
    };

    let first = start()?;
    let db = launch(&env, "db", "cpuset=4-6 isolation=quiet")?;
    await_eq(banned, "1,4-6").and_then(|()| await_passes())?;
    assert_eq!(host::reaching("4-6")?, NONE);
    env.stop(first, "KILL")?;
    env.write("/var/log/irqbalance.log", "")?;
    let second = start()?;
    await_eq(banned, "1,4-6").and_then(|()| await_passes())?;
    await_eq(|| host::reaching("4-6"), NONE)?;
    assert!(!findings(&env, "warn")?.contains("interrupts:"));
    db.remove()?;
    await_eq(banned, "1")?;
    await_eq(|| Ok(env.list("/run/berth/host")), NONE)?;
    env.stop(second, "TERM")?;
    for (file, cpus) in before.iter().filter(|(file, _)| file.ends_with("_list")) {
        std::fs::write(file, cpus.to_string())?;
    }
    assert_eq!(host::affinities()?, before);
    env.assert_clean()
}

/// A sandbox has its own PID namespace, in which no kernel thread shows. So this uses the hook, outside any.
#[test]
#[ignore = "needs the guest: it moves the host's kernel threads"]
fn kernel_threads_leave_and_have_their_own_affinity_back_when_the_claim_ends_by_itself()
-> Result<()> {
    host::sh("taskset -pc 4-7 $(pgrep -x kswapd1); taskset -pc 0-3 $(pgrep -x kswapd0)")?;
    let (before, interrupts) = (host::kernel_threads(), host::affinities()?);
    let (programs, quiet) = (shim_binary()?.with_file_name(""), "4-5".parse()?);
    let spec = json!({"annotations": {"berth.cpuset": "4-5", "berth.isolation": "quiet"}});
    host::sh(&format!(
        "echo \"state_dir = '/run/own'\ncores.allow_host_isolation = true\nlogs.dir = '/run/own/logs'\" >/run/own.toml
        echo '{spec}' | {programs:?}/berth-hook precreate --config /run/own.toml --expire 3600"
    ))?;
    await_eq(
        || Ok(host::kernel_threads().into_iter().find(|(_, cpus)| cpus.intersects(&quiet))),
        None,
    )?;
    await_eq(
        || Ok(["kswapd0", "kswapd1"].map(|name| host::kernel_threads()[name].to_string())),
        ["0-3", "6-7"],
    )?;
    println!("{}", host::sh(&format!("{programs:?}/berth --config /run/own.toml noise"))?);

    host::sh("rmdir /sys/fs/cgroup/berth/reserved/*/")?;
    await_eq(|| Ok(std::fs::exists("/run/own/host/saved.json")?), false)?;
    let mut after = host::kernel_threads();
    after.retain(|name, cpus| before.get(name).is_some_and(|own| own != cpus));
    assert_eq!((after, host::affinities()?), (Default::default(), interrupts));
    host::sh("rmdir /sys/fs/cgroup/berth/reserved /sys/fs/cgroup/berth").map(drop)
}

#[test]
#[ignore = "needs the guest: NICs on two NUMA nodes, and huge pages"]
fn cpus_are_near_a_nic_and_on_the_node_that_has_the_huge_pages() -> Result<()> {
    let env = test_env()?;
    let (first, second) = (host::nic(0)?, host::nic(1)?);
    assert_contains(
        &env.berth(&format!("plan cores=2 near={second}"))?.ok()?,
        &format!("CPUs 4-5.\nThey are near {second}, on NUMA node 1."),
    );
    let db = launch(&env, "db", &format!("cores=2 near={}", &host::pci_address(1)[5..]))?;
    assert_eq!(env.mask(db.pid)?, "4-5");
    env.berth(&format!("resize db near={first}"))?.ok()?;
    assert_eq!(env.mask(db.pid)?, "2-3");
    let refusal = Status::of(launch(&env, "c", &format!("cores=2 near={first} numa=require")))?;
    assert_contains(&refusal.message, "on NUMA node 0, as berth.near and berth.numa require");
    db.remove()?;

    let pool = |pages| {
        host::sh(&format!(
            "echo {pages} >/sys/devices/system/node/node1/hugepages/hugepages-2048kB/nr_hugepages"
        ))
    };
    let mut spec = spec(&env, "cores=1 numa=require")?;
    spec["linux"]["resources"]["hugepageLimits"] = json!([{"pageSize": "2MB", "limit": 6 * MIB}]);
    pool(4)?;
    let (db, other) = (env.launch("db", &spec), env.launch("other", &spec));
    pool(0)?;
    assert_eq!(env.status(db?.pid, "Mems_allowed_list")?, "1");
    assert_contains(&Status::of(other)?.message, "too few huge pages");
    Ok(())
}
