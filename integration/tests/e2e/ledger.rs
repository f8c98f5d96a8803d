//! No CPU is reserved twice or leaked, whatever happens to the processes that update the ledger.

use anyhow::{Context, Result, ensure};
use berth_integration::{
    BERTH, CommandOutput, Events, IMAGE, Io, SETTINGS, Status, Task, TestEnv, eventually, is_guest,
};
use serde_json::{Value, json};

use crate::{
    GROUP, IDLE, MASK, annotated, assert_contains, iterations, move_to_nested_cgroup, reserving,
};

const RESERVED: &str = "/run/berth/ledger/reserved";
/// Every system call through which a claim or a release changes state.
const STEPS: [&str; 6] = ["rename", "unlink", "mkdir", "rmdir", "sched_setaffinity", "write"];

fn refusal(env: &TestEnv) -> Result<String> {
    Ok(Status::of(env.create("rival", &reserving(env, IDLE)?))?.message)
}

/// Asserts that the CPU is in the pool, and can be reserved.
#[track_caller]
fn assert_free(env: &TestEnv, shared: &Task<'_>, case: &str) -> Result<()> {
    assert_eq!((env.mask(shared.pid)?, env.ledger("reserved")), ("0-1".into(), vec![]), "{case}");
    let next = env.launch("next", &reserving(env, IDLE)?).context(case.to_owned())?;
    assert_eq!([env.mask(next.pid)?, env.mask(shared.pid)?], ["1", "0"], "{case}");
    next.remove()
}

#[test]
fn of_32_concurrent_claims_as_many_win_as_there_are_cpus() -> Result<()> {
    let (env, free) = if is_guest() { (TestEnv::whole_guest()?, 7) } else { (TestEnv::new()?, 1) };
    env.import_image("default")?;
    let run = format!("ctr run -d --null-io --runtime {BERTH} --annotation berth.cores=1 {IMAGE}");
    let outcomes =
        env.sh(&format!("for n in $(seq 32); do ({run} c$n 2>&1 || true) & done; wait"))?;
    let refusal = "too few are free (free: none; system: 0; CPU ";
    assert_eq!(outcomes.matches(refusal).count(), 32 - free, "{outcomes}");
    let inits = env.processes().into_iter().filter(|process| process.command == "sleep 86400");
    let mut masks = inits.map(|init| env.mask(init.pid)).collect::<Result<Vec<_>>>()?;
    masks.sort();
    assert_eq!(masks, (1..=free).map(|cpu| cpu.to_string()).collect::<Vec<_>>());
    assert_eq!(env.ledger("reserved").len(), free);
    Ok(())
}

#[test]
fn one_cpu_serves_reservations_back_to_back_however_they_end() -> Result<()> {
    let env = TestEnv::new()?;
    let (working, idle) = (reserving(&env, MASK)?, reserving(&env, IDLE)?);
    let mut missing = working.clone();
    missing["process"]["args"] = json!(["missing"]);
    for iteration in iterations(100) {
        assert_eq!(env.run_spec(BERTH, &working)?.ok()?, "1", "iteration {iteration}");
    }
    for _ in iterations(100) {
        assert_contains(&Status::of(env.run_spec(BERTH, &missing))?.message, "not found in $PATH");
    }
    env.assert_clean()?;
    let mut events = Events::subscribe(&env)?;
    for iteration in iterations(100) {
        let id = format!("c{iteration}");
        let task = env.launch(&id, &idle)?;
        env.kill("KILL", env.status(task.pid, "PPid")?.parse()?)?;
        events.until(&format!("exit {id} 137"))?;
    }
    env.assert_clean()
}

