//! A service manager inside a container, and containerd inside a user namespace.

use anyhow::{Context, Result};
use berth_integration::{BERTH, Io, Options, RUNC, TestEnv, await_eq, eventually};
use serde_json::json;

use crate::{IDLE, MASK, bind, push, reserving};

/// systemd's "power off now", which in a container is an exit.
const SIGRTMIN_14: u32 = 48;

#[test]
fn systemd_runs_as_init_and_its_services_follow_a_reservation() -> Result<()> {
    let env = TestEnv::new()?;
    env.write("/run/units/default.target", "[Unit]\nWants=app.service\n")?;
    let service = "[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=/bin/sleep 700\n";
    env.write("/run/units/app.service", service)?;
    let mut spec = env.spec("")?;
    spec["process"]["args"] = json!(["/usr/lib/systemd/systemd", "--log-target=null"]);
    push(&mut spec["process"]["env"], "container=test".into());
    push(&mut spec["linux"]["namespaces"], json!({"type": "cgroup"}));
    // The image has no systemd, so the host's is mounted in, without the host's units.
    for dir in ["/usr", "/lib", "/lib64"].into_iter().filter(|dir| env.path(dir).exists()) {
        push(&mut spec["mounts"], bind(dir, dir, &["rbind", "ro"]));
    }
    for dir in ["/usr/lib/systemd", "/lib/systemd"] {
        for name in ["system", "system-generators", "system-environment-generators"] {
            push(&mut spec["linux"]["maskedPaths"], format!("{dir}/{name}").into());
        }
    }
    for mount in [
        bind("/run/units", "/etc/systemd/system", &["bind", "ro"]),
        json!({"type": "tmpfs", "source": "tmpfs", "destination": "/run/lock"}),
        json!({"type": "cgroup", "source": "cgroup", "destination": "/sys/fs/cgroup", "options": ["rw"]}),
    ] {
        push(&mut spec["mounts"], mount);
    }
    let task = env.launch("c", &spec)?;
    await_eq(|| task.exec("/usr/bin/systemctl is-active app"), "active")?;
    let find = || env.processes().into_iter().find(|it| it.command == "/bin/sleep 700");
    let service = eventually(|| find().context("the service has not executed its program"))?.pid;
    let owner = env.launch("db", &reserving(&env, IDLE)?)?;
    assert_eq!([env.mask(task.pid)?, env.mask(service)?, task.exec(MASK)?], ["0"; 3]);
    owner.remove()?;
    assert_eq!(env.mask(service)?, "0-1");
    task.kill(SIGRTMIN_14)?;
    assert_eq!([task.wait()?, task.delete()?], [0, 0]);
    env.assert_clean()
}

#[test]
fn under_a_containerd_in_a_user_namespace_a_container_runs_on_its_cpus() -> Result<()> {
    let wrapper = &["unshare", "--map-root-user", "--mount", "--propagation=slave"];
    let env = TestEnv::with(Options { wrapper, systemd: false, ..Options::default() })?;
    let mut spec = reserving(&env, &format!("{MASK}; head -c 1 /dev/zero | wc -c; {IDLE}"))?;
    // Only root is mapped.
    for mount in spec["mounts"].as_array_mut().into_iter().flatten() {
        if let Some(options) = mount["options"].as_array_mut() {
            options.retain(|option| option != "gid=5");
        }
    }
    for (runtime, cpus) in [(RUNC, "0-1"), (BERTH, "1")] {
        let task = env.create_with(runtime, "c", &spec, Io::to_file())?;
        task.start()?;
        task.await_output(&format!("{cpus}\n1\n"))?;
        assert_eq!(task.exec(MASK)?, cpus);
        task.remove()?;
    }
    env.assert_clean()
}
