//! `berth-hook` under Podman, runc and crun, on one ledger with the shim.

use anyhow::{Context, Result, ensure};
use berth_integration::{
    CommandOutput, IMAGE, Options, Podman, ROOTFS, RUNC_PROGRAM, SETTINGS, Status, TestEnv,
    eventually,
};
use serde_json::{Value, json};

use crate::{IDLE, MASK, annotated, assert_contains, reserving};

fn hook(env: &TestEnv, words: &str, input: &Value) -> Result<CommandOutput> {
    env.write("/run/input", input.to_string())?;
    env.run(&["sh", "-c", &format!("berth-hook {words} --config {SETTINGS} </run/input")])
}

/// An OCI runtime without a container manager, with berth's two standard hooks in each spec.
struct Standalone<'a>(&'a TestEnv, &'a str);

impl Standalone<'_> {
    fn with_hooks(&self, id: &str, mut spec: Value) -> Result<Value> {
        let path = self.0.sh("command -v berth-hook")?;
        for (stage, name) in [("createRuntime", "create-runtime"), ("poststop", "poststop")] {
            let args = ["berth-hook", name, "--config", SETTINGS, "--parent-stderr"];
            spec["hooks"][stage] = json!([{"path": path, "args": args}]);
        }
        spec["root"]["path"] = ROOTFS.into();
        spec["ociVersion"] = "1.0.2".into();
        let path =
            if self.0.systemd { format!("system.slice:plain:{id}") } else { format!("/oci/{id}") };
        spec["linux"]["cgroupsPath"] = path.into();
        Ok(spec)
    }

    /// Returns init's pid. The runtime is started on CPU 0 only, and the container must not inherit
    /// that affinity.
    fn create(&self, id: &str, spec: &Value) -> Result<u32> {
        let Self(env, runtime) = self;
        env.write(format!("/run/{id}/config.json"), spec.to_string())?;
        let driver = if env.systemd { "--systemd-cgroup" } else { "" };
        let create = format!(
            "taskset -c 0 {runtime} {driver} create -b /run/{id} --pid-file /run/{id}/pid {id}"
        );
        Ok(env
            .sh(&format!(
                "{create} >/run/{id}/out 2>&1 || {{ cat /run/{id}/out; false; }}; cat /run/{id}/pid"
            ))?
            .parse()?)
    }

    fn run(&self, words: &str) -> Result<String> {
        self.0.sh(&format!("{} {words}", self.1))
    }
}

#[test]
fn standalone_runc_shares_the_ledger_with_the_shim() -> Result<()> {
    without_a_container_manager("runc", RUNC_PROGRAM)
}

#[test]
#[ignore = "needs cgroup v1 or the guest: conda-forge builds crun without the eBPF that v2 takes"]
fn standalone_crun_shares_the_ledger_with_the_shim() -> Result<()> {
    without_a_container_manager("crun", "crun")
}

fn without_a_container_manager(runtime: &str, program: &str) -> Result<()> {
    let env = TestEnv::with(Options { programs: &[program], ..Options::default() })?;
    let standalone = Standalone(&env, runtime);
    let under_shim = env.launch("shims", &env.spec(IDLE)?)?;
    let shared = standalone.create("shared", &standalone.with_hooks("shared", env.spec(IDLE)?)?)?;
    standalone.run("start shared")?;
    let masks = || anyhow::Ok([env.mask(under_shim.pid)?, env.mask(shared)?]);
    assert_eq!(masks()?, ["0-1", "0-1"], "{runtime}");

    let mut spec =
        standalone.with_hooks("db", reserving(&env, &format!("{MASK} & {MASK}; wait; {IDLE}"))?)?;
    spec["linux"]["resources"]["cpu"] = json!({"quota": 100_000, "period": 100_000});
    let owner = standalone.create("db", &spec)?;
    assert_eq!((masks()?, env.shim_masks()?), (["0".into(), "0".into()], vec!["0".into()]));
    let file = if env.is_cgroup_v2() { "cpu.max" } else { "cpu.cfs_quota_us" };
    let cgroup =
        env.cgroups(owner)?.into_iter().find(|path| path.contains("db")).unwrap_or_default();
    let quota = env.read(format!("{}/{file}", env.cgroup_dir("cpu", &cgroup)))?;
    assert!(quota.starts_with("max") || quota.starts_with("-1"), "{runtime}: {quota}");
    standalone.run("start db")?;
    eventually(|| {
        ensure!(env.read("/run/db/out")? == "1\n1\n", "{:?}", env.read("/run/db/out"));
        Ok(())
    })?;
    assert_contains(
        &Status::of(env.create("rival", &reserving(&env, IDLE)?))?.message,
        "CPU 1 is reserved by oci/db",
    );
    standalone.run("delete -f db")?;
    assert_eq!(masks()?, ["0-1", "0-1"], "{runtime}");

    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    assert_eq!(env.mask(shared)?, "0");
    let refusal = format!(
        "{:#}",
        standalone.create("db", &spec).err().context("the CPU was reserved twice")?
    );
    assert_contains(&refusal, "CPU 1 is reserved by default/owner");
    standalone.run("delete -f shared")?;

    // `precreate` injects the reduced cpuset, and the runtime may write it to any level of the
    // container's cgroup.
    let late = hook(&env, "precreate", &standalone.with_hooks("late", env.spec(IDLE)?)?)?.ok()?;
    let late = standalone.create("late", &serde_json::from_str(&late)?)?;
    standalone.run("start late")?;
    assert_eq!(env.mask(late)?, "0");
    owner.remove()?;
    assert_eq!(env.mask(late)?, "0-1");
    standalone.run("delete -f late")?;
    under_shim.remove()?;
    env.assert_clean()
}

