//! Which CPUs and which cgroup a container gets.

use anyhow::Result;
use berth_integration::{BERTH, Bed, CONTAINERDS, Code, IMAGE, Options, Status};
use serde_json::{Value, json};

use crate::{IDLE, MASK, SIGKILL, annotated, assert_contains, reserving};

#[test]
fn ctr_starts_a_container_on_its_reserved_cpu_under_every_containerd() -> Result<()> {
    for containerd in CONTAINERDS {
        // Without runc on PATH.
        let bed = Bed::with(Options { containerd, engines: &[], ..Options::default() })?;
        bed.import_image("default")?;
        let script =
            format!("{MASK}; echo $BERTH_CPUS; cut -d: -f3 /proc/self/cgroup | uniq; exit 7");
        let run = format!("run --rm --runtime {BERTH} --annotation berth.cores=1 {IMAGE} db sh -c");
        let ran = bed.ctr(&run, &[&script])?;
        assert_eq!(
            (ran.status, &*ran.stdout),
            (7, "1\n1\n/berth/reserved/default--db\n"),
            "{containerd}: {ran:?}"
        );
        bed.assert_clean()?;
    }
    Ok(())
}

#[test]
fn two_hundred_fast_forking_starts_are_all_on_the_reserved_cpu() -> Result<()> {
    let bed = Bed::new()?;
    let neighbour = bed.launch("neighbour", &bed.spec(IDLE)?)?;
    let spec =
        reserving(&bed, &format!("{MASK} & {MASK} & ({MASK} & {MASK}; wait) & {MASK}; wait"))?;
    for round in 0..200 {
        assert_eq!(bed.run_spec(BERTH, &spec)?.ok()?, "1\n1\n1\n1\n1", "round {round}");
    }
    neighbour.remove()?;
    bed.assert_clean()
}

#[test]
fn the_bundle_shows_the_injection_before_the_start_and_keeps_the_rest() -> Result<()> {
    let bed = Bed::new()?;
    let mut spec = annotated(&bed, IDLE, &[("berth.cpuset", "1")])?;
    spec["x-vendor"] = json!({"big": u64::MAX});
    let task = bed.create("db", &spec)?;

    let written: Value =
        serde_json::from_str(&bed.read(format!("{}/config.json", bed.bundle("db")))?)?;
    let path = if bed.systemd {
        "berth-reserved.slice:test:default--db"
    } else {
        "/berth/reserved/default--db"
    };
    spec["linux"]["cgroupsPath"] = path.into();
    spec["linux"]["resources"]["cpu"]["cpus"] = "1".into();
    crate::push(&mut spec["process"]["env"], "BERTH_CPUS=1".into());
    assert_eq!(written, spec);
    assert_eq!(bed.mask(task.pid)?, "1");
    assert_eq!(bed.cgroups(task.pid)?, [bed.cgroup_of("reserved", "db")]);
    assert!(!bed.cgroups(bed.shims()[0].pid)?.iter().any(|cgroup| cgroup.contains("default--db")));
    Ok(())
}

#[test]
fn neighbours_leave_before_the_owner_runs_and_return_before_its_exit_is_known() -> Result<()> {
    let bed = Bed::new()?;
    let shared = bed.launch("shared", &bed.spec(IDLE)?)?;
    let mut spec = bed.spec(IDLE)?;
    spec["linux"]["resources"]["cpu"]["cpus"] = "0-1".into();
    let pinned = bed.launch("pinned", &spec)?;
    let masks = || anyhow::Ok([bed.mask(shared.pid)?, bed.mask(pinned.pid)?]);
    assert_eq!(masks()?, ["0-1", "0-1"]);

    let owner = bed.create("owner", &reserving(&bed, IDLE)?)?;
    assert_eq!(masks()?, ["0", "0"]);
    owner.start()?;
    assert_eq!(owner.exec("echo $BERTH_CPUS")?, "1");
    let late = bed.launch("late", &bed.spec(IDLE)?)?;
    assert_eq!([bed.mask(late.pid)?, shared.exec(MASK)?, owner.exec(MASK)?], ["0", "0", "1"]);

    owner.kill(SIGKILL)?;
    owner.wait()?;
    assert_eq!(masks()?, ["0-1", "0-1"]);
    assert_eq!(bed.mask(late.pid)?, "0-1");
    Ok(())
}

