//! Shared containers and shims leave a reserved CPU before its owner runs, and get it back
//! afterwards.

use anyhow::{Context, Result};
use berth_integration::{BERTH, IMAGE, Io, Options, Pod, RUNC, TestEnv, eventually};
use serde_json::json;

use crate::{IDLE, MASK, SIGKILL, move_to_nested_cgroup, reserving};

#[test]
fn neighbours_leave_before_the_owner_runs_and_return_before_its_exit_is_known() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let mut spec = env.spec(IDLE)?;
    spec["linux"]["resources"]["cpu"]["cpus"] = "0-1".into();
    let pinned = env.launch("pinned", &spec)?;
    let masks = || anyhow::Ok([env.mask(shared.pid)?, env.mask(pinned.pid)?]);
    assert_eq!(masks()?, ["0-1", "0-1"]);

    let owner = env.create("owner", &reserving(&env, IDLE)?)?;
    assert_eq!(masks()?, ["0", "0"]);
    owner.start()?;
    assert_eq!(owner.exec("echo $BERTH_CPUS")?, "1");
    let late = env.launch("late", &env.spec(IDLE)?)?;
    assert_eq!([env.mask(late.pid)?, shared.exec(MASK)?, owner.exec(MASK)?], ["0", "0", "1"]);

    owner.kill(SIGKILL)?;
    owner.wait()?;
    assert_eq!(masks()?, ["0-1", "0-1"]);
    assert_eq!(env.mask(late.pid)?, "0-1");
    Ok(())
}

#[test]
fn a_neighbours_child_cgroups_move_with_it() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    move_to_nested_cgroup(&env, &shared)?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    assert_eq!(env.mask(shared.pid)?, "0");
    owner.remove()?;
    assert_eq!(env.mask(shared.pid)?, "0-1");
    shared.remove()?;
    env.assert_clean()
}

#[test]
fn shims_leave_and_return_with_their_workers() -> Result<()> {
    let env = TestEnv::native()?;
    env.import_image("default")?;
    let stopped = env.launch("stopped", &env.spec("true")?)?;
    stopped.wait()?;
    // Its worker waits for this hook.
    let mut slow = env.spec(IDLE)?;
    slow["hooks"]["createRuntime"] = json!([{"path": "/bin/sleep", "args": ["sleep", "601"]}]);
    slow["root"]["path"] = berth_integration::ROOTFS.into();
    slow["linux"]["cgroupsPath"] = "".into();
    env.write("/run/slow.json", slow.to_string())?;
    let _ctr =
        env.daemon("ctr", &["ctr", "run", "--runtime", BERTH, "-c", "/run/slow.json", "slow"])?;
    let worker = eventually(|| {
        let hook = env.processes().into_iter().find(|process| process.command == "sleep 601");
        Ok(env.status(hook.context("no hook runs")?.pid, "PPid")?.parse()?)
    })?;
    assert_eq!((env.shim_masks()?, env.mask(worker)?), (vec!["0-1".into()], "0-1".into()));

    let owner = env.create("owner", &reserving(&env, IDLE)?)?;
    assert_eq!((env.shim_masks()?, env.mask(worker)?), (vec!["0".into()], "0".into()));
    assert_eq!((env.shims().len(), env.mask(owner.pid)?), (3, "1".into()));
    owner.start()?;
    owner.kill(SIGKILL)?;
    owner.wait()?;
    assert_eq!((env.shim_masks()?, env.mask(worker)?), (vec!["0-1".into()], "0-1".into()));
    Ok(())
}

#[test]
fn a_shim_regains_only_the_cpus_that_it_was_started_with() -> Result<()> {
    for cpu in ["0", "1"] {
        let env =
            TestEnv::with(Options { wrapper: &["taskset", "-c", cpu], ..Options::default() })?;
        let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
        assert_eq!(env.shim_masks()?, ["0"]);
        owner.kill(SIGKILL)?;
        owner.wait()?;
        assert_eq!(env.shim_masks()?, [cpu]);
    }
    Ok(())
}