#[test]
fn precreate_injects_and_create_runtime_catches_up_with_what_changed_since() -> Result<()> {
    let env = TestEnv::new()?;
    let standalone = Standalone(&env, "runc");
    let mut spec = standalone.with_hooks("web", env.spec(IDLE)?)?;
    spec["x-vendor"] = json!({"big": u64::MAX});
    let injected: Value = serde_json::from_str(&hook(&env, "precreate", &spec)?.ok()?)?;
    let path =
        if env.systemd { "berth-shared.slice:plain:oci--web" } else { "/berth/shared/oci--web" };
    spec["linux"]["cgroupsPath"] = path.into();
    spec["linux"]["resources"]["cpu"]["cpus"] = "0-1".into();
    assert_eq!(injected, spec);

    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    let web = standalone.create("web", &injected)?;
    assert_eq!(env.mask(web)?, "0");
    owner.remove()?;
    assert_eq!(env.mask(web)?, "0-1");
    standalone.run("delete -f web")?;
    env.assert_clean()
}

#[test]
fn a_lease_expires_if_its_container_is_never_created() -> Result<()> {
    let env = TestEnv::new()?;
    let shared = env.launch("shared", &env.spec(IDLE)?)?;
    let mut spec = reserving(&env, IDLE)?;
    spec["linux"]["cgroupsPath"] = "/docker/c".into();
    assert_contains(&hook(&env, "precreate --expire 3600", &spec)?.ok()?, "BERTH_CPUS=1");
    assert_eq!(env.mask(shared.pid)?, "0");
    assert_contains(
        &Status::of(env.create("rival", &reserving(&env, IDLE)?))?.message,
        "CPU 1 is reserved by oci/c",
    );

    // A second attempt replaces the first one's lease.
    hook(&env, "precreate --expire 1", &spec)?.ok()?;
    eventually(|| env.launch("rival", &reserving(&env, IDLE)?))?.remove()?;
    assert_eq!(env.mask(shared.pid)?, "0-1");
    shared.remove()?;
    env.assert_clean()
}

