//! Docker.

use anyhow::{Result, ensure};
use berth_integration::{BERTH, DOCKERS, Docker, IMAGE, eventually};

use crate::differential::{OBSERVE, assert_same};
use crate::{MASK, assert_contains};

pub fn each_docker(test: impl Fn(&Docker) -> Result<()>) -> Result<()> {
    DOCKERS.into_iter().try_for_each(|versions| {
        println!("{versions:?}");
        test(&Docker::start(versions)?)
    })
}

#[test]
fn docker_run_starts_on_the_reserved_cpu_with_the_neighbour_gone() -> Result<()> {
    each_docker(|env| {
        env.docker(&format!("run -d --name web --runtime {BERTH} {IMAGE}"), &[])?.ok()?;
        let db = env
            .docker(
                &format!(
                    "run -d --name db --runtime {BERTH} --annotation berth.cores=1 {IMAGE} sh -c"
                ),
                &[&format!("{MASK} & {MASK}; wait; exec sleep 600")],
            )?
            .ok()?;
        let mask = |name| env.docker("exec", &[name, "sh", "-c", MASK])?.ok();
        assert_eq!([mask("db")?, mask("web")?], ["1", "0"]);
        eventually(|| {
            ensure!(env.docker("logs db", &[])?.ok()? == "1\n1", "the log is not complete");
            Ok(())
        })?;
        let pid = env.pid("db")?;
        let cgroup =
            env.cgroup_of("reserved", &db).replace("test-", "docker-").replace("default--", "");
        assert_eq!(env.cgroups(pid)?, [cgroup]);
        assert_contains(&env.docker("stats --no-stream --format {{.PIDs}} db", &[])?.ok()?, "1");

        env.docker("rm -f db", &[])?.ok()?;
        assert_eq!(mask("web")?, "0-1");
        env.docker("rm -f web", &[])?.ok()?;
        env.assert_clean()
    })
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn docker_reports_the_same_exit_codes_as_with_runc() -> Result<()> {
    each_docker(|env| {
        env.write("/run/tmp/script", "#!/missing\n")?;
        env.sh("chmod 755 /run/tmp/script")?;
        let codes = |runtime: &str| {
            let volume = "-v /run/tmp/script:/script";
            env.docker(
                &format!("run -d --name {runtime}-c --runtime {runtime} {volume} {IMAGE}"),
                &[],
            )?
            .ok()?;
            let mut codes = Vec::new();
            for command in ["missing", "/missing", "/etc/passwd", "/etc", "/etc/passwd/x", "false"]
            {
                let run = env.docker(
                    &format!("run --rm --runtime {runtime} {volume} {IMAGE} {command}"),
                    &[],
                )?;
                let exec = env.docker(&format!("exec {runtime}-c {command}"), &[])?;
                codes.push((command, run.status, exec.status));
            }
            let unloadable =
                env.docker(&format!("run --rm --runtime {runtime} {volume} {IMAGE} /script"), &[])?;
            env.docker(&format!("rm -f {runtime}-c"), &[])?.ok()?;
            anyhow::Ok((codes, unloadable))
        };
        let berths = codes(BERTH)?;
        assert_eq!(berths, codes("runc")?);
        assert_eq!(
            berths.0[..4].iter().map(|(_, run, _)| *run).collect::<Vec<_>>(),
            [127, 127, 126, 126]
        );
        env.assert_clean()
    })
}

#[test]
fn docker_shows_why_a_request_was_refused_and_an_alias_brings_its_settings() -> Result<()> {
    each_docker(|env| {
        let result = env.docker(
            &format!("run --rm --runtime {BERTH} --annotation berth.core=1 {IMAGE} true"),
            &[],
        )?;
        assert_eq!(result.status, 125);
        assert_contains(&result.stderr, "the nearest valid key is berth.cores");

        env.write("/run/alias.toml", "[cgroups]\nshared_parent = '/aliased'")?;
        let id = env.docker(&format!("run -d --runtime berth-alias {IMAGE}"), &[])?.ok()?;
        let pid = env.docker("inspect -f {{.State.Pid}}", &[&id])?.ok()?.parse()?;
        assert!(env.cgroups(pid)?[0].starts_with("/aliased"));
        Ok(())
    })
}

#[test]
fn docker_learns_of_an_exit_that_happened_while_containerd_was_down() -> Result<()> {
    each_docker(|env| {
        let script = "trap 'echo during; exit 42' USR1; echo before; sleep 600 & wait";
        env.docker(&format!("run -d --name app --runtime {BERTH} {IMAGE} sh -c"), &[script])?
            .ok()?;
        let pid = env.pid("app")?;
        eventually(|| {
            ensure!(env.docker("logs app", &[])?.ok()? == "before", "the container is not ready");
            Ok(())
        })?;
        env.stop_containerd("KILL")?;
        env.kill("USR1", pid)?;
        env.start_containerd()?;
        assert_eq!(env.docker("wait app", &[])?.ok()?, "42");
        assert_eq!(env.docker("logs app", &[])?.ok()?, "before\nduring");
        Ok(())
    })
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn a_container_looks_the_same_from_inside_as_under_runc() -> Result<()> {
    each_docker(|env| {
        // The containers write there, so it must not be the host's.
        env.sh(
            "mkdir /run/dev; mount -t tmpfs tmpfs /run/dev; cd /dev; cp -a null zero tty /run/dev",
        )?;
        for flags in [
            "",
            "--user 1000:1000 --group-add 7",
            "--privileged",
            "--read-only --tmpfs /x",
            "--init -t",
            "--pid host --network host -v /run/dev:/dev --security-opt no-new-privileges",
        ] {
            let view = |runtime| {
                env.docker(
                    &format!("run --rm -h h {flags} --runtime {runtime} {IMAGE} sh -c"),
                    &[OBSERVE],
                )?
                .ok()
            };
            assert_same(&view(BERTH)?, &view("runc")?, flags);
        }
        Ok(())
    })
}