#[test]
fn a_neighbours_child_cgroups_move_with_it() -> Result<()> {
    let bed = Bed::new()?;
    let shared = bed.launch("shared", &bed.spec(IDLE)?)?;
    let dir = bed.cgroup_dir("cpuset", &bed.cgroup_of("shared", "shared"));
    let prepare = "for at in a a/b; do mkdir $at; [ ! -e $at/tasks ] || { cat cpuset.mems >$at/cpuset.mems; echo 0-1 >$at/cpuset.cpus; }; done";
    bed.sh(&format!("cd {dir}; {prepare}; echo {} >a/b/cgroup.procs", shared.pid))?;

    let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
    assert_eq!(bed.mask(shared.pid)?, "0");
    owner.remove()?;
    assert_eq!(bed.mask(shared.pid)?, "0-1");
    shared.remove()?;
    bed.assert_clean()
}

#[test]
fn of_many_concurrent_claims_on_one_cpu_exactly_one_wins() -> Result<()> {
    let bed = Bed::new()?;
    bed.import_image("default")?;
    let run = format!("ctr run -d --null-io --runtime {BERTH} --annotation berth.cores=1 {IMAGE}");
    let outcomes =
        bed.sh(&format!("for n in $(seq 12); do ({run} c$n 2>&1 && echo won) & done; wait"))?;
    assert_eq!(outcomes.lines().filter(|line| *line == "won").count(), 1, "{outcomes}");
    let refusal = "too few are free (free: none; system: 0; default/c";
    assert_eq!(outcomes.matches(refusal).count(), 11, "{outcomes}");
    assert_eq!(bed.ledger("reserved").len(), 1);
    Ok(())
}

#[test]
fn the_daemons_affinity_does_not_leak_into_containers() -> Result<()> {
    let bed = Bed::with(Options { wrapper: &["taskset", "-c", "0"], ..Options::default() })?;
    assert_eq!(bed.run_spec(BERTH, &reserving(&bed, MASK)?)?.ok()?, "1");
    assert_eq!(bed.run_spec(BERTH, &bed.spec(MASK)?)?.ok()?, "0-1");

    let mut spec = bed.spec(IDLE)?;
    spec["linux"]["resources"]["cpu"]["cpus"] = "0".into();
    let task = bed.launch("pinned", &spec)?;
    let early = task.add_exec("early", &task.process(IDLE), Default::default())?.start()?;
    assert_eq!([bed.mask(task.pid)?, bed.mask(early)?], ["0", "0"]);
    task.update(&json!({"cpu": {"cpus": "0-1"}}))?;
    assert_eq!([bed.mask(task.pid)?, bed.mask(early)?, task.exec(MASK)?], ["0-1", "0-1", "0-1"]);
    Ok(())
}

#[test]
fn an_update_neither_moves_a_reservation_nor_intrudes_on_one() -> Result<()> {
    let bed = Bed::new()?;
    let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
    let other = bed.launch("other", &bed.spec(IDLE)?)?;
    let cpus = |list| json!({"cpu": {"cpus": list}});
    for repeated in ["", "1"] {
        owner.update(&cpus(repeated))?;
    }
    assert_contains(&Status::of(owner.update(&cpus("0")))?.message, "has reserved 1");
    assert_contains(&Status::of(other.update(&cpus("1")))?.message, "default/owner holds 1");
    other.update(&cpus("0-1"))?;
    assert_eq!([bed.mask(owner.pid)?, bed.mask(other.pid)?], ["1", "0"]);
    Ok(())
}

