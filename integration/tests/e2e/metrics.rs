//! `berth stats` and `berth metrics`.

use anyhow::{Context, Result, ensure};
use berth_integration::{
    BERTH, Io, Options, Pod, RUNC_PROGRAM, SETTINGS, TestEnv, await_eq, eventually,
};
use serde_json::json;

use crate::{IDLE, MIB, annotated, assert_contains, await_file, cgroup_file, fifo, limited, push};

#[test]
fn execs_are_counted_with_their_cost_and_apart_from_the_application() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &limited(&env, IDLE, 200)?)?;
    let statistics = || Ok::<_, anyhow::Error>(env.berth_json("stats")?[0].take());
    let before = statistics()?;
    assert_eq!(json!([before["execs_total"], before["exec_memory_peak_bytes"]]), json!([0, null]));

    task.exec("dd if=/dev/zero of=/dev/null bs=48M count=1; true")?;
    // The kernel ends it after a second of CPU time, which on a busy host it counts only roughly.
    assert_ne!(task.exec_process(&task.process("ulimit -t 1; while :; do :; done"))?.status, 0);
    let mut missing = task.process("");
    missing["args"] = json!(["/missing"]);
    assert!(task.exec_process(&missing).is_err());
    let after = statistics()?;
    let number = |name: &str| after[name].as_f64().with_context(|| format!("{name} is absent"));
    assert_eq!([number("execs_total")?, number("exec_failures_total")?], [3.0, 2.0]);
    assert!(
        (48 * MIB..64 * MIB).contains(&(number("exec_memory_peak_bytes")? as u64)),
        "{after:#}"
    );
    assert!(
        (0.5..number("cpu_seconds_total")? + 0.5).contains(&number("exec_cpu_seconds_total")?),
        "{after:#}"
    );
    let peak = if env.is_cgroup_v2() { "memory.peak" } else { "memory.max_usage_in_bytes" };
    assert_eq!(after["memory_peak_bytes"].to_string(), cgroup_file(&env, "shared", "c", peak)?);
    assert_eq!(after["memory_limit_bytes"], 200 * MIB);

    task.add_exec("busy", &task.process("while :; do :; done"), Io::default())?.start()?;
    eventually(|| {
        let shares = env.berth("stats --interval 0.5 | awk 'NR == 2 {print $3, $4}'")?.ok()?;
        let shares = Vec::from_iter(shares.split(' ').flat_map(str::parse::<f64>));
        ensure!(matches!(shares[..], [app, execs] if execs > 5.0 * app), "{shares:?}");
        Ok(())
    })
}

#[test]
fn output_is_counted_as_it_is_read_spooled_and_dropped() -> Result<()> {
    let env = TestEnv::new()?;
    env.set_settings("[logs]\nspool = '128k'")?;
    let script = format!("head -c 3000000 /dev/zero; touch /tmp/ready; {IDLE}");
    let spec = annotated(&env, &script, &[("berth.log-full", "drop")])?;
    let task =
        env.create_with(BERTH, "c", &spec, Io { stdout: fifo(&env, "out")?, ..Io::default() })?;
    task.start().and_then(|pid| await_file(&env, pid, "/tmp/ready"))?;
    await_eq(|| Ok(env.berth_json("stats")?[0]["stdout_bytes_total"].take()), 3_000_000)?;
    let statistics = env.berth_json("stats")?[0].take();
    let in_fifo = rustix::io::ioctl_fionread(crate::reader(&env, "/run/tmp/out")?.0)?;
    let [dropped, spooled] = ["output_dropped_bytes_total", "output_spooled_bytes"]
        .map(|it| statistics[it].as_u64().unwrap_or(0));
    assert!(
        dropped > 0 && spooled > 0 && dropped + spooled + in_fifo == 3_000_000,
        "{statistics:#} {in_fifo}"
    );
    assert!(statistics["stderr_bytes_total"].is_null());
    Ok(())
}

