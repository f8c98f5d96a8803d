//! Everyone else leaves a CPU before its owner runs, and gets it back.

use anyhow::{Context, Result};
use berth_integration::{BERTH, Bed, IMAGE, Options, Pod, eventually};
use serde_json::json;

use crate::{IDLE, MASK, SIGKILL, nest, reserving};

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
    nest(&bed, &shared)?;
    let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
    assert_eq!(bed.mask(shared.pid)?, "0");
    owner.remove()?;
    assert_eq!(bed.mask(shared.pid)?, "0-1");
    shared.remove()?;
    bed.assert_clean()
}

#[test]
fn shims_leave_and_return_with_their_workers() -> Result<()> {
    let bed = Bed::native()?;
    bed.import_image("default")?;
    let stopped = bed.launch("stopped", &bed.spec("true")?)?;
    stopped.wait()?;
    // Its worker waits for this hook.
    let mut slow = bed.spec(IDLE)?;
    slow["hooks"]["createRuntime"] = json!([{"path": "/bin/sleep", "args": ["sleep", "601"]}]);
    slow["root"]["path"] = berth_integration::ROOTFS.into();
    slow["linux"]["cgroupsPath"] = "".into();
    bed.write("/run/slow.json", slow.to_string())?;
    let _ctr =
        bed.daemon("ctr", &["ctr", "run", "--runtime", BERTH, "-c", "/run/slow.json", "slow"])?;
    let worker = eventually(|| {
        let hook = bed.processes().into_iter().find(|process| process.command == "sleep 601");
        Ok(bed.status(hook.context("no hook runs")?.pid, "PPid")?.parse()?)
    })?;
    assert_eq!((bed.shim_masks()?, bed.mask(worker)?), (vec!["0-1".into()], "0-1".into()));

    let owner = bed.create("owner", &reserving(&bed, IDLE)?)?;
    assert_eq!((bed.shim_masks()?, bed.mask(worker)?), (vec!["0".into()], "0".into()));
    assert_eq!((bed.shims().len(), bed.mask(owner.pid)?), (3, "1".into()));
    owner.start()?;
    owner.kill(SIGKILL)?;
    owner.wait()?;
    assert_eq!((bed.shim_masks()?, bed.mask(worker)?), (vec!["0-1".into()], "0-1".into()));
    Ok(())
}

#[test]
fn a_shim_regains_only_the_cpus_that_it_was_started_with() -> Result<()> {
    for cpu in ["0", "1"] {
        let bed = Bed::with(Options { wrapper: &["taskset", "-c", cpu], ..Options::default() })?;
        let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
        assert_eq!(bed.shim_masks()?, ["0"]);
        owner.kill(SIGKILL)?;
        owner.wait()?;
        assert_eq!(bed.shim_masks()?, [cpu]);
    }
    Ok(())
}

#[test]
fn a_new_pods_pause_and_shim_keep_off_a_reserved_cpu() -> Result<()> {
    let bed = Bed::with(Options { cri: true, ..Options::default() })?;
    bed.import_image("k8s.io")?;
    let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
    let pod = Pod::run(&bed, "berth", "web", &[])?;
    let app = pod.start("app", 0, IDLE)?;
    let pause = bed.processes().into_iter().find(|process| process.command == "sleep 86400");
    let pause = pause.with_context(|| format!("no pause process of {IMAGE}"))?.pid;
    assert_eq!([bed.mask(pause)?, app.probe(MASK, 60)?.ok()?], ["0", "0"]);
    assert_eq!((bed.shims().len(), bed.shim_masks()?), (2, vec!["0".into()]));

    owner.kill(SIGKILL)?;
    owner.wait()?;
    assert_eq!([bed.mask(pause)?, bed.mask(app.pid()?)?], ["0-1", "0-1"]);
    assert_eq!(bed.shim_masks()?, ["0-1"]);
    owner.delete()?;
    pod.remove()?;
    bed.assert_clean()
}

#[test]
fn two_containerds_share_one_pool() -> Result<()> {
    let bed = Bed::new()?;
    let settings = "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri', 'io.containerd.nri.v1.nri', 'io.containerd.internal.v1.opt']";
    bed.write("/run/second.toml", settings)?;
    let launch = "env BERTH_CONFIG=/run/berth.toml containerd -c /run/second.toml --root /var/lib/second --state /run/second -a /run/second.sock";
    let _second = bed.daemon("second", &launch.split(' ').collect::<Vec<_>>())?;
    eventually(|| bed.ctr("-a /run/second.sock version", &[])?.ok())?;
    let run = format!("-a /run/second.sock -n other run --runtime {BERTH} --env PATH=/bin");
    let root = berth_integration::ROOTFS;
    bed.ctr(&format!("{run} -d --null-io --rootfs {root} web sleep 602"), &[])?.ok()?;
    let web = bed.processes().into_iter().find(|process| process.command == "sleep 602");
    let web = web.context("the second containerd runs nothing")?.pid;

    let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
    assert_eq!((bed.mask(web)?, bed.shim_masks()?), ("0".into(), vec!["0".into()]));
    let rival =
        bed.ctr(&format!("{run} --rm --annotation berth.cores=1 --rootfs {root} rival true"), &[])?;
    crate::assert_contains(&rival.stderr, "default/owner holds 1");
    owner.remove()?;
    assert_eq!(bed.mask(web)?, "0-1");
    Ok(())
}

#[test]
#[ignore = "needs the guest: cgroup v2"]
fn a_neighbour_under_a_parent_that_was_narrowed_later_is_not_starved() -> Result<()> {
    let bed = Bed::whole_guest()?;
    let mut spec = bed.spec(IDLE)?;
    spec["linux"]["cgroupsPath"] =
        if bed.systemd { "team.slice:test:web" } else { "/team.slice/web" }.into();
    let web = bed.launch("web", &spec)?;
    bed.sh("echo 2-3 >/sys/fs/cgroup/team.slice/cpuset.cpus")?;
    let owner = bed.launch("owner", &crate::annotated(&bed, IDLE, &[("berth.cores", "2")])?)?;
    assert_eq!([bed.mask(owner.pid)?, bed.mask(web.pid)?], ["4-5", "2-3"]);
    Ok(())
}

#[test]
fn a_cgroup_that_a_container_narrowed_is_as_it_was_after_a_reservation() -> Result<()> {
    let bed = Bed::new()?;
    let task = bed.launch("web", &bed.spec(IDLE)?)?;
    crate::nest(&bed, &task)?;
    let dir = bed.cgroup_dir("cpuset", &bed.cgroup_of("shared", "web"));
    if bed.is_cgroup_v2() {
        bed.sh(&format!(
            "cd {dir}; echo +cpuset | tee cgroup.subtree_control a/cgroup.subtree_control"
        ))?;
    }
    for own in ["0-1", "0", "1", "0-1"] {
        bed.write(format!("{dir}/a/b/cpuset.cpus"), own)?;
        let owner = bed.launch("db", &reserving(&bed, IDLE)?)?;
        assert_eq!(bed.mask(task.pid)?, "0");
        owner.remove()?;
        assert_eq!(bed.mask(task.pid)?, own);
    }
    Ok(())
}
