//! `berth-check`.

use anyhow::Result;
use berth_integration::{
    CommandOutput, DOCKERS, Docker, IMAGE, Io, Options, Status, Task, TestEnv, await_eq,
    eventually, require_guest,
};
use serde_json::{Value, json};

use crate::{IDLE, assert_contains, push, with_user_namespace};

/// Serves `/` and `/moved` on port 80. On port 81 it accepts, and says nothing.
pub const SERVER: &str = "mkdir -p /tmp/www/moved; echo hi >/tmp/www/index.html
    nc -ll -p 81 -e sleep 600 & exec httpd -f -h /tmp/www";

fn process(task: &Task<'_>, words: &str) -> Value {
    let mut process = task.process("");
    process["args"] = Vec::from_iter(words.split(' ')).into();
    process
}

fn check(task: &Task<'_>, words: &str) -> Result<CommandOutput> {
    task.exec_process(&process(task, &format!("berth-check {words}")))
}

#[test]
fn it_passes_or_fails_with_the_reason_and_an_images_own_comes_first() -> Result<()> {
    let env = TestEnv::native()?;
    let web = env.launch("web", &env.spec(SERVER)?)?;
    for url in ["http://localhost/", "http://127.0.0.1:80/moved", "tcp://localhost:81"] {
        assert_eq!(eventually(|| check(&web, url)?.ok())?, "");
    }
    for (words, reason) in [
        ("http://localhost/absent", "the server answered with status 404"),
        ("tcp://localhost:82", "connect to 127.0.0.1:82: connection refused"),
        ("http://localhost:81/ --timeout 200ms", "read the answer: timed out"),
        ("https://localhost/", "must begin with http:// or tcp://"),
    ] {
        let CommandOutput { status, stdout, .. } = check(&web, words)?;
        assert_eq!(status, 1);
        assert_contains(&stdout, reason);
    }
    web.exec("printf '#!/bin/sh\\necho own' >/bin/berth-check; chmod +x /bin/berth-check")?;
    assert_eq!(check(&web, "https://localhost/")?.ok()?, "own");

    let mut spec = env.spec("")?;
    spec["process"]["args"] = json!(["berth-check", "tcp://localhost:1"]);
    assert_contains(&Status::of(env.create("init", &spec))?.message, "executable file not found");
    Ok(())
}

/// Compares what the kernel shows of a check that waits with what it shows of `sleep`.
fn assert_confined_alike(env: &TestEnv, spec: &Value) -> Result<String> {
    let web = env.launch("web", spec)?;
    eventually(|| check(&web, "tcp://localhost:81")?.ok())?;
    let observe = |id, words: &str| {
        let mut process = process(&web, words);
        process["user"] = json!({"uid": 1000, "gid": 1000});
        let pid = web.add_exec(id, &process, Io::to_file())?.start()?;
        let command = || Ok(env.read(format!("/proc/{pid}/cmdline"))?.replace('\0', " "));
        await_eq(command, format!("{words} "))?;
        await_eq(|| Ok(env.status(pid, "State")?.remove(0)), 'S')?;
        let show =
            "grep -E '^(Umask|Uid|Gid|Groups|Cap|NoNewPrivs|Seccomp|Cpus_allowed|SigBlk)' status
            cat cgroup limits oom_score_adj mountinfo; cat attr/current 2>&- | tr -d '\\0' || true
            tr '\\0' ' ' <environ; readlink ns/* cwd root
            for fd in fd/*; do case $(readlink $fd) in socket:*) ;; *) echo $fd;; esac; done";
        anyhow::Ok((pid, env.sh(&format!("cd /proc/{pid}; {show}"))?))
    };
    let (pid, of_check) = observe("check", "berth-check http://localhost:81/ --timeout 1h")?;
    assert_eq!(of_check, observe("sleep", "sleep 600")?.1);
    assert_eq!(env.descriptors(pid), 4, "only its connection is added");
    // Not even the host's root can write to berth's program through it.
    assert_contains(
        &env.run(&["sh", "-c", &format!("chmod u+s /proc/{pid}/exe")])?.stderr,
        "Read-only",
    );
    web.remove().map(|()| of_check)
}

#[test]
fn it_is_confined_as_any_exec() -> Result<()> {
    let env = TestEnv::native()?;
    let mut spec = env.spec(SERVER)?;
    spec["process"]["noNewPrivileges"] = false.into();
    assert_contains(&assert_confined_alike(&env, &spec)?, "Seccomp:\t2");
    with_user_namespace(&mut spec);
    push(&mut spec["mounts"], json!({"type": "tmpfs", "source": "tmpfs", "destination": "/tmp"}));
    spec["process"]["noNewPrivileges"] = true.into();
    assert_confined_alike(&env, &spec).and(env.assert_clean())
}

#[test]
#[ignore = "needs the guest: loads a profile into the kernel"]
fn it_runs_under_the_apparmor_profile() -> Result<()> {
    let env = require_guest().and_then(|()| TestEnv::native())?;
    env.write(
        "/run/tmp/profile",
        "profile berth-test flags=(attach_disconnected) { file, capability, signal, network, }",
    )?;
    env.sh("apparmor_parser -r /run/tmp/profile")?;
    let mut spec = env.spec(SERVER)?;
    spec["process"]["apparmorProfile"] = "berth-test".into();
    assert_contains(&assert_confined_alike(&env, &spec)?, "berth-test (enforce)");
    Ok(())
}

#[test]
fn in_a_delegated_container_it_fails_and_says_why() -> Result<()> {
    let env = TestEnv::with(Options { engine: "runc", ..Options::default() })?;
    let web = env.launch("web", &env.spec(IDLE)?)?;
    assert_contains(
        &Status::of(check(&web, "tcp://localhost:1"))?.message,
        "berth-check needs the native engine",
    );
    Ok(())
}

#[test]
fn it_is_dockers_healthcheck_in_exec_form() -> Result<()> {
    let docker = Docker::start(DOCKERS[1])?;
    docker.write("/run/config.d/engine.toml", "engine = 'native'")?;
    let health =
        r#"HEALTHCHECK --interval=200ms --retries=1 CMD ["berth-check", "http://localhost/"]"#;
    docker.docker(&format!("create --name base {IMAGE}"), &[])?.ok()?;
    docker.docker("commit --change", &[health, "base", "checked"])?.ok()?;
    let run = "run -d --name web --runtime berth --annotation berth.cores=1 --annotation berth.exec-cpus=shared checked sh -c";
    docker.docker(run, &[SERVER])?.ok()?;
    await_eq(|| docker.inspect("web", "{{.State.Health.Status}}"), "healthy")?;
    docker.docker("exec web rm /tmp/www/index.html", &[])?.ok()?;
    await_eq(|| docker.inspect("web", "{{.State.Health.Status}}"), "unhealthy")?;
    assert_contains(&docker.inspect("web", "{{json .State.Health.Log}}")?, "status 404");
    Ok(())
}
