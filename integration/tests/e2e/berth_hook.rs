//! `berth-hook` under Podman, runc and crun, on one ledger with the shim.

use anyhow::{Context, Result, ensure};
use berth_integration::{Bed, IMAGE, Options, Podman, ROOTFS, Ran, SETTINGS, Status, eventually};
use serde_json::{Value, json};

use crate::{IDLE, MASK, annotated, assert_contains, reserving};

fn hook(bed: &Bed, words: &str, input: &Value) -> Result<Ran> {
    bed.write("/run/input", input.to_string())?;
    bed.run(&["sh", "-c", &format!("berth-hook {words} --config {SETTINGS} </run/input")])
}

/// A runtime on its own, with the two standard hooks in each spec.
struct Plain<'a>(&'a Bed, &'a str);

impl Plain<'_> {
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

    /// Returns init's pid. The runtime starts on CPU 0 alone, which must not show.
    fn create(&self, id: &str, spec: &Value) -> Result<u32> {
        let Self(bed, runtime) = self;
        bed.write(format!("/run/{id}/config.json"), spec.to_string())?;
        let driver = if bed.systemd { "--systemd-cgroup" } else { "" };
        let create = format!(
            "taskset -c 0 {runtime} {driver} create -b /run/{id} --pid-file /run/{id}/pid {id}"
        );
        Ok(bed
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
fn plain_runc_reserves_and_yields_beside_the_shim() -> Result<()> {
    on_its_own("runc", "runc-1.4")
}

#[test]
#[ignore = "needs cgroup v1 or the guest: conda-forge builds crun without the eBPF that v2 takes"]
fn plain_crun_reserves_and_yields_beside_the_shim() -> Result<()> {
    on_its_own("crun", "crun")
}

fn on_its_own(runtime: &str, engine: &str) -> Result<()> {
    let bed = Bed::with(Options { engines: &[engine], ..Options::default() })?;
    let plain = Plain(&bed, runtime);
    let shims = bed.launch("shims", &bed.spec(IDLE)?)?;
    let shared = plain.create("shared", &plain.with_hooks("shared", bed.spec(IDLE)?)?)?;
    plain.run("start shared")?;
    let masks = || anyhow::Ok([bed.mask(shims.pid)?, bed.mask(shared)?]);
    assert_eq!(masks()?, ["0-1", "0-1"], "{runtime}");

    let mut spec =
        plain.with_hooks("db", reserving(&bed, &format!("{MASK} & {MASK}; wait; {IDLE}"))?)?;
    spec["linux"]["resources"]["cpu"] = json!({"quota": 100_000, "period": 100_000});
    let owner = plain.create("db", &spec)?;
    assert_eq!((masks()?, bed.shim_masks()?), (["0".into(), "0".into()], vec!["0".into()]));
    let file = if bed.is_cgroup_v2() { "cpu.max" } else { "cpu.cfs_quota_us" };
    let cgroup =
        bed.cgroups(owner)?.into_iter().find(|path| path.contains("db")).unwrap_or_default();
    let quota = bed.read(format!("{}/{file}", bed.cgroup_dir("cpu", &cgroup)))?;
    assert!(quota.starts_with("max") || quota.starts_with("-1"), "{runtime}: {quota}");
    plain.run("start db")?;
    eventually(|| {
        ensure!(bed.read("/run/db/out")? == "1\n1\n", "{:?}", bed.read("/run/db/out"));
        Ok(())
    })?;
    assert_contains(
        &Status::of(bed.create("rival", &reserving(&bed, IDLE)?))?.message,
        "oci/db holds 1",
    );
    plain.run("delete -f db")?;
    assert_eq!(masks()?, ["0-1", "0-1"], "{runtime}");

    let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
    assert_eq!(bed.mask(shared)?, "0");
    let refusal = format!("{:#}", plain.create("db", &spec).err().context("booked twice")?);
    assert_contains(&refusal, "default/owner holds 1");
    plain.run("delete -f shared")?;

    // The runtime writes the narrow cpuset that `precreate` gives it wherever it likes.
    let late = hook(&bed, "precreate", &plain.with_hooks("late", bed.spec(IDLE)?)?)?.ok()?;
    let late = plain.create("late", &serde_json::from_str(&late)?)?;
    plain.run("start late")?;
    assert_eq!(bed.mask(late)?, "0");
    owner.remove()?;
    assert_eq!(bed.mask(late)?, "0-1");
    plain.run("delete -f late")?;
    shims.remove()?;
    bed.assert_clean()
}

#[test]
fn precreate_injects_and_create_runtime_catches_up_with_what_changed_since() -> Result<()> {
    let bed = Bed::new()?;
    let plain = Plain(&bed, "runc");
    let mut spec = plain.with_hooks("web", bed.spec(IDLE)?)?;
    spec["x-vendor"] = json!({"big": u64::MAX});
    let injected: Value = serde_json::from_str(&hook(&bed, "precreate", &spec)?.ok()?)?;
    let path =
        if bed.systemd { "berth-shared.slice:plain:oci--web" } else { "/berth/shared/oci--web" };
    spec["linux"]["cgroupsPath"] = path.into();
    spec["linux"]["resources"]["cpu"]["cpus"] = "0-1".into();
    assert_eq!(injected, spec);

    let owner = bed.launch("owner", &reserving(&bed, IDLE)?)?;
    let web = plain.create("web", &injected)?;
    assert_eq!(bed.mask(web)?, "0");
    owner.remove()?;
    assert_eq!(bed.mask(web)?, "0-1");
    plain.run("delete -f web")?;
    bed.assert_clean()
}

#[test]
fn a_claim_that_is_never_started_expires() -> Result<()> {
    let bed = Bed::new()?;
    let shared = bed.launch("shared", &bed.spec(IDLE)?)?;
    let mut spec = reserving(&bed, IDLE)?;
    spec["linux"]["cgroupsPath"] = "/docker/c".into();
    assert_contains(&hook(&bed, "precreate --expire 3600", &spec)?.ok()?, "BERTH_CPUS=1");
    assert_eq!(bed.mask(shared.pid)?, "0");
    assert_contains(
        &Status::of(bed.create("rival", &reserving(&bed, IDLE)?))?.message,
        "oci/c holds 1",
    );

    // A second attempt takes the place of the first.
    hook(&bed, "precreate --expire 1", &spec)?.ok()?;
    eventually(|| bed.launch("rival", &reserving(&bed, IDLE)?))?.remove()?;
    assert_eq!(bed.mask(shared.pid)?, "0-1");
    shared.remove()?;
    bed.assert_clean()
}

#[test]
fn what_a_hook_cannot_do_is_an_error_that_leaves_nothing() -> Result<()> {
    let bed = Bed::new()?;
    let with = |key, value| annotated(&bed, IDLE, &[(key, value)]);
    let mut broken = reserving(&bed, IDLE)?;
    broken["process"] = 3.into();
    let containerd = bed.processes().into_iter().find(|process| process.program() == "containerd");
    let containerd = containerd.context("containerd does not run")?.pid;
    let state = |bundle, pid| json!({"id": "c", "bundle": bundle, "pid": pid});
    bed.write("/run/c/config.json", reserving(&bed, IDLE)?.to_string())?;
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
        let ran = hook(&bed, words, &input)?;
        assert_eq!((ran.status, &*ran.stdout), (1, ""), "{ran:?}");
        assert_contains(&ran.stderr, reason);
    }
    bed.write("/run/input", reserving(&bed, IDLE)?.to_string())?;
    let unwritable = format!("berth-hook precreate --config {SETTINGS} </run/input >/dev/full");
    assert_contains(&bed.run(&["sh", "-c", &unwritable])?.stderr, "write standard output");
    assert_contains(
        &bed.run(&["sh", "-c", "berth-hook precreate </dev/zero"])?.stderr,
        "larger than",
    );
    bed.assert_clean()
}

#[test]
fn podman_with_runc_starts_containers_placed_on_the_same_ledger() -> Result<()> {
    under_podman("runc", "runc-1.4")
}

#[test]
#[ignore = "needs cgroup v1 or the guest: conda-forge builds crun without the eBPF that v2 takes"]
fn podman_with_crun_starts_containers_placed_on_the_same_ledger() -> Result<()> {
    under_podman("crun", "crun")
}

fn under_podman(runtime: &str, engine: &str) -> Result<()> {
    let bed = Bed::with(Options { engines: &[engine, "podman"], ..Options::default() })?;
    let podman = Podman::install(&bed, runtime)?;
    let shims = bed.launch("shims", &bed.spec(IDLE)?)?;
    podman.run("run -d --name web", &[IMAGE])?.ok()?;
    let web = podman.pid("web")?;
    let masks = || anyhow::Ok([bed.mask(shims.pid)?, bed.mask(web)?]);
    assert_eq!(masks()?, ["0-1", "0-1"]);

    let script = format!("{MASK} & wait; echo $BERTH_CPUS; {IDLE}");
    let run = "run -d --name db --annotation berth.cores=1 --cpus 1";
    let id = podman.run(run, &[IMAGE, "sh", "-c", &script])?.ok()?;
    assert_eq!(masks()?, ["0", "0"]);
    let cgroup = match bed.systemd {
        true => format!("/berth.slice/berth-reserved.slice/libpod-{id}.scope"),
        false => format!("/berth/reserved/libpod-{id}"),
    };
    let cgroups = bed.cgroups(podman.pid("db")?)?;
    assert!(cgroups.iter().any(|path| path.starts_with(&cgroup)), "{cgroups:?}");
    eventually(|| {
        ensure!(podman.run("logs db", &[])?.ok()? == "1\n1", "no output yet");
        Ok(())
    })?;
    assert_eq!(podman.run("exec db sh -c", &[MASK])?.ok()?, "1");
    assert_eq!(podman.run("stats --no-stream --format {{.PIDs}} db", &[])?.ok()?, "1");
    let refusal = Status::of(bed.create("rival", &reserving(&bed, IDLE)?))?.message;
    assert_contains(&refusal, &format!("podman/{id} holds 1"));
    let rival = podman.run("run --rm --annotation berth.cores=1", &[IMAGE, "true"])?;
    assert_ne!(rival.status, 0);
    assert_contains(&rival.stderr, &format!("podman/{id} holds 1"));

    // As Quadlet runs it: in a child of the cgroup that Podman itself is started in.
    if bed.is_cgroup_v2() {
        let split = podman.run_as_unit("run --rm --cgroups split", &[IMAGE, "sh", "-c", MASK])?;
        assert_eq!(split.ok()?, "0");
    }

    podman.run("restart -t 0 db", &[])?.ok()?;
    assert_eq!((bed.mask(podman.pid("db")?)?, masks()?), ("1".into(), ["0".into(), "0".into()]));
    podman.run("stop -t 0 db", &[])?.ok()?;
    eventually(|| {
        ensure!(masks()? == ["0-1", "0-1"], "the pool has not grown");
        Ok(())
    })?;
    podman.run("rm -f -t 0 db web", &[])?.ok()?;
    shims.remove()?;
    bed.assert_clean()
}
