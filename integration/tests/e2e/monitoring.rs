//! The metrics of the host, and the unit and the rules that come with them.

use anyhow::Result;
use berth_integration::{Options, TestEnv, eventually, read_example, shim_binary};

use crate::{IDLE, assert_contains, metric, reserving};

#[test]
fn the_host_counts_its_cpus_its_refusals_and_what_a_reserved_cpu_does() -> Result<()> {
    let env = TestEnv::new()?;
    let cpus = |kind: &str| metric(&env, &format!(r#"berth_node_cpus{{use="{kind}"}}"#));
    let free = cpus("free")?;
    assert_eq!(
        [cpus("system")?, cpus("reserved")?, metric(&env, "berth_refusals_total")?],
        [1.0, 0.0, 0.0]
    );
    env.launch("db", &reserving(&env, "while :; do :; done")?)?;
    for _ in 0..2 {
        assert!(env.create("rival", &reserving(&env, IDLE)?).is_err());
    }
    assert_eq!(
        [cpus("free")?, cpus("reserved")?, metric(&env, "berth_refusals_total")?],
        [free - 1.0, 1.0, 2.0]
    );
    for name in ["interrupts_total", "busy_seconds_total"] {
        let read = || {
            metric(
                &env,
                &format!(r#"berth_node_cpu_{name}{{id="db",namespace="default",cpu="1"}}"#),
            )
        };
        let before = read()?;
        berth_integration::await_eq(|| Ok(read()? > before), true)?;
    }
    Ok(())
}

#[test]
fn the_rules_pass_their_promtool_tests() -> Result<()> {
    let env = TestEnv::with(Options { programs: &["promtool"], ..Options::default() })?;
    for name in ["monitoring/rules.yaml", "monitoring/rules.test.yaml"] {
        env.write(format!("/run/{name}"), read_example(name)?)?;
    }
    assert_contains(
        &env.sh("TMPDIR=/run promtool test rules /run/monitoring/rules.test.yaml")?,
        "SUCCESS",
    );
    Ok(())
}

#[test]
#[ignore = "needs systemd in the sandbox, which on cgroup v2 only the guest can have"]
fn the_metrics_unit_serves_the_shims_counters() -> Result<()> {
    let env = TestEnv::with(Options { systemd: true, ..Options::default() })?;
    env.launch("db", &reserving(&env, IDLE)?)?.exec("true")?;
    let unit = read_example("monitoring/berth-metrics.service")?;
    let unit = unit.replace(
        "ExecStart=berth",
        &format!("ExecStart={}", shim_binary()?.with_file_name("berth").display()),
    );
    // The sandbox's systemd has not booted a whole system.
    env.write(
        "/run/systemd/system/berth-metrics.service",
        unit.replace("[Unit]", "[Unit]\nDefaultDependencies=no"),
    )?;
    env.sh("systemctl daemon-reload; systemctl start berth-metrics")?;
    let scrape =
        r"exec 3<>/dev/tcp/127.0.0.1/9750; printf 'GET /metrics HTTP/1.1\r\n\r\n' >&3; cat <&3";
    assert_contains(
        &eventually(|| env.sh(scrape))?,
        r#"berth_execs_total{id="db",namespace="default"} 1"#,
    );
    Ok(())
}