#[test]
fn metrics_pass_promtool_name_their_owners_and_leave_out_what_was_not_measured() -> Result<()> {
    let env = TestEnv::with(Options {
        programs: &[RUNC_PROGRAM, "promtool"],
        cri: true,
        ..Options::default()
    })?;
    env.import_image("k8s.io")?;
    let app = Pod::run(&env, "berth", "web", &[])?.start("app", 0, IDLE)?;
    app.probe("true", 60)?;
    let mut spec = limited(&env, IDLE, 32)?;
    push(&mut spec["process"]["env"], "NOMAD_TASK_NAME=a\"} 1\n\\".into());
    env.launch("c", &spec)?;

    let _server = env.daemon("metrics", &["berth", "metrics", "--listen", "9750"])?;
    let get = |request: &str| {
        env.sh(&format!(
            "exec 3<>/dev/tcp/127.0.0.1/9750; printf '{request}\\r\\n\\r\\n' >&3; cat <&3"
        ))
    };
    eventually(|| get("GET / HTTP/1.1"))?;
    let _idle_client =
        env.daemon("idle", &["bash", "-c", "exec sleep 600 3<>/dev/tcp/127.0.0.1/9750"])?;
    for (request, status) in
        [("GET /x HTTP/1.1", "404"), ("nonsense", "400"), ("PUT /metrics HTTP/1.1", "501")]
    {
        assert_contains(&get(request)?, &format!("HTTP/1.1 {status}"));
    }
    // Bytes that follow a request must not reset the connection.
    assert_contains(&get("PUT /metrics HTTP/1.1\\r\\n\\r\\n%100000s")?, "HTTP/1.1 501");
    let answer = get("GET /metrics?x=1 HTTP/1.1\\r\\nHost: a")?;
    let (_, text) = answer.split_once("\r\n\r\n").context("no body")?;
    env.write("/run/tmp/served", format!("{text}\n"))?;
    env.sh("promtool check metrics </run/tmp/served; berth metrics | promtool check metrics")?;

    let pod = format!(
        r#"{{id="{}",namespace="k8s.io",name="test/web/app",pod="web",pod_namespace="test",container="app"}}"#,
        app.id
    );
    assert_contains(text, &format!("\nberth_execs_total{pod} 1\n"));
    assert_contains(
        text,
        r#"berth_memory_limit_bytes{id="c",namespace="default",task="a\"} 1\n\\"} 33554432"#,
    );
    let samples = |text: &str, name| {
        text.lines().filter(|line| line.starts_with(&format!("berth_{name}{{"))).count()
    };
    let names = ["memory_bytes", "execs_total", "memory_limit_bytes", "exec_memory_peak_bytes"];
    assert_eq!(names.map(|name| samples(text, name)), [3, 3, 1, 1]);

    // If a shim does not answer, only its own counters are missing.
    env.kill("STOP", env.status(app.pid()?, "PPid")?.parse()?)?;
    let text = env.berth("metrics")?.ok()?;
    assert_eq!(names.map(|name| samples(&text, name)), [3, 1, 1, 0]);
    Ok(())
}

#[test]
fn a_scrape_is_answered_beside_idle_clients_other_scrapers_and_a_stopped_shim() -> Result<()> {
    let env = TestEnv::new()?;
    let stopped = env.launch("stopped", &env.spec(IDLE)?)?;
    env.launch("web", &env.spec(IDLE)?)?;
    let _server = env.daemon("metrics", &["berth", "metrics", "--listen", "9750"])?;
    let scrape =
        r"(exec 3<>/dev/tcp/127.0.0.1/9750; printf 'GET /metrics HTTP/1.1\r\n\r\n' >&3; cat <&3)";
    eventually(|| env.sh(scrape))?;
    env.kill("STOP", env.status(stopped.pid, "PPid")?.parse()?)?;
    // More than the server has threads for.
    let idle = "for _ in $(seq 300); do exec {fd}<>/dev/tcp/127.0.0.1/9750; done; touch /run/idle; exec sleep 600";
    let _idle_clients = env.daemon("idle", &["bash", "-c", idle])?;
    eventually(|| env.read("/run/idle"))?;
    let script =
        format!("for n in $(seq 6); do {scrape} >/run/page$n & done; wait; cat /run/page?");
    let pages = crate::within(4, || env.sh(&script))?;
    assert_eq!(pages.matches(r#"berth_execs_total{id="web""#).count(), 6);
    Ok(())
}

#[test]
fn a_server_on_every_address_follows_the_settings_and_counts_what_the_pool_needs() -> Result<()> {
    let env = TestEnv::new()?;
    env.launch("web", &env.spec(IDLE)?)?;
    let _server =
        env.daemon("metrics", &["berth", "--config", SETTINGS, "metrics", "--listen", ":9750"])?;
    let reservable = |host: &str| {
        let get =
            format!(r"exec 3<>/dev/tcp/{host}/9750; printf 'GET /metrics HTTP/1.1\r\n\r\n' >&3");
        eventually(|| env.sh(&format!("{get}; sed -n 's/^berth_node_reservable_cpus //p' <&3")))
    };
    assert_eq!(reservable("127.0.0.1")?, "1");
    env.set_settings("share_system = false")?;
    assert_eq!(reservable("::1")?, "0");
    Ok(())
}
