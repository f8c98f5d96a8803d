//! No CPU is booked twice or lost, whatever happens to those who keep the books.

use anyhow::{Context, Result, ensure};
use berth_integration::{
    BERTH, Bed, Events, IMAGE, Io, SETTINGS, Status, Task, eventually, is_guest,
};
use serde_json::{Value, json};

use crate::{GROUP, IDLE, MASK, annotated, assert_contains, nest, reserving, rounds};

const RESERVED: &str = "/run/berth/ledger/reserved";
/// Every call by which a claim or a release changes something.
const STEPS: [&str; 6] = ["rename", "unlink", "mkdir", "rmdir", "sched_setaffinity", "write"];

fn refusal(bed: &Bed) -> Result<String> {
    Ok(Status::of(bed.create("rival", &reserving(bed, IDLE)?))?.message)
}

/// The CPU is with the pool, and can be reserved.
#[track_caller]
fn assert_free(bed: &Bed, shared: &Task<'_>, case: &str) -> Result<()> {
    assert_eq!((bed.mask(shared.pid)?, bed.ledger("reserved")), ("0-1".into(), vec![]), "{case}");
    let next = bed.launch("next", &reserving(bed, IDLE)?).context(case.to_owned())?;
    assert_eq!([bed.mask(next.pid)?, bed.mask(shared.pid)?], ["1", "0"], "{case}");
    next.remove()
}

#[test]
fn of_32_concurrent_claims_as_many_win_as_there_are_cpus() -> Result<()> {
    let (bed, free) = if is_guest() { (Bed::whole_guest()?, 7) } else { (Bed::new()?, 1) };
    bed.import_image("default")?;
    let run = format!("ctr run -d --null-io --runtime {BERTH} --annotation berth.cores=1 {IMAGE}");
    let outcomes =
        bed.sh(&format!("for n in $(seq 32); do ({run} c$n 2>&1 || true) & done; wait"))?;
    let refusal = "too few are free (free: none; system: 0; default/c";
    assert_eq!(outcomes.matches(refusal).count(), 32 - free, "{outcomes}");
    let inits = bed.processes().into_iter().filter(|process| process.command == "sleep 86400");
    let mut masks = inits.map(|init| bed.mask(init.pid)).collect::<Result<Vec<_>>>()?;
    masks.sort();
    assert_eq!(masks, (1..=free).map(|cpu| cpu.to_string()).collect::<Vec<_>>());
    assert_eq!(bed.ledger("reserved").len(), free);
    Ok(())
}

#[test]
fn one_cpu_serves_reservations_back_to_back_however_they_end() -> Result<()> {
    let bed = Bed::new()?;
    let (working, idle) = (reserving(&bed, MASK)?, reserving(&bed, IDLE)?);
    let mut missing = working.clone();
    missing["process"]["args"] = json!(["missing"]);
    for round in rounds(100) {
        assert_eq!(bed.run_spec(BERTH, &working)?.ok()?, "1", "round {round}");
    }
    for _ in rounds(100) {
        assert_contains(&Status::of(bed.run_spec(BERTH, &missing))?.message, "not found in $PATH");
    }
    bed.assert_clean()?;
    let mut events = Events::subscribe(&bed)?;
    for round in rounds(100) {
        let id = format!("c{round}");
        let task = bed.launch(&id, &idle)?;
        bed.kill("KILL", bed.status(task.pid, "PPid")?.parse()?)?;
        events.until(&format!("exit {id} 137"))?;
    }
    bed.assert_clean()
}

