//! `berth.hold` and `berth release`.

use anyhow::Result;
use berth_integration::{Code, Events, Options, Pod, Status, TestEnv, await_eq};
use serde_json::{Value, json};

use crate::adoption::nomad_task;
use crate::{IDLE, MASK, annotated, assert_contains, findings, history, metric, reserving};

pub fn holding(env: &TestEnv, name: &str) -> Result<Value> {
    annotated(env, IDLE, &[("berth.cores", "1"), ("berth.hold", name)])
}

fn use_of_cpu(env: &TestEnv) -> Result<Value> {
    Ok(env.berth_json("cores 1")?[0]["use"].take())
}

#[test]
fn a_hold_keeps_its_cpu_from_all_but_the_pool_until_it_is_released() -> Result<()> {
    let env = TestEnv::new()?;
    let web = env.launch("web", &env.spec(IDLE)?)?;
    let db = env.launch("db", &holding(&env, "cache")?)?;
    assert_eq!(env.berth_json("ps db")?[0]["hold"], "cache");
    assert_contains(&env.berth("release cache")?.stderr, "is in use by default/db");

    // It outlives the shim and containerd.
    let mut events = Events::subscribe(&env)?;
    env.kill("KILL", env.status(db.pid, "PPid")?.parse()?)?;
    events.until("exit db").and_then(|_| env.purge("db"))?;
    env.stop_containerd("KILL")
        .and_then(|()| env.start_containerd())
        .and_then(|()| web.reconnect())?;
    assert_eq!((env.mask(web.pid)?, use_of_cpu(&env)?), ("0-1".into(), json!("held")));
    assert_eq!(metric(&env, r#"berth_node_cpus{use="held"}"#)?, 1.0);

    let mut pinned = env.spec(IDLE)?;
    pinned["linux"]["resources"]["cpu"]["cpus"] = "1".into();
    for refused in [
        env.create("rival", &reserving(&env, IDLE)?).map(drop),
        env.create("rival", &holding(&env, "other")?).map(drop),
        env.create("rival", &pinned).map(drop),
        web.update(&json!({"cpu": {"cpus": "1"}})),
    ] {
        let Status { code, message } = Status::of(refused)?;
        assert_eq!(code, Code::RESOURCE_EXHAUSTED);
        assert_contains(&message, "CPU 1 is held for cache until 20");
    }

    // CPUs that are held count towards this limit already.
    env.override_cores("max_reserved = 0")?;
    let next = env.launch("next", &holding(&env, "cache")?)?;
    assert_eq!([next.exec(MASK)?, env.mask(web.pid)?], ["1", "0"]);
    next.remove().and(env.override_cores(""))?;
    assert_contains(&env.berth("release cahce")?.stderr, "the idle ones are cache in default");
    env.berth("release cache")?.ok()?;
    env.launch("rival", &reserving(&env, IDLE)?)?.remove()?;
    let refused = "refused rival";
    assert_eq!(
        history(&env, "")?,
        [
            "reserved db 1",
            "held db 1",
            refused,
            refused,
            refused,
            "reserved next 1",
            "held next 1",
            "released next 1",
            "reserved rival 1",
            "released rival 1"
        ]
    );
    assert_eq!(env.ledger("holds"), [""; 0]);
    web.remove().and(env.assert_clean())
}

#[test]
fn a_hold_ends_on_time_with_no_process_left() -> Result<()> {
    let env = TestEnv::new()?;
    env.override_cores("hold_for = '2s'")?;
    env.launch("db", &holding(&env, "cache")?)?.remove().and(env.assert_clean())?;
    await_eq(|| use_of_cpu(&env), "free")?;
    let ended = ["reserved db 1", "held db 1", "released db 1"];
    assert_eq!(history(&env, "")?, ended);
    env.launch("rival", &reserving(&env, IDLE)?)?;
    assert_eq!(history(&env, "")?, [&ended[..], &["reserved rival 1"]].concat());
    Ok(())
}

#[test]
fn a_replacement_shares_the_cpu_with_its_predecessor_and_a_third_is_refused() -> Result<()> {
    let env = TestEnv::new()?;
    let (web, spec) = (env.launch("web", &env.spec(IDLE)?)?, holding(&env, "cache")?);
    let (old, new) = (env.launch("old", &spec)?, env.launch("new", &spec)?);
    assert_eq!([env.mask(old.pid)?, env.mask(new.pid)?, env.mask(web.pid)?], ["1", "1", "0"]);
    assert_contains(
        &Status::of(env.create("third", &spec))?.message,
        "one name is for one replica",
    );
    assert_eq!(env.berth_json("ps new")?[0]["shares_cpus_with"], json!(["old"]));
    assert_contains(&env.berth("ps")?.ok()?, "default/new shares its CPUs with default/old");
    assert_contains(&findings(&env, "warn")?, "have the hold cache, and share CPUs 1");
    assert_contains(&env.berth("resize new cores=0")?.stderr, "another running container has its");

    old.remove()?;
    assert_eq!([env.mask(new.pid)?, env.mask(web.pid)?], ["1", "0"]);
    new.remove()?;
    assert_eq!(use_of_cpu(&env)?, "held");
    Ok(())
}

#[test]
fn no_hold_is_left_by_a_failed_create_an_adoption_or_a_setting_of_zero() -> Result<()> {
    let env = TestEnv::new()?;
    let mut broken = holding(&env, "cache")?;
    broken["process"]["args"] = json!(["/missing"]);
    assert!(env.create("broken", &broken).is_err());
    assert_eq!(use_of_cpu(&env)?, "free");
    let alone = annotated(&env, IDLE, &[("berth.hold", "cache")])?;
    assert_contains(&Status::of(env.create("alone", &alone))?.message, "add berth.cores");

    env.launch("db", &holding(&env, "cache")?)?.remove()?;
    env.launch("task", &nomad_task(&env, "1")?)?.remove()?;
    assert_eq!(use_of_cpu(&env)?, "free");
    assert_contains(&env.berth("events")?.ok()?, "default/task has taken the CPUs of its hold");

    env.override_cores("hold_for = '0s'")?;
    env.launch("db", &holding(&env, "cache")?)?.remove()?;
    env.await_log("ignoring berth.hold of db")?;
    assert_eq!(use_of_cpu(&env)?, "free");
    Ok(())
}

#[test]
fn a_pods_hold_belongs_to_its_namespace_and_its_containers_name() -> Result<()> {
    let env = TestEnv::with(Options { cri: true, ..Options::default() })?;
    env.import_image("k8s.io")?;
    let annotations = [("berth.cores", "1"), ("berth.hold", "cache")];
    let first = Pod::run(&env, "berth", "first", &annotations)?;
    first.start("app", 1, IDLE).and(first.remove())?;

    let second = Pod::run(&env, "berth", "second", &annotations)?;
    assert_contains(&Status::of(second.start("other", 1, IDLE))?.message, "held for test/cache");
    assert_contains(&Status::of(env.create("db", &holding(&env, "cache")?))?.message, "test/cache");
    assert_eq!(second.start("app", 1, IDLE)?.probe(MASK, 30)?.ok()?, "1");
    assert_contains(&env.berth("resize test/second/app cores=0")?.stderr, "a pod's CPUs");
    second.remove()?;
    assert_eq!(env.berth("release cache")?.status, 1);
    env.berth("release test/cache")?.ok()?;
    assert_eq!(use_of_cpu(&env)?, "free");
    Ok(())
}

#[test]
fn an_init_containers_hold_does_not_keep_its_pod_from_starting() -> Result<()> {
    let env = TestEnv::with(Options { cri: true, ..Options::default() })?;
    env.import_image("k8s.io")?;
    let pod = Pod::run(&env, "berth", "db", &[("berth.cores", "1"), ("berth.hold", "db")])?;
    assert_eq!(pod.start("prepare", 1, "true")?.wait()?, 0);
    assert_eq!(use_of_cpu(&env)?, "held");
    assert_eq!(pod.start("app", 1, IDLE)?.probe(MASK, 30)?.ok()?, "1");
    pod.remove()
}