#[test]
fn a_new_pods_pause_and_shim_keep_off_a_reserved_cpu() -> Result<()> {
    let env = TestEnv::with(Options { cri: true, ..Options::default() })?;
    env.import_image("k8s.io")?;
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    let pod = Pod::run(&env, "berth", "web", &[])?;
    let app = pod.start("app", 0, IDLE)?;
    let pause = env.processes().into_iter().find(|process| process.command == "sleep 86400");
    let pause = pause.with_context(|| format!("no pause process of {IMAGE}"))?.pid;
    assert_eq!([env.mask(pause)?, app.probe(MASK, 60)?.ok()?], ["0", "0"]);
    assert_eq!((env.shims().len(), env.shim_masks()?), (2, vec!["0".into()]));

    owner.kill(SIGKILL)?;
    owner.wait()?;
    assert_eq!([env.mask(pause)?, env.mask(app.pid()?)?], ["0-1", "0-1"]);
    assert_eq!(env.shim_masks()?, ["0-1"]);
    owner.delete()?;
    pod.remove()?;
    env.assert_clean()
}

#[test]
fn two_containerds_share_one_pool() -> Result<()> {
    let env = TestEnv::new()?;
    let settings = "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri', 'io.containerd.nri.v1.nri', 'io.containerd.internal.v1.opt']";
    env.write("/run/second.toml", settings)?;
    let launch = "env BERTH_CONFIG=/run/berth.toml containerd -c /run/second.toml --root /var/lib/second --state /run/second -a /run/second.sock";
    let _second = env.daemon("second", &launch.split(' ').collect::<Vec<_>>())?;
    eventually(|| env.ctr("-a /run/second.sock version", &[])?.ok())?;
    let run = format!("-a /run/second.sock -n other run --runtime {BERTH} --env PATH=/bin");
    let root = berth_integration::ROOTFS;
    env.ctr(&format!("{run} -d --null-io --rootfs {root} web sleep 602"), &[])?.ok()?;
    let web = env.processes().into_iter().find(|process| process.command == "sleep 602");
    let web = web.context("the second containerd runs nothing")?.pid;

    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    assert_eq!((env.mask(web)?, env.shim_masks()?), ("0".into(), vec!["0".into()]));
    let rival =
        env.ctr(&format!("{run} --rm --annotation berth.cores=1 --rootfs {root} rival true"), &[])?;
    crate::assert_contains(&rival.stderr, "CPU 1 is reserved by default/owner");
    owner.remove()?;
    assert_eq!(env.mask(web)?, "0-1");
    Ok(())
}

#[test]
#[ignore = "needs the guest: cgroup v2"]
fn a_neighbour_under_a_parent_that_was_narrowed_later_is_not_starved() -> Result<()> {
    let env = TestEnv::whole_guest()?;
    let mut spec = env.spec(IDLE)?;
    spec["linux"]["cgroupsPath"] =
        if env.systemd { "team.slice:test:web" } else { "/team.slice/web" }.into();
    let web = env.launch("web", &spec)?;
    env.sh("echo 2-3 >/sys/fs/cgroup/team.slice/cpuset.cpus")?;
    let owner = env.launch("owner", &crate::annotated(&env, IDLE, &[("berth.cores", "2")])?)?;
    assert_eq!([env.mask(owner.pid)?, env.mask(web.pid)?], ["4-5", "2-3"]);
    Ok(())
}

#[test]
#[ignore = "needs the guest: cgroup v2"]
fn a_cpuset_that_is_wider_than_the_parents_is_cut_down_as_under_runc() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec(IDLE)?;
    spec["linux"]["resources"]["cpu"]["cpus"] = "1-7".into();
    for (id, runtime) in [("stock", RUNC), ("ours", BERTH)] {
        let task = env.create_with(runtime, id, &spec, Io::default())?;
        assert_eq!(env.mask(task.start()?)?, "1", "{id}");
        task.update(&json!({"cpu": {"cpus": "0,2-7"}}))?;
        assert_eq!(env.mask(task.pid)?, "0", "{id}");
    }
    Ok(())
}

#[test]
fn a_cgroup_that_a_container_narrowed_is_as_it_was_after_a_reservation() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("web", &env.spec(IDLE)?)?;
    crate::move_to_nested_cgroup(&env, &task)?;
    let dir = env.cgroup_dir("cpuset", &env.cgroup_of("shared", "web"));
    if env.is_cgroup_v2() {
        env.sh(&format!(
            "cd {dir}; echo +cpuset | tee cgroup.subtree_control a/cgroup.subtree_control"
        ))?;
    }
    for own in ["0-1", "0", "1", "0-1"] {
        env.write(format!("{dir}/a/b/cpuset.cpus"), own)?;
        let owner = env.launch("db", &reserving(&env, IDLE)?)?;
        assert_eq!(env.mask(task.pid)?, "0");
        owner.remove()?;
        assert_eq!(env.mask(task.pid)?, own);
    }
    Ok(())
}
