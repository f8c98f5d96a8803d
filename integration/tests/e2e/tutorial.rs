//! The commands of `docs/tutorial.md`, as they are written there.

use anyhow::{Context, Result};
use berth_integration::{
    DOCKERS, IMAGE, Options, RUNC_PROGRAM, SETTINGS, TestEnv, await_eq, eventually, examples_dir,
    require_guest,
};
use serde_json::json;

use crate::assert_contains;
use crate::quiet::host;

/// The guest has no compiler, and the programs are on `PATH` already.
const INSTALL: &str = "sudo make install\n";

/// The commands of each section.
fn sections(tutorial: &str) -> impl Iterator<Item = &str> {
    tutorial.split("```sh\n").skip(1).filter_map(|rest| Some(rest.split_once("```")?.0))
}

/// Gives the sandbox an `/etc` of its own, and a dockerd that its systemd runs.
fn start_docker(env: &TestEnv) -> Result<()> {
    env.sh(&format!(
        "mkdir /run/etc /run/etc-work
        mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc
        mount -t tmpfs tmpfs /etc/systemd
        mkdir /etc/berth; ln -s {SETTINGS} /etc/berth/config.toml; ln -s /etc/berth/config.d /run/config.d"
    ))?;
    let offline = json!({
        "containerd": "/run/containerd/containerd.sock",
        "bridge": "none",
        "iptables": false,
        "ip6tables": false,
        "userland-proxy": false,
    });
    env.write("/etc/docker/daemon.json", offline.to_string())?;
    let unit = format!(
        "[Unit]\nDefaultDependencies=no\n[Service]\nType=notify\nTimeoutSec=0\nKillMode=process\n\
        Environment=container=berth-sandbox PATH={}\nStandardOutput=append:/var/log/dockerd.log\n\
        ExecStart=/usr/bin/env dockerd\nExecReload=/bin/kill -HUP $MAINPID\n",
        env.sh("echo $PATH")?
    );
    env.write("/run/systemd/system/docker.service", unit)?;
    env.import_image("default")?;
    env.sh(&format!(
        "systemctl start docker; docker load -i /var/lib/busybox.tar; docker tag {IMAGE} busybox"
    ))
    .map(drop)
}

#[test]
#[ignore = "needs the guest: it moves the host's interrupts"]
fn it_leads_to_a_held_quiet_and_watched_service_and_back() -> Result<()> {
    require_guest()?;
    let (docker, containerd) = DOCKERS[1];
    let programs = &[docker, RUNC_PROGRAM];
    let options =
        Options { containerd, programs, systemd: true, cpus: "0-7", ..Options::default() };
    let env = TestEnv::with(options)?;
    env.allow_partitions("1-7").and_then(|()| start_docker(&env))?;
    // `guest.sh` puts it there.
    let tutorial = std::fs::read_to_string(examples_dir().with_file_name("tutorial.md"))?;
    let (mut sections, before) = (sections(&tutorial), host::affinities()?);
    let mut run_next = || {
        let commands = sections.next().context("the tutorial has too few sections")?;
        env.sh(&format!("sudo() {{ \"$@\"; }}\n{}", commands.trim_start_matches(INSTALL)))
    };
    let default_runtime = || env.sh("docker info -f {{.DefaultRuntime}}");
    let cpus_of = |name: &str| {
        env.mask(env.sh(&format!("docker inspect -f {{{{.State.Pid}}}} {name}"))?.parse()?)
    };

    run_next()?;
    await_eq(default_runtime, "berth")?;
    assert_contains(&run_next()?, "reserved");
    let cpu = cpus_of("web")?;
    let others = &"0-7".parse::<berth_config::CpuSet>()? - &cpu.parse()?;
    assert_eq!(cpus_of("batch")?, others.to_string());
    assert_contains(&run_next()?, &format!("{cpu} ="));
    assert_eq!(cpus_of("web")?, cpu);
    run_next()?;
    assert_eq!((cpus_of("web")?, host::reaching(&cpu)?), (cpu.clone(), Vec::new()));
    let watched = run_next()?;
    for shown in
        [&format!("CPU {cpu} of moby/"), "EXEC%", "held", r#"berth_node_cpus{use="reserved"} 1"#]
    {
        assert_contains(&watched, shown);
    }
    run_next()?;
    assert_eq!((eventually(default_runtime)?.as_str(), host::affinities()?), ("runc", before));
    assert_eq!(sections.next(), None);
    Ok(())
}