#[test]
fn a_hook_killed_at_any_step_of_a_claim_or_a_release_loses_no_cpu() -> Result<()> {
    let bed = Bed::new()?;
    let shared = bed.launch("shared", &bed.spec(IDLE)?)?;
    nest(&bed, &shared)?;
    let mut spec = reserving(&bed, IDLE)?;
    spec["linux"]["cgroupsPath"] = "/docker/c".into();
    bed.write("/run/precreate", spec.to_string())?;
    bed.write("/run/poststop", r#"{"id": "c", "bundle": "/"}"#)?;
    let hook = |wrapper: &str, stage| {
        let script =
            format!("{wrapper} berth-hook {stage} --config {SETTINGS} </run/{stage}; exit $?");
        bed.run(&["sh", "-c", &script])
    };
    let mut kills = 0;
    for (stage, call) in STEPS.iter().flat_map(|call| [("precreate", call), ("poststop", call)]) {
        for nth in 1.. {
            let case = format!("{stage} killed at {call} {nth}");
            if stage == "poststop" {
                hook("", "precreate")?.ok()?;
            }
            let strace = format!("strace -o /dev/null -e inject={call}:signal=KILL:when={nth}");
            let status = hook(&strace, stage)?.status;
            // Whoever comes next either is refused, or has the CPU to itself.
            match bed.launch("rival", &reserving(&bed, IDLE)?) {
                Ok(rival) => {
                    assert!(status != 0 || stage == "poststop", "{case}: booked twice");
                    assert_eq!(
                        (bed.mask(shared.pid)?, bed.ledger("reserved").len()),
                        ("0".into(), 1)
                    );
                    rival.remove()?;
                }
                Err(error) => assert_contains(&error.to_string(), "oci/c holds 1"),
            }
            hook("", "poststop")?.ok()?;
            assert_eq!(
                (bed.mask(shared.pid)?, bed.ledger("reserved")),
                ("0-1".into(), vec![]),
                "{case}"
            );
            if status != 137 {
                assert_eq!(status, 0, "{case}");
                break;
            }
            kills += 1;
        }
    }
    assert!(kills > 15, "only {kills} steps were found");
    shared.remove()?;
    bed.assert_clean()
}

#[test]
fn a_worker_killed_at_any_step_of_a_claim_or_a_release_loses_no_cpu() -> Result<()> {
    let bed = Bed::native()?;
    // The owner joins this one's server, so that strace can be there first.
    let shared = bed.launch("shared", &annotated(&bed, IDLE, &[GROUP])?)?;
    nest(&bed, &shared)?;
    let server = bed.shims()[0].pid;
    let spec = annotated(&bed, "true", &[GROUP, ("berth.cores", "1")])?;
    let files = ["", "/a", "/a/b"].map(|child| {
        format!(
            "-P {}{child}/cpuset.cpus",
            bed.cgroup_dir("cpuset", &bed.cgroup_of("shared", "shared"))
        )
    });
    let mut kills = [0, 0];
    // strace counts each process's calls, so with it there from the first the create is always hit.
    // After the create, the one rename is the server's own.
    let later = STEPS.into_iter().filter(|&call| call != "rename").map(|call| (call, true));
    for (call, from_start) in STEPS.into_iter().map(|call| (call, false)).chain(later) {
        // The server's own writes are not steps.
        let only = if call == "write" { files.join(" ") } else { String::new() };
        for nth in 1.. {
            let strace = format!(
                "strace -f -o /run/trace {only} -e trace={call} -e inject={call}:signal=KILL:when={nth} -p {server}"
            );
            let create = || bed.create_with(BERTH, "owner", &spec, Io::default());
            let created = from_start.then(create);
            let strace = bed.daemon("strace", &strace.split_whitespace().collect::<Vec<_>>())?;
            eventually(|| {
                ensure!(bed.status(server, "TracerPid")? != "0", "strace is not there yet");
                Ok(())
            })?;
            let task = created.unwrap_or_else(create);
            let life = |task: &Task<'_>| task.start().and(task.wait()).and(task.delete());
            let deleted = task.as_ref().map(life);
            bed.stop(strace, "TERM")?;
            if let (Ok(task), Ok(Err(_))) = (&task, deleted) {
                task.delete()?;
            }
            let case = format!("killed at {call} {nth}");
            eventually(|| {
                ensure!(bed.ledger("shims").len() == 1, "{case}: the owner is still listed");
                Ok(())
            })?;
            assert_free(&bed, &shared, &case)?;
            // A call that was cut short has no result.
            if !bed.read("/run/trace")?.contains("= ?") {
                break;
            }
            kills[usize::from(from_start)] += 1;
        }
    }
    assert!(kills[0] > 15 && kills[1] > 8, "only {kills:?} steps were found");
    shared.remove()?;
    bed.assert_clean()
}

#[test]
fn a_full_state_disk_refuses_new_claims_and_still_releases() -> Result<()> {
    let bed = Bed::native()?;
    bed.sh("mkdir /run/berth; mount -t tmpfs -o size=1m tmpfs /run/berth")?;
    let fill = || bed.sh("cat /dev/zero >>/run/berth/ballast 2>&- || true");
    let shared = bed.launch("shared", &bed.spec(IDLE)?)?;
    let owner = bed.launch("owner", &reserving(&bed, &format!("sleep 600 & {IDLE}"))?)?;
    fill()?;
    owner.remove()?;
    assert_eq!(bed.mask(shared.pid)?, "0-1");

    // With room for nothing, and then for the shim's entry but not for the claim.
    for pages in [0, 1] {
        fill()?;
        bed.sh(&format!("truncate -s -{} /run/berth/ballast", pages * 4096))?;
        let refusal = refusal(&bed)?;
        assert_contains(&refusal, "no space left on device");
        assert_contains(&refusal, ["ledger/shims", "ledger/reserved"][pages]);
        assert_eq!(bed.mask(shared.pid)?, "0-1");
    }
    bed.sh("rm /run/berth/ballast")?;
    assert_free(&bed, &shared, "with room again")?;
    shared.remove()?;
    bed.assert_clean()
}

#[test]
fn an_unreadable_record_blocks_reservations_by_name_and_its_holder_keeps_its_cpu() -> Result<()> {
    let bed = Bed::new()?;
    let shared = bed.launch("shared", &bed.spec(IDLE)?)?;
    let cut_off = |record: &str| record[..40].to_owned();
    let of_a_later_format = |record: &str| record.replace(r#""version":1"#, r#""version":2"#);
    for spoil in [cut_off, of_a_later_format] {
        let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
        let path = format!("{RESERVED}/{}", bed.ledger("reserved")[0]);
        bed.write(&path, spoil(&bed.read(&path)?))?;

        assert_contains(&refusal(&bed)?, &path);
        assert_contains(&bed.berth("cores 1")?.ok()?, "is reserved by an unreadable record");
        assert_eq!(bed.run_spec(BERTH, &bed.spec(MASK)?)?.ok()?, "0");
        assert_eq!([bed.mask(owner.pid)?, bed.mask(shared.pid)?], ["1", "0"]);
        owner.remove()?;
        assert_free(&bed, &shared, "after the holder's delete")?;
    }
    Ok(())
}

/// A record of the first release, made by a process that has the pid of the box's first.
fn claim_by_pid_1(bed: &Bed, cpus: &str, started_earlier: u64) -> Result<Value> {
    let started: u64 = bed.sh("cut -d' ' -f22 /proc/1/stat")?.parse()?;
    let namespace: u64 = bed.sh("stat -Lc %i /proc/1/ns/pid")?.parse()?;
    Ok(json!({
        "version": 1, "namespace": "old", "id": "db", "bundle": "/gone", "cgroup": "/db",
        "class": "reserved", "cpus": cpus,
        "creator": {"pid": 1, "start_time": started - started_earlier, "pid_namespace": namespace},
    }))
}

#[test]
fn a_claim_lives_with_its_creator_and_not_with_a_process_that_reuses_the_pid() -> Result<()> {
    let bed = Bed::new()?;
    let hash = bed.sh("printf /db | sha256sum | cut -c-24")?;
    let path = format!("{RESERVED}/db.{hash}.json");
    // No machine that runs these tests has the second CPU.
    bed.write(&path, claim_by_pid_1(&bed, "1,8000", 0)?.to_string())?;
    let shared = bed.launch("shared", &bed.spec(IDLE)?)?;
    assert_contains(&refusal(&bed)?, "old/db holds 1,8000, with 8000 offline");
    assert_eq!(bed.mask(shared.pid)?, "0");

    bed.write(&path, claim_by_pid_1(&bed, "1", 1)?.to_string())?;
    assert_eq!(bed.run_spec(BERTH, &bed.spec(MASK)?)?.ok()?, "0-1");
    assert_free(&bed, &shared, "after the creator's death")
}
