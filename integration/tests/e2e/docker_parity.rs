//! What Docker's users see is the same under berth as under runc.

use anyhow::Result;
use berth_integration::{DOCKERS, Docker, IMAGE, eventually};
use serde_json::json;

use crate::{MIB, assert_contains};

#[test]
fn a_read_only_volume_is_recursively_read_only_unless_the_user_asks_otherwise() -> Result<()> {
    for versions in DOCKERS {
        let env = Docker::start(versions)?;
        env.sh("mkdir -p /run/volume/sub; mount -t tmpfs tmpfs /run/volume/sub")?;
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
                assert_eq!(env.docker(&run, &[script])?.ok()?, expected, "{run}");
            }
        }
    }
    Ok(())
}

#[test]
fn an_update_of_memory_or_of_swap_alone_keeps_the_other() -> Result<()> {
    let env = Docker::start(DOCKERS[1])?;
    env.docker(
        &format!("run -d --name app --runtime berth -m 100m --memory-swap 200m {IMAGE}"),
        &[],
    )?
    .ok()?;
    let dir = env.cgroup_dir("memory", &env.cgroups(env.pid("app")?)?[0]);
    let number = |file| anyhow::Ok(env.read(format!("{dir}/{file}"))?.trim().parse::<u64>()? / MIB);
    for (change, swap) in [("-m 150m", 50), ("--memory-swap 300m", 150), ("-m 120m", 180)] {
        env.docker(&format!("update {change} app"), &[])?.ok()?;
        let found = match env.is_cgroup_v2() {
            true => number("memory.swap.max")?,
            false => number("memory.memsw.limit_in_bytes")? - number("memory.limit_in_bytes")?,
        };
        assert_eq!(found, swap, "{change}");
    }
    Ok(())
}

#[test]
fn a_containers_cgroup_has_the_name_that_docker_gave_it_and_an_execs_child_keeps_running()
-> Result<()> {
    let env = Docker::start(DOCKERS[1])?;
    let mut leaves = Vec::new();
    for runtime in ["berth", "runc"] {
        let id = env.docker(&format!("run -d --runtime {runtime} {IMAGE}"), &[])?.ok()?;
        let cgroup = env.cgroups(env.pid(&id)?)?.remove(0);
        leaves.push(cgroup.rsplit('/').next().unwrap_or_default().replace(&id, "ID"));
        env.docker("exec", &[&id, "sh", "-c", "(sleep 1; echo a; touch /done) &"])?.ok()?;
        eventually(|| env.docker("exec", &[&id, "ls", "/done"])?.ok())?;
    }
    assert_eq!(leaves[0], leaves[1]);
    Ok(())
}

#[test]
fn a_cdi_device_gets_its_device_file_variable_mount_and_hooks() -> Result<()> {
    let env = Docker::start(DOCKERS[1])?;
    // Like NVIDIA's hooks, the first hook finds the root filesystem through the state, and writes
    // to it.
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
    env.write("/run/driver", "driver\n")?;
    env.write("/run/cdi/device.json", cdi.to_string())?;
    env.reconfigure(&[("features", json!({"cdi": true})), ("cdi-spec-dirs", json!(["/run/cdi"]))])?;
    let script = "echo $DEVICE; cat /opt/driver; head -c 3 /dev/accelerator | wc -c";
    for runtime in ["berth", "runc"] {
        let run =
            format!("run --rm --runtime {runtime} --device berth.test/device=one {IMAGE} sh -c");
        assert_contains(&env.docker(&run, &[script])?.ok()?, "one\ndriver\n3");
    }
    berth_integration::await_eq(|| env.read("/run/released"), "released\nreleased\n")
}
