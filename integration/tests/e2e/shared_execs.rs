//! `berth.exec-cpus=shared`.

use anyhow::Result;
use berth_integration::{BERTH, Code, Events, Io, Options, Status, TestEnv, await_eq};
use serde_json::{Value, json};

use crate::{
    IDLE, MASK, MEMORY_HOG, MIB, SIGKILL, annotated, assert_contains, count_of, findings, metric,
    push, with_user_namespace,
};

const KEY: (&str, &str) = ("berth.exec-cpus", "shared");

fn spec(env: &TestEnv, script: &str) -> Result<Value> {
    annotated(env, script, &[("berth.cores", "1"), KEY])
}

#[test]
fn an_exec_runs_in_the_pool_and_cannot_reach_the_reserved_cpu() -> Result<()> {
    let env = TestEnv::native()?;
    let plain = env.launch("plain", &annotated(&env, IDLE, &[KEY])?)?;
    assert_eq!(
        [plain.exec(MASK)?, env.cgroups(plain.pid)?.concat()],
        ["0-1".to_owned(), env.cgroup_of("shared", "plain")]
    );
    plain.remove()?;

    let mut in_namespaces = spec(&env, IDLE)?;
    with_user_namespace(&mut in_namespaces);
    push(&mut in_namespaces["linux"]["namespaces"], json!({"type": "cgroup"}));
    for spec in [spec(&env, IDLE)?, in_namespaces] {
        let db = env.launch("db", &spec)?;
        if env.systemd {
            env.sh("systemctl daemon-reload")?;
        }
        assert_eq!([env.mask(db.pid)?, db.exec(MASK)?], ["1", "0"]);
        assert_eq!(
            db.exec(&format!("taskset 3 {MASK}; taskset 2 true 2>&- || echo refused"))?,
            "0\nrefused"
        );
        let listed = env.berth_json("ps")?;
        assert_eq!((listed.as_array().map(Vec::len), &listed[0]["cpus"]), (Some(1), &json!("1")));
        db.add_exec("stays", &db.process(IDLE), Io::default())?.start()?;
        assert_eq!(findings(&env, "fail")?, "");
        db.remove().and(env.assert_clean())?;
    }
    Ok(())
}

#[test]
fn the_containers_limits_pause_kill_and_statistics_cover_it() -> Result<()> {
    let env = TestEnv::native()?;
    let mut spec = spec(&env, IDLE)?;
    spec["linux"]["resources"]["memory"] = json!({"limit": 32 * MIB, "swap": 32 * MIB});
    spec["linux"]["resources"]["pids"] = json!({"limit": 5});
    push(&mut spec["linux"]["namespaces"], json!({"type": "cgroup"}));
    push(
        &mut spec["mounts"],
        json!({"type": "cgroup", "source": "cgroup", "destination": "/sys/fs/cgroup", "options": ["ro"]}),
    );
    let (db, mut events) = (env.launch("db", &spec)?, Events::subscribe(&env)?);

    let show = match env.is_cgroup_v2() {
        true => "cd /sys/fs/cgroup; cat memory.max cpuset.cpus.effective",
        false => "cd /sys/fs/cgroup; cat memory/memory.limit_in_bytes cpuset/cpuset.cpus",
    };
    assert_eq!(db.exec(show)?, format!("{}\n1", 32 * MIB));
    assert_eq!(db.exec_process(&db.process(&format!("exec {MEMORY_HOG}")))?.status, 137);
    events.until("oom")?;
    db.update(&json!({"memory": {"limit": 128 * MIB, "swap": 128 * MIB}, "cpu": {"mems": "0"}}))?;
    assert_eq!(db.exec(&format!("{MEMORY_HOG} 2>&-; {show}"))?, format!("{}\n1", 128 * MIB));

    let busy = db.add_exec("busy", &db.process("while :; do :; done"), Io::default())?;
    let pid = busy.start()?;
    assert!(db.pids()?.contains(&pid));
    let used = || metric(&env, r#"berth_cpu_seconds_total{id="db",namespace="default"}"#);
    let before = used()?;
    await_eq(|| Ok(used()? > before + 0.3), true)?;
    assert_contains(
        &db.exec_process(&db.process("for i in 1 2 3 4; do sleep 700 >&- 2>&- & done"))?.stdout,
        "fork",
    );
    db.pause()?;
    assert!(!env.status(pid, "State")?.starts_with('R'));
    db.resume()?;
    db.kill_all(SIGKILL)?;
    assert_eq!([busy.wait()?, db.wait()?, count_of(&env, "sleep 700") as u32], [137, 137, 0]);
    db.delete().and(env.assert_clean())
}

#[test]
fn execs_follow_the_pool_through_a_resize_and_a_lost_ledger() -> Result<()> {
    let env = TestEnv::native()?;
    let db = env.launch("db", &spec(&env, IDLE)?)?;
    let exec = db.add_exec("stays", &db.process(IDLE), Io::default())?.start()?;
    let masks = || anyhow::Ok([env.mask(db.pid)?, env.mask(exec)?]);
    env.berth("resize db cores=0")?.ok()?;
    assert_eq!(masks()?, ["0-1", "0-1"]);
    env.sh("rm -r /run/berth/ledger")?;
    let other = env.launch("other", &spec(&env, IDLE)?)?;
    assert_eq!(masks()?, ["0", "0"]);
    other.remove()?;
    env.berth("resize db cores=1")?.ok()?;
    assert_eq!(masks()?, ["1", "0"]);
    env.sh("rm /run/berth/ledger/pooled/*")?;
    env.berth("doctor --repair")?.ok()?;
    assert_eq!(env.ledger("pooled").len(), 1);
    db.remove()?;

    let late = env.launch("late", &annotated(&env, IDLE, &[KEY])?)?;
    assert_contains(
        &env.berth("resize late cores=1")?.stderr,
        "needs a reservation from the start",
    );
    late.remove().and(env.assert_clean())
}

#[test]
fn it_is_refused_under_delegation() -> Result<()> {
    let env = TestEnv::with(Options { engine: "runc", ..Options::default() })?;
    let refusal = Status::of(env.run_spec(BERTH, &spec(&env, "true")?))?;
    assert_eq!(refusal.code, Code::INVALID_ARGUMENT);
    assert_contains(&refusal.message, "\"shared\" needs the native engine");
    env.assert_clean()
}