#[test]
fn what_a_hook_cannot_do_is_an_error_that_leaves_nothing() -> Result<()> {
    let env = TestEnv::new()?;
    let with = |key, value| annotated(&env, IDLE, &[(key, value)]);
    let mut broken = reserving(&env, IDLE)?;
    broken["process"] = 3.into();
    let containerd = env.processes().into_iter().find(|process| process.program() == "containerd");
    let containerd = containerd.context("containerd does not run")?.pid;
    let state = |bundle, pid| json!({"id": "c", "bundle": bundle, "pid": pid});
    env.write("/run/c/config.json", reserving(&env, IDLE)?.to_string())?;
    for (words, input, reason) in [
        ("precreate", with("berth.cores", "2")?, "too few are free (free: 1; system: 0)"),
        ("precreate", with("berth.core", "1")?, "nearest valid key is berth.cores"),
        ("precreate", with("berth.exec-cpus", "first")?, "needs berth's shim"),
        ("precreate", broken, "process is not an object"),
        ("precreate", json!([]), "not an object"),
        ("precreate --expire soon", json!({}), "--expire takes"),
        ("prestart", json!({}), "give a stage"),
        ("create-runtime", json!({}), "missing field `id`"),
        ("create-runtime", state("/gone", 1), "/gone/config.json"),
        ("create-runtime", state("/run/c", 0), "no pid"),
        ("create-runtime", state("/run/c", containerd), "no cgroup of its own"),
    ] {
        let result = hook(&env, words, &input)?;
        assert_eq!((result.status, &*result.stdout), (1, ""), "{result:?}");
        assert_contains(&result.stderr, reason);
    }
    env.write("/run/input", reserving(&env, IDLE)?.to_string())?;
    let unwritable = format!("berth-hook precreate --config {SETTINGS} </run/input >/dev/full");
    assert_contains(&env.run(&["sh", "-c", &unwritable])?.stderr, "write standard output");
    assert_contains(
        &env.run(&["sh", "-c", "berth-hook precreate </dev/zero"])?.stderr,
        "larger than",
    );
    env.assert_clean()
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Podman")]
fn podman_with_runc_starts_containers_placed_on_the_same_ledger() -> Result<()> {
    under_podman("runc", RUNC_PROGRAM)
}

#[test]
#[ignore = "needs cgroup v1 or the guest: conda-forge builds crun without the eBPF that v2 takes"]
fn podman_with_crun_starts_containers_placed_on_the_same_ledger() -> Result<()> {
    under_podman("crun", "crun")
}

fn under_podman(runtime: &str, program: &str) -> Result<()> {
    let env = TestEnv::with(Options { programs: &[program, "podman"], ..Options::default() })?;
    let podman = Podman::install(&env, runtime)?;
    let under_shim = env.launch("shims", &env.spec(IDLE)?)?;
    podman.run("run -d --name web", &[IMAGE])?.ok()?;
    let web = podman.pid("web")?;
    let masks = || anyhow::Ok([env.mask(under_shim.pid)?, env.mask(web)?]);
    assert_eq!(masks()?, ["0-1", "0-1"]);

    let script = format!("{MASK} & wait; echo $BERTH_CPUS; {IDLE}");
    let run = "run -d --name db --annotation berth.cores=1 --cpus 1";
    let id = podman.run(run, &[IMAGE, "sh", "-c", &script])?.ok()?;
    assert_eq!(masks()?, ["0", "0"]);
    let cgroup = match env.systemd {
        true => format!("/berth.slice/berth-reserved.slice/libpod-{id}.scope"),
        false => format!("/berth/reserved/libpod-{id}"),
    };
    let cgroups = env.cgroups(podman.pid("db")?)?;
    assert!(cgroups.iter().any(|path| path.starts_with(&cgroup)), "{cgroups:?}");
    eventually(|| {
        ensure!(podman.run("logs db", &[])?.ok()? == "1\n1", "no output yet");
        Ok(())
    })?;
    assert_eq!(podman.run("exec db sh -c", &[MASK])?.ok()?, "1");
    assert_eq!(podman.run("stats --no-stream --format {{.PIDs}} db", &[])?.ok()?, "1");
    let refusal = Status::of(env.create("rival", &reserving(&env, IDLE)?))?.message;
    assert_contains(&refusal, &format!("CPU 1 is reserved by podman/{id}"));
    let rival = podman.run("run --rm --annotation berth.cores=1", &[IMAGE, "true"])?;
    assert_ne!(rival.status, 0);
    assert_contains(&rival.stderr, &format!("CPU 1 is reserved by podman/{id}"));

    // As Quadlet runs it: in a child of the cgroup that Podman itself is started in.
    if env.is_cgroup_v2() {
        let split = podman.run_as_unit("run --rm --cgroups split", &[IMAGE, "sh", "-c", MASK])?;
        assert_eq!(split.ok()?, "0");
    }

    podman.run("restart -t 0 db", &[])?.ok()?;
    assert_eq!((env.mask(podman.pid("db")?)?, masks()?), ("1".into(), ["0".into(), "0".into()]));
    podman.run("stop -t 0 db", &[])?.ok()?;
    eventually(|| {
        ensure!(masks()? == ["0-1", "0-1"], "the pool has not grown");
        Ok(())
    })?;
    podman.run("rm -f -t 0 db web", &[])?.ok()?;
    under_shim.remove()?;
    env.assert_clean()
}
