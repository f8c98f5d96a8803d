//! The container's root filesystem, and malicious images that try to reach the host during its
//! setup.

use anyhow::Result;
use berth_integration::{BERTH, ROOTFS, Status, TestEnv};
use serde_json::{Value, json};

use crate::{IDLE, assert_contains, bind, push};

/// A spec on a copy of the busybox root, which `script` has changed from within.
fn on_changed_root(env: &TestEnv, script: &str, run: &str) -> Result<Value> {
    env.sh(&format!(
        "rm -rf /var/lib/changed; cp -a {ROOTFS} /var/lib/changed; cd /var/lib/changed; {script}"
    ))?;
    let mut spec = env.spec(run)?;
    spec["root"]["path"] = "/var/lib/changed".into();
    Ok(spec)
}

#[test]
fn later_mounts_cross_a_volume_only_in_the_directions_asked_for() -> Result<()> {
    let env = TestEnv::native()?;
    for (root, volume, inward, outward) in [
        ("", "rprivate", false, false),
        ("rslave", "rslave", true, false),
        ("rshared", "rshared", true, true),
    ] {
        let dir = format!("/run/{volume}");
        env.sh(&format!("mkdir -p {dir}/in {dir}/out"))?;
        let mut spec = env.spec(IDLE)?;
        spec["linux"]["rootfsPropagation"] = root.into();
        spec["linux"]["seccomp"] = Value::Null;
        for set in ["bounding", "effective", "permitted"] {
            push(&mut spec["process"]["capabilities"][set], "CAP_SYS_ADMIN".into());
        }
        push(&mut spec["mounts"], bind(&dir, "/volume", &["rbind", volume]));
        let task = env.launch("c", &spec)?;
        env.sh(&format!("mount -t tmpfs from-host {dir}/in"))?;
        let inside = task.exec("mount -t tmpfs from-container /volume/out; cat /proc/mounts")?;
        let outside = env.read("/proc/1/mounts")?;
        assert_eq!(
            (inside.contains("from-host /volume"), outside.contains("from-container")),
            (inward, outward)
        );
        task.remove()?;
    }
    env.assert_clean()
}

#[test]
fn a_container_cannot_rewrite_its_cpuset_or_read_what_is_masked() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = crate::reserving(&env, IDLE)?;
    push(
        &mut spec["mounts"],
        json!({"type": "cgroup", "destination": "/sys/fs/cgroup", "options": ["ro"]}),
    );
    push(&mut spec["linux"]["namespaces"], json!({"type": "cgroup"}));
    for path in ["/etc/group", "/root"] {
        push(&mut spec["linux"]["maskedPaths"], path.into());
    }
    let task = env.launch("c", &spec)?;
    let cpus = format!("{}/cpuset.cpus", env.cgroup_dir("cpuset", ""));
    assert_eq!(task.exec(&format!("cat {cpus} /etc/group"))?, "1");
    for file in [&*cpus, "/root/file", "/proc/sys/net/ipv4/ip_forward"] {
        assert_contains(
            &task.exec_process(&task.process(&format!("echo 0 >{file}")))?.stdout,
            "Read-only file system",
        );
    }
    Ok(())
}

#[test]
fn links_in_the_image_lead_nowhere_outside_it() -> Result<()> {
    let env = TestEnv::native()?;
    env.sh("mkdir /var/lib/host; echo kept >/var/lib/host/ptmx; echo given >/run/tmp/file")?;
    let links = "rmdir dev; ln -s /var/lib/host dev; ln -s ../../../../../var/lib/host up; ln -s /var/lib/host/new etc/resolv.conf";
    let mut spec = on_changed_root(&env, links, "cat /up/a/b /etc/resolv.conf; pwd -P")?;
    spec["mounts"] = json!([
        spec["mounts"][0],
        bind("/run/tmp/file", "/up/a/b", &["bind"]),
        bind("/run/tmp/file", "/etc/resolv.conf", &["bind"])
    ]);
    spec["process"]["cwd"] = "/up/cwd".into();
    assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "given\ngiven\n/var/lib/host/cwd");
    assert_eq!(env.sh("cd /var/lib/host; ls; cat ptmx")?, "ptmx\nkept");
    Ok(())
}

#[test]
fn what_could_stand_in_for_proc_or_the_null_device_is_refused() -> Result<()> {
    let env = TestEnv::native()?;
    env.write("/run/tmp/file", "")?;
    let refusal = |spec: &Value| Status::of(env.create("c", spec)).map(|status| status.message);

    assert_contains(
        &refusal(&on_changed_root(&env, "rmdir proc; ln -s tmp proc", "true")?)?,
        "not through a link",
    );

    let mut spec = on_changed_root(&env, "ln -s /proc/sys/kernel/core_pattern innocent", "true")?;
    push(&mut spec["mounts"], bind("/run/tmp/file", "/innocent", &["bind"]));
    assert_contains(&refusal(&spec)?, "inside /proc");

    let mut spec = on_changed_root(&env, "ln -s /proc/sys/kernel/core_pattern dev/null", "true")?;
    spec["mounts"] = json!([spec["mounts"][0]]);
    assert_contains(&refusal(&spec)?, "not the null device");
    env.assert_clean()
}

