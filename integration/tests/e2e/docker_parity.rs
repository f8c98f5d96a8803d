//! What Docker's users see is the same under berth as under runc.

use anyhow::Result;
use berth_integration::{DOCKERS, Docker, IMAGE, eventually};
use serde_json::json;

use crate::{MIB, assert_contains};

#[test]
fn a_read_only_volume_is_so_below_too_unless_the_user_asks_otherwise() -> Result<()> {
    for versions in DOCKERS {
        let bed = Docker::start(versions)?;
        bed.sh("mkdir -p /run/volume/sub; mount -t tmpfs tmpfs /run/volume/sub")?;
        let script = "for at in /v /v/sub; do touch $at/file 2>&- && echo rw || echo ro; done";
        let mount = "--mount type=bind,src=/run/volume,dst=/v";
        for (volume, expected) in [
            ("-v /run/volume:/v:ro".to_owned(), "ro\nro"),
            (format!("{mount},ro"), "ro\nro"),
            (format!("{mount},ro,bind-recursive=writable"), "ro\nrw"),
            (mount.to_owned(), "rw\nrw"),
        ] {
            for runtime in ["berth", "runc"] {
                let run = format!("run --rm --runtime {runtime} {volume} {IMAGE} sh -c");
                assert_eq!(bed.docker(&run, &[script])?.ok()?, expected, "{run}");
            }
        }
    }
    Ok(())
}

#[test]
fn an_update_of_memory_or_of_swap_alone_keeps_the_other() -> Result<()> {
    let bed = Docker::start(DOCKERS[1])?;
    bed.docker(
        &format!("run -d --name app --runtime berth -m 100m --memory-swap 200m {IMAGE}"),
        &[],
    )?
    .ok()?;
    let dir = bed.cgroup_dir("memory", &bed.cgroups(bed.pid("app")?)?[0]);
    let number = |file| anyhow::Ok(bed.read(format!("{dir}/{file}"))?.trim().parse::<u64>()? / MIB);
    for (change, swap) in [("-m 150m", 50), ("--memory-swap 300m", 150), ("-m 120m", 180)] {
        bed.docker(&format!("update {change} app"), &[])?.ok()?;
        let found = match bed.is_cgroup_v2() {
            true => number("memory.swap.max")?,
            false => number("memory.memsw.limit_in_bytes")? - number("memory.limit_in_bytes")?,
        };
        assert_eq!(found, swap, "{change}");
    }
    Ok(())
}

#[test]
fn a_containers_cgroup_has_the_name_that_docker_gave_it_and_an_execs_child_runs_on() -> Result<()> {
    let bed = Docker::start(DOCKERS[1])?;
    let mut leaves = Vec::new();
    for runtime in ["berth", "runc"] {
        let id = bed.docker(&format!("run -d --runtime {runtime} {IMAGE}"), &[])?.ok()?;
        let cgroup = bed.cgroups(bed.pid(&id)?)?.remove(0);
        leaves.push(cgroup.rsplit('/').next().unwrap_or_default().replace(&id, "ID"));
        bed.docker("exec", &[&id, "sh", "-c", "(sleep 1; echo a; touch /done) &"])?.ok()?;
        eventually(|| bed.docker("exec", &[&id, "ls", "/done"])?.ok())?;
    }
    assert_eq!(leaves[0], leaves[1]);
    Ok(())
}

#[test]
fn a_cdi_device_brings_its_node_variable_mount_and_hooks() -> Result<()> {
    let bed = Docker::start(DOCKERS[1])?;
    // As NVIDIA's do, the first finds the root through the state, and writes into it.
    let link = r#"bundle=$(sed 's/.*"bundle":"\([^"]*\)".*/\1/')
        root=$(grep -o '"root":{"path":"[^"]*' $bundle/config.json | cut -d'"' -f6)
        ln -s driver.1 $root/opt/driver"#;
    let hook = |stage, script| json!({"hookName": stage, "path": "/bin/sh", "args": ["sh", "-c", script], "env": ["PATH=/bin:/usr/bin"]});
    let edits = json!({
        "env": ["DEVICE=one"],
        "deviceNodes": [{"path": "/dev/accelerator", "hostPath": "/dev/zero"}],
        "mounts": [{"hostPath": "/run/driver", "containerPath": "/opt/driver.1", "options": ["ro", "nosuid", "nodev", "bind"]}],
        "hooks": [hook("createContainer", link), hook("poststop", "echo released >>/run/released")],
    });
    let devices = json!([{"name": "one", "containerEdits": edits}]);
    let cdi = json!({"cdiVersion": "0.6.0", "kind": "berth.test/device", "devices": devices});
    bed.write("/run/driver", "driver\n")?;
    bed.write("/run/cdi/device.json", cdi.to_string())?;
    bed.reconfigure(&[("features", json!({"cdi": true})), ("cdi-spec-dirs", json!(["/run/cdi"]))])?;
    let script = "echo $DEVICE; cat /opt/driver; head -c 3 /dev/accelerator | wc -c";
    for runtime in ["berth", "runc"] {
        let run =
            format!("run --rm --runtime {runtime} --device berth.test/device=one {IMAGE} sh -c");
        assert_contains(&bed.docker(&run, &[script])?.ok()?, "one\ndriver\n3");
    }
    berth_integration::await_eq(|| bed.read("/run/released"), "released\nreleased\n")
}