#[test]
fn a_hook_killed_at_any_step_of_a_claim_or_a_release_loses_no_cpu() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    move_to_nested_cgroup(&env, &shared)?;
    let mut spec = reserving(&env, IDLE)?;
    spec["linux"]["cgroupsPath"] = "/docker/c".into();
    env.write("/run/precreate", spec.to_string())?;
    env.write("/run/poststop", r#"{"id": "c", "bundle": "/"}"#)?;
    let hook = |wrapper: &str, stage| {
        let script =
            format!("{wrapper} berth-hook {stage} --config {SETTINGS} </run/{stage}; exit $?");
        env.run(&["sh", "-c", &script])
    };
    let mut kills = 0;
    for (stage, call) in STEPS.iter().flat_map(|call| [("precreate", call), ("poststop", call)]) {
        for nth in 1.. {
            let case = format!("{stage} killed at {call} {nth}");
            if stage == "poststop" {
                hook("", "precreate")?.ok()?;
            }
            let strace = format!("strace -o /dev/null -e inject={call}:signal=KILL:when={nth}");
            let CommandOutput { status, stderr, .. } = hook(&strace, stage)?;
            // The next reservation either fails, or gets the CPU exclusively.
            match env.launch("rival", &reserving(&env, IDLE)?) {
                Ok(rival) => {
                    assert!(
                        status != 0 || stage == "poststop",
                        "{case}: the CPU was reserved twice"
                    );
                    assert_eq!(
                        (env.mask(shared.pid)?, env.ledger("reserved").len()),
                        ("0".into(), 1)
                    );
                    rival.remove()?;
                }
                Err(error) => assert_contains(&error.to_string(), "CPU 1 is reserved by oci/c"),
            }
            hook("", "poststop")?.ok()?;
            assert_eq!(
                (env.mask(shared.pid)?, env.ledger("reserved")),
                ("0-1".into(), vec![]),
                "{case}"
            );
            if status != 137 {
                assert_eq!(status, 0, "{case}: {stderr}");
                break;
            }
            kills += 1;
        }
    }
    assert!(kills > 15, "only {kills} steps were found");
    shared.remove()?;
    env.assert_clean()
}

#[test]
fn a_worker_killed_at_any_step_of_a_claim_or_a_release_loses_no_cpu() -> Result<()> {
    let env = TestEnv::native()?;
    // The reserved container joins this container's server, so strace can attach before its create.
    let shared = env.launch("shared", &annotated(&env, IDLE, &[GROUP])?)?;
    move_to_nested_cgroup(&env, &shared)?;
    let server = env.shims()[0].pid;
    let spec = annotated(&env, "true", &[GROUP, ("berth.cores", "1")])?;
    let files = ["", "/a", "/a/b"].map(|child| {
        format!(
            "-P {}{child}/cpuset.cpus",
            env.cgroup_dir("cpuset", &env.cgroup_of("shared", "shared"))
        )
    });
    let mut kills = [0, 0];
    // strace counts calls per process, so if it attaches before the create, it always kills the
    // create's worker. To reach the release, it must attach later. The only rename after the create
    // is the server's own.
    let later = STEPS.into_iter().filter(|&call| call != "rename").map(|call| (call, true));
    for (call, after_create) in STEPS.into_iter().map(|call| (call, false)).chain(later) {
        // The server's own writes are not steps.
        let only = if call == "write" { files.join(" ") } else { String::new() };
        for nth in 1.. {
            let strace = format!(
                "strace -f -o /run/trace {only} -e trace={call} -e inject={call}:signal=KILL:when={nth} -p {server}"
            );
            let create = || env.create_with(BERTH, "owner", &spec, Io::default());
            let created = after_create.then(create);
            let strace = env.daemon("strace", &strace.split_whitespace().collect::<Vec<_>>())?;
            eventually(|| {
                ensure!(env.status(server, "TracerPid")? != "0", "strace has not attached yet");
                Ok(())
            })?;
            let task = created.unwrap_or_else(create);
            let lifecycle = |task: &Task<'_>| task.start().and(task.wait()).and(task.delete());
            let deleted = task.as_ref().map(lifecycle);
            env.stop(strace, "TERM")?;
            if let (Ok(task), Ok(Err(_))) = (&task, deleted) {
                task.delete()?;
            }
            let case = format!("killed at {call} {nth}");
            eventually(|| {
                ensure!(env.ledger("shims").len() == 1, "{case}: the owner is still listed");
                Ok(())
            })?;
            assert_free(&env, &shared, &case)?;
            // strace prints no result for a call during which the process was killed.
            if !env.read("/run/trace")?.contains("= ?") {
                break;
            }
            kills[usize::from(after_create)] += 1;
        }
    }
    assert!(kills[0] > 15 && kills[1] > 8, "only {kills:?} steps were found");
    shared.remove()?;
    env.assert_clean()
}