#[test]
fn init_and_exec_share_the_parent_that_was_asked_for() -> Result<()> {
    let bed = Bed::new()?;
    bed.set_settings("[cgroups]\nallowed_parents = ['/a.slice']")?;
    let mut engines_choice = bed.spec(IDLE)?;
    engines_choice["linux"]["cgroupsPath"] =
        if bed.systemd { "a-b.slice:test:kept" } else { "/a.slice/a-b.slice/kept" }.into();
    let requested = annotated(
        &bed,
        IDLE,
        &[("berth.cgroup-parent", "/a.slice/a-b.slice"), ("berth.cores", "1")],
    )?;
    for (id, spec, leaf) in
        [("kept", engines_choice, "kept"), ("asked", requested, "default--asked")]
    {
        let task = bed.launch(id, &spec)?;
        let exec = task.add_exec("e", &task.process(IDLE), Default::default())?.start()?;
        let leaf = if bed.systemd { format!("test-{leaf}.scope") } else { leaf.to_owned() };
        let cgroup = format!("/a.slice/a-b.slice/{leaf}");
        assert_eq!([bed.cgroups(task.pid)?, bed.cgroups(exec)?], [[&*cgroup], [&*cgroup]]);
        task.remove()?;
        assert!(!bed.path(bed.cgroup_dir("cpuset", &cgroup)).exists());
    }
    let outside = annotated(&bed, IDLE, &[("berth.cgroup-parent", "/a.slice-not")])?;
    assert_eq!(Status::of(bed.create("outside", &outside))?.code, Code::INVALID_ARGUMENT);
    bed.assert_clean()
}

#[test]
fn a_cgroup_in_use_is_refused_and_its_container_left_alone() -> Result<()> {
    let bed = Bed::new()?;
    let mut spec = bed.spec(IDLE)?;
    spec["linux"]["cgroupsPath"] = "/one".into();
    let first = bed.launch("first", &spec)?;
    assert_contains(&Status::of(bed.create("second", &spec))?.message, "cgroup /one is in use");
    let mut nested = spec.clone();
    nested["linux"]["cgroupsPath"] = "/one/below".into();
    assert_contains(&Status::of(bed.create("nested", &nested))?.message, "cgroup /one is in use");
    assert_eq!(first.exec("echo alive")?, "alive");

    // Once the first has exited the cgroup is free, and deleting the first must not empty it.
    first.kill(SIGKILL)?;
    first.wait()?;
    let second = bed.launch("second", &nested)?;
    first.delete()?;
    assert_eq!(second.exec("echo alive")?, "alive");
    Ok(())
}

#[test]
fn execs_can_be_kept_on_fewer_cpus() -> Result<()> {
    let bed = Bed::new()?;
    let first = bed.launch("first", &annotated(&bed, IDLE, &[("berth.exec-cpus", "first")])?)?;
    assert_eq!([bed.mask(first.pid)?, first.exec(MASK)?], ["0-1", "0"]);
    let plain = bed.launch("plain", &bed.spec(IDLE)?)?;
    let mut process = plain.process(MASK);
    process["execCPUAffinity"] = json!({"initial": "0", "final": "1"});
    assert_eq!(plain.exec_process(&process)?.ok()?, "1");
    Ok(())
}

#[test]
fn an_unreadable_record_blocks_reservations_by_name_until_its_container_goes() -> Result<()> {
    let bed = Bed::new()?;
    let shared = bed.launch("shared", &bed.spec(IDLE)?)?;
    let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
    let name = bed.ledger("reserved").remove(0);
    bed.write(format!("/run/berth/ledger/reserved/{name}"), r#"{"version":1,"names"#)?;

    assert_contains(&Status::of(bed.create("rival", &reserving(&bed, IDLE)?))?.message, &name);
    assert_eq!([bed.mask(owner.pid)?, bed.mask(shared.pid)?], ["1", "0"]);
    owner.remove()?;
    assert_eq!(bed.mask(shared.pid)?, "0-1");
    assert_eq!(bed.run_spec(BERTH, &reserving(&bed, MASK)?)?.ok()?, "1");
    Ok(())
}
