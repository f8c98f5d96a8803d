//! `berth doctor`.

use anyhow::Result;
use berth_integration::{Bed, Options};

use crate::{IDLE, assert_contains, await_death, reserving};

/// The findings of a status, each as `check: message`. It checks the fixes and the exit status.
fn findings(bed: &Bed, status: &str) -> Result<String> {
    let ran = bed.berth("doctor --json")?;
    let all: Vec<serde_json::Value> = serde_json::from_str(&ran.stdout)?;
    assert!(all.iter().all(|it| (it["status"] == "ok") == it["fix"].is_null()), "{all:#?}");
    assert_eq!(ran.status, u32::from(all.iter().any(|it| it["status"] == "fail")));
    let text =
        |finding: &serde_json::Value, key| finding[key].as_str().unwrap_or_default().to_owned();
    let chosen = all.iter().filter(|it| it["status"] == status);
    Ok(chosen.map(|it| format!("{}: {}\n", text(it, "check"), text(it, "message"))).collect())
}

#[test]
fn a_sound_node_passes_and_foreigners_are_named() -> Result<()> {
    let bed = Bed::new()?;
    bed.launch("web", &bed.spec(IDLE)?)?;
    assert_eq!(findings(&bed, "warn")? + &findings(&bed, "fail")?, "");
    bed.launch("db", &reserving(&bed, IDLE)?)?;
    bed.sh("for pid in $(ls /proc | grep '^[0-9]'); do grep -qs berth /proc/$pid/cgroup || taskset -ap 1 $pid >&- 2>&- || true; done")?;
    let stranger = bed.daemon("stranger", &["taskset", "-c", "1", "sleep", "700"])?;
    berth_integration::await_eq(|| bed.status(stranger.pid, "Name"), "sleep")?;
    assert_contains(&findings(&bed, "warn")?, &format!("sleep ({})", stranger.pid));
    assert_eq!(findings(&bed, "fail")?, "");
    Ok(())
}

#[test]
fn what_has_strayed_is_found_and_repaired() -> Result<()> {
    let bed = Bed::new()?;
    let db = bed.launch("db", &reserving(&bed, IDLE)?)?;
    let shim = bed.shims()[0].pid;
    let web = bed.launch("web", &bed.spec(IDLE)?)?;
    bed.write(
        format!("{}/cpuset.cpus", bed.cgroup_dir("cpuset", &bed.cgroup_of("shared", "web"))),
        "0-1",
    )?;
    bed.sh(&format!("taskset -p 3 {shim}; echo '{{' >/run/berth/ledger/pooled/gone.json"))?;
    let failures = findings(&bed, "fail")?;
    for part in [
        "default/web has CPUs 0-1 instead of 0",
        &format!("shim {shim} can run on the reserved CPUs 1"),
        "gone.json\" blocks",
    ] {
        assert_contains(&failures, part);
    }
    assert_eq!(bed.mask(web.pid)?, "0-1");
    bed.berth("doctor --repair")?.ok()?;
    assert_eq!([bed.mask(web.pid)?, bed.mask(shim)?, bed.mask(db.pid)?], ["0", "0", "1"]);

    // An owner dies while its shim cannot see it.
    bed.kill("STOP", shim)?;
    assert_contains(&findings(&bed, "warn")?, "no answer for default/db");
    bed.kill("KILL", db.pid)?;
    berth_integration::await_eq(|| Ok(bed.status(db.pid, "State")?.remove(0)), 'Z')?;
    assert_contains(&findings(&bed, "fail")?, "default/db has ended, and still holds 1");
    bed.berth("doctor --repair")?.ok()?;
    assert_eq!(bed.mask(web.pid)?, "0-1");
    bed.kill("CONT", shim).and_then(|()| await_death(&bed, db.pid))?;
    db.wait().and(db.delete()).and(web.remove()).and(bed.assert_clean())
}

#[test]
fn a_process_that_was_taken_out_of_its_cpuset_is_found() -> Result<()> {
    let bed = Bed::with(Options { systemd: false, ..Options::default() })?;
    let task = bed.launch("db", &reserving(&bed, "sleep 700 & wait")?)?;
    berth_integration::await_eq(|| Ok(crate::count_of(&bed, "sleep 700")), 1)?;
    let outside = bed.cgroup_dir("cpuset", if bed.is_cgroup_v2() { "/daemons" } else { "" });
    bed.sh(&format!("echo {} >{outside}/cgroup.procs", task.pid))?;
    assert_contains(
        &findings(&bed, "fail")?,
        &format!("can leave CPUs 1, in process {}", task.pid),
    );
    Ok(())
}

#[test]
fn bad_settings_a_missing_shim_and_a_deaf_handler_fail() -> Result<()> {
    let bed = Bed::with(Options {
        containerd: "containerd-1.6",
        wrapper: &["sh", "-c", r#"PATH=${PATH#*:} exec "$@""#, "sh"],
        ..Options::default()
    })?;
    bed.set_settings("share_sytem = true")?;
    bed.sh(r#"sed -i 's|, "berth.\*/\*"||' /run/containerd.toml"#)?;
    let failures = findings(&bed, "fail")?;
    for part in [
        "share_sytem",
        "would not find containerd-shim-berth-v2",
        "drops annotations",
        "1.6 ignores runtime_path",
    ] {
        assert_contains(&failures, part);
    }
    Ok(())
}

#[test]
fn containerd_is_asked_for_what_it_has_loaded() -> Result<()> {
    const SET_UP: &str = "setup containerd --file /run/containerd.toml";
    for containerd in berth_integration::CONTAINERDS {
        let bed = Bed::with(Options { containerd, cri: true, ..Options::default() })?;
        let restart = || bed.stop_containerd("TERM").and_then(|()| bed.start_containerd());
        bed.sh("sed -i '/containerd.runtimes.berth/,$d' /run/containerd.toml")
            .and_then(|_| restart())?;
        let not_default =
            "kubernetes: CRI's default handler is \"runc\", whose pods stay on reserved CPUs\n";
        let stale =
            "kubernetes: containerd has not loaded what \"/run/containerd.toml\" says of berth\n";
        let await_warnings =
            |text: &str| berth_integration::await_eq(|| findings(&bed, "warn"), text);
        await_warnings(not_default)?;

        bed.berth(&format!("{SET_UP} --write --default"))?.ok()?;
        assert_eq!(findings(&bed, "warn")?, format!("{stale}{not_default}"));
        assert!(!findings(&bed, "ok")?.contains("kubernetes"));
        restart().and_then(|()| await_warnings(""))?;
        assert_contains(&findings(&bed, "ok")?, "passes berth's annotations");

        bed.berth(&format!("{SET_UP} --remove"))?.ok()?;
        assert_eq!(findings(&bed, "warn")?, stale);
        bed.sh("echo '[' >>/run/containerd.toml")?;
        assert_contains(&findings(&bed, "warn")?, "would not start again");
    }
    Ok(())
}

#[test]
fn a_handler_with_another_cgroup_driver_than_the_default_gets_a_warning() -> Result<()> {
    let bed = Bed::new()?;
    bed.sh(&format!("echo 'options.SystemdCgroup = {}' >>/run/containerd.toml", !bed.systemd))?;
    assert_contains(&findings(&bed, "warn")?, "differ in SystemdCgroup");
    Ok(())
}
