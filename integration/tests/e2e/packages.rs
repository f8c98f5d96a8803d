//! The packages, installed in the sandbox as on a host that has no checkout.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use berth_integration::{DOCKERS, Docker, IMAGE, Io, Options, TestEnv, await_eq, shim_binary};

use crate::{IDLE, MASK, assert_contains, await_file, count_of, on_signals, reserving};

const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging");
/// Starts containerd without the first directory of `PATH`, which is where berth was built.
const WITHOUT_CHECKOUT: &[&str] =
    &["sh", "-c", r#"PATH=${PATH#*:}:/usr/local/bin exec "$@""#, "sh"];

/// Puts the packages in `/run/dist`, and mounts a private overlay on `/usr`.
fn provide_packages(env: &TestEnv) -> Result<()> {
    let (shim, dist) = (shim_binary()?, tempfile::tempdir()?);
    let mut pack = Command::new(format!("{PACKAGING}/dist.sh"));
    let packed = pack.arg(shim.parent().context("no directory")?).arg(dist.path()).output()?;
    ensure!(packed.status.success(), "{}", String::from_utf8_lossy(&packed.stderr));
    env.sh(&format!(
        "cp -r {:?} /run/dist; cd /run/dist; sha256sum -c SHA256SUMS; mkdir /run/upper /run/work
        mount -t overlay -o lowerdir=/usr,upperdir=/run/upper,workdir=/run/work overlay /usr
        mkdir -p /var/lib/dpkg/{{info,updates}}; touch /var/lib/dpkg/status",
        dist.path()
    ))
    .map(drop)
}

#[test]
fn either_package_runs_containers_and_an_upgrade_disturbs_none() -> Result<()> {
    let env = TestEnv::with(Options { wrapper: WITHOUT_CHECKOUT, ..Options::default() })?;
    provide_packages(&env)?;
    assert!(env.create("early", &env.spec(IDLE)?).is_err());
    for (prefix, install, remove) in [
        ("/usr", "dpkg -i /run/dist/*.deb", "dpkg --force-all -r berth"),
        ("/usr/local", "tar -C /usr/local -xzf /run/dist/*.tar.gz", "rm /usr/local/bin/*berth*"),
    ] {
        // containerd caches a shim's path (`resolveRuntimePath`).
        env.stop_containerd("TERM").and_then(|()| env.start_containerd())?;
        env.sh(install)?;
        // Nothing else is in this root, so they need no library.
        for program in ["containerd-shim-berth-v2 -v", "berth --version", "berth-hook --version"] {
            env.sh(&format!("chroot {prefix}/bin /{program}"))?;
        }
        env.sh(&format!(
            "cd {prefix}/share; test -s man/man1/berth-ps.1.gz; . bash-completion/completions/berth
            test -s ../lib/systemd/system/berth-metrics.service; test -s doc/berth/config/examples/monitoring/dashboard.json"
        ))?;
        let web = env.launch("web", &env.spec(&on_signals("echo after", ""))?)?;
        let db = env.launch("db", &reserving(&env, IDLE)?)?;
        let exec = db.add_exec("e", &db.process("sleep 700"), Io::default())?;
        exec.start().and_then(|_| await_file(&env, web.pid, "/tmp/ready"))?;

        env.sh(install)?;
        let shim = std::fs::read_link(env.path(format!("/proc/{}/exe", env.shims()[0].pid)))?;
        assert_eq!(
            shim.to_string_lossy(),
            format!("{prefix}/bin/containerd-shim-berth-v2 (deleted)")
        );
        env.kill("USR1", web.pid).and_then(|()| web.await_output("after"))?;
        assert_eq!([db.exec(MASK)?, web.exec(MASK)?], ["1", "0"]);
        assert_eq!(count_of(&env, "sleep 700"), 1);
        env.sh(&format!("{prefix}/bin/berth doctor"))?;
        db.remove()?;
        let next = env.launch("next", &reserving(&env, IDLE)?)?;
        assert_eq!([next.exec(MASK)?, web.exec(MASK)?], ["1", "0"]);
        next.remove().and(web.remove()).and(env.assert_clean())?;
        env.sh(remove)?;
    }
    Ok(())
}

#[test]
fn removing_the_package_warns_of_each_file_that_still_names_berth() -> Result<()> {
    let env = TestEnv::with(Options { wrapper: WITHOUT_CHECKOUT, ..Options::default() })?;
    provide_packages(&env)?;
    env.sh("mkdir /run/etc /run/etc-work
        mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc
        rm -rf /etc/{containerd,containers,crio,docker,nomad.d}
        sed -i '/containerd.runtimes.berth/,$d' /run/containerd.toml")?;
    env.write("/etc/containerd/config.toml", "version = 3\nimports = ['/run/conf.d/*.toml']\n")?;
    let managers = ["containerd --file /run/conf.d/berth.toml", "docker", "nomad", "podman"];
    let install_and = |flag: &str| {
        let steps = managers.map(|manager| format!("/usr/bin/berth setup {manager} {flag}"));
        env.sh(&format!("dpkg -i /run/dist/*.deb; {}", steps.join("; ")))
    };
    install_and("--write")?;
    assert!(!env.sh("dpkg -i /run/dist/*.deb 2>&1")?.contains("still names berth"));
    let output = env.sh("dpkg --force-all -r berth 2>&1")?;
    for file in ["conf.d/berth.toml", "daemon.json", "berth.hcl", "berth-poststop.json"] {
        assert_contains(&output, &format!("{file}\" still names berth"));
    }
    install_and("--remove")?;
    let output = env.sh("dpkg --force-all -r berth 2>&1")?;
    assert!(!output.contains("still names berth"), "{output}");
    Ok(())
}

#[test]
fn the_installers_image_sets_a_node_up_and_restarts_containerd_once() -> Result<()> {
    let docker = Docker::start(DOCKERS[1])?;
    provide_packages(&docker)?;
    docker.sh(&format!(
        "DOCKER_BUILDKIT=0 {PACKAGING}/image.sh /run/dist --tag installer --build-arg BASE={IMAGE}"
    ))?;
    // The handler goes to the import, whose version counts.
    docker.write("/run/node/config.toml", "version = 2\nimports = ['import.toml']\n")?;
    docker.write("/run/node/import.toml", "version = 3\n")?;
    let install = |flags: &str, restart: &str| {
        let run =
            format!("run --rm --privileged {flags} -e CONTAINERD_CONFIG=/run/node/config.toml -e");
        anyhow::Ok(
            docker.docker(&run, &[&format!("CONTAINERD_RESTART={restart}"), "installer"])?.status,
        )
    };
    let restart = "echo restarted >>/run/node/log";
    assert_eq!([install("", restart)?, install("--pid host", "false")?], [1, 1]);
    assert_eq!([install("--pid host", restart)?, install("--pid host", restart)?], [0, 0]);
    await_eq(|| docker.read("/run/node/log"), "restarted\n")?;
    let shim = "/usr/local/bin/containerd-shim-berth-v2";
    docker.sh(&format!("grep -F {shim} /run/node/import.toml; {shim} -v")).map(drop)
}