#[test]
fn a_full_state_disk_refuses_new_claims_and_still_releases() -> Result<()> {
    let env = TestEnv::native()?;
    env.sh("mkdir /run/berth; mount -t tmpfs -o size=1m tmpfs /run/berth")?;
    let fill = || env.sh("cat /dev/zero >>/run/berth/filler 2>&- || true");
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let owner = env.launch("owner", &reserving(&env, &format!("sleep 600 & {IDLE}"))?)?;
    fill()?;
    owner.remove()?;
    assert_eq!(env.mask(shared.pid)?, "0-1");

    // First with no free space, then with space for the shim's record but not for the claim.
    for pages in [0, 1] {
        fill()?;
        env.sh(&format!("truncate -s -{} /run/berth/filler", pages * 4096))?;
        let refusal = refusal(&env)?;
        assert_contains(&refusal, "no space left on device");
        assert_contains(&refusal, ["ledger/shims", "ledger/reserved"][pages]);
        assert_eq!(env.mask(shared.pid)?, "0-1");
    }
    env.sh("rm /run/berth/filler")?;
    assert_free(&env, &shared, "after space was freed")?;
    shared.remove()?;
    env.assert_clean()
}

#[test]
fn an_unreadable_record_blocks_reservations_by_name_and_its_holder_keeps_its_cpu() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let cut_off = |record: &str| record[..40].to_owned();
    let of_a_later_format = |record: &str| record.replace(r#""version":1"#, r#""version":2"#);
    for corrupt in [cut_off, of_a_later_format] {
        let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
        let path = format!("{RESERVED}/{}", env.ledger("reserved")[0]);
        env.write(&path, corrupt(&env.read(&path)?))?;

        assert_contains(&refusal(&env)?, &path);
        assert_contains(&env.berth("cores 1")?.ok()?, "is reserved by an unreadable record");
        assert_eq!(env.run_spec(BERTH, &env.spec(MASK)?)?.ok()?, "0");
        assert_eq!([env.mask(owner.pid)?, env.mask(shared.pid)?], ["1", "0"]);
        owner.remove()?;
        assert_free(&env, &shared, "after the holder's delete")?;
    }
    Ok(())
}

/// A record in format version 1, whose creator has the pid of the sandbox's init.
fn claim_by_pid_1(env: &TestEnv, cpus: &str, started_earlier: u64) -> Result<Value> {
    let started: u64 = env.sh("cut -d' ' -f22 /proc/1/stat")?.parse()?;
    let namespace: u64 = env.sh("stat -Lc %i /proc/1/ns/pid")?.parse()?;
    Ok(json!({
        "version": 1, "namespace": "old", "id": "db", "bundle": "/gone", "cgroup": "/db",
        "class": "reserved", "cpus": cpus,
        "creator": {"pid": 1, "start_time": started - started_earlier, "pid_namespace": namespace},
    }))
}

#[test]
fn a_claim_is_kept_for_its_creator_and_not_for_a_process_that_reuses_the_pid() -> Result<()> {
    let env = TestEnv::new()?;
    let hash = env.sh("printf /db | sha256sum | cut -c-24")?;
    let path = format!("{RESERVED}/db.{hash}.json");
    // No host that runs these tests has CPU 8000.
    env.write(&path, claim_by_pid_1(&env, "1,8000", 0)?.to_string())?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    assert_contains(&refusal(&env)?, "CPUs 1,8000 are reserved by old/db, with 8000 offline");
    assert_eq!(env.mask(shared.pid)?, "0");

    env.write(&path, claim_by_pid_1(&env, "1", 1)?.to_string())?;
    assert_eq!(env.run_spec(BERTH, &env.spec(MASK)?)?.ok()?, "0-1");
    assert_free(&env, &shared, "after the creator's death")
}