#[test]
fn no_descriptor_of_the_runtime_can_be_a_working_directory() -> Result<()> {
    let env = TestEnv::native()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    for fd in 3..30 {
        let mut spec = env.spec("true")?;
        spec["process"]["cwd"] = format!("/proc/self/fd/{fd}").into();
        assert_contains(&Status::of(env.create("init", &spec))?.message, "working directory");
        assert_contains(
            &Status::of(task.exec_process(&spec["process"]))?.message,
            "working directory",
        );
    }
    Ok(())
}

#[test]
fn an_image_of_a_hundred_layers_is_mounted() -> Result<()> {
    let env = TestEnv::new()?;
    let build = format!(
        r#"mkdir /run/tmp/deep; cd /run/tmp/deep; tar -C {ROOTFS} -cf 0.tar .
        for n in $(seq 99); do touch layer$n; tar -cf $n.tar --remove-files layer$n; done
        ids=$(for n in $(seq 0 99); do printf '"sha256:%.64s",' "$(sha256sum <$n.tar)"; done)
        echo "{{\"os\":\"linux\",\"architecture\":\"$(dpkg --print-architecture)\",\"rootfs\":{{\"type\":\"layers\",\"diff_ids\":[${{ids%,}}]}}}}" >config.json
        echo "[{{\"Config\":\"config.json\",\"RepoTags\":[\"berth.test/deep:1\"],\"Layers\":[$(seq -s, -f '"%g.tar"' 0 99)]}}]" >manifest.json
        tar -cf ../deep.tar *; ctr image import ../deep.tar"#
    );
    env.sh(&build)?;
    let run = format!("run --rm --runtime {BERTH} berth.test/deep:1 c /bin/sh -c");
    assert_eq!(env.ctr(&run, &["set -- /layer*; echo $#"])?.ok()?, "99");
    env.assert_clean()
}

#[test]
fn the_native_snapshotters_bind_mount_is_mounted() -> Result<()> {
    let env = TestEnv::new()?;
    env.import_image("default")?;
    let run = format!(
        "run --rm --snapshotter native --runtime {BERTH} {} c sh -c",
        berth_integration::IMAGE
    );
    assert_eq!(env.ctr(&run, &["echo written >/file; cat /file"])?.ok()?, "written");
    env.assert_clean()
}

#[test]
fn a_bind_that_names_any_flag_loses_those_of_the_hosts_mount_that_it_does_not_name() -> Result<()> {
    let env = TestEnv::new()?;
    env.sh("mkdir /run/volume; mount -t tmpfs -o nosymfollow,noexec,noatime tmpfs /run/volume")?;
    for (options, expected) in [
        (&["rbind"][..], "rw,noexec,noatime,nosymfollow"),
        (&["rbind", "rw"], "rw,noatime"),
        (&["rbind", "sync"], "rw,noatime"),
        (&["rbind", "nodiratime"], "rw,nodiratime,relatime"),
    ] {
        let mut spec = env.spec(r#"awk '$5 == "/a" {print $6}' /proc/self/mountinfo"#)?;
        push(&mut spec["mounts"], bind("/run/volume", "/a", options));
        assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, expected, "{options:?}");
    }
    Ok(())
}

#[test]
fn a_source_or_an_option_may_be_longer_than_255_bytes() -> Result<()> {
    let env = TestEnv::new()?;
    let layers = ["a", "b"].map(|name| format!("/run/{}", name.repeat(200)));
    layers.iter().try_for_each(|layer| env.write(format!("{layer}/{}", &layer[5..6]), ""))?;
    let mut spec = env.spec(r#"ls /layers; awk '$2 == "/a" {print length($1)}' /proc/mounts"#)?;
    let lowerdir = format!("lowerdir={}", layers.join(":"));
    for mount in [
        json!({"type": "tmpfs", "source": "x".repeat(301), "destination": "/a"}),
        json!({"type": "overlay", "source": "overlay", "destination": "/layers", "options": [lowerdir]}),
    ] {
        push(&mut spec["mounts"], mount);
    }
    assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "a\nb\n301");
    Ok(())
}

#[test]
fn the_root_among_the_read_only_paths_is_read_only_to_init() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec("touch /file 2>&1 | grep -o Read-only")?;
    push(&mut spec["linux"]["readonlyPaths"], "/".into());
    assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "Read-only");
    Ok(())
}
