//! `berth events`.

use anyhow::Result;
use berth_integration::{SETTINGS, TestEnv, await_eq};
use serde_json::Value;

use crate::{IDLE, assert_contains, history, reserving, within};

const FILE: &str = "/var/log/berth/events.jsonl";

fn reserve_and_release(env: &TestEnv, id: &str) -> Result<()> {
    env.launch(id, &reserving(env, IDLE)?)?.remove()
}

#[test]
fn events_are_followed_filtered_and_kept_through_a_reboot_and_a_torn_line() -> Result<()> {
    let env = TestEnv::new()?;
    assert_eq!(history(&env, "")?, [""; 0]);
    let _follower = env.daemon("follow", &["berth", "--config", SETTINGS, "events", "--follow"])?;
    let baseline = env.container_resources()?;
    let db = env.launch("db", &reserving(&env, IDLE)?)?;
    env.launch("web", &env.spec(IDLE)?)?.remove()?;
    assert!(env.create("rival", &reserving(&env, IDLE)?).is_err());
    db.remove().and(env.assert_only(&baseline))?;

    env.sh(&format!(r#"rm -r /run/berth; printf '{{"time":"20' >>{FILE}"#))?;
    reserve_and_release(&env, "next")?;
    let all =
        ["reserved db 1", "refused rival", "released db 1", "reserved next 1", "released next 1"];
    assert_eq!(history(&env, "--since 1h")?, all);
    assert_eq!([history(&env, "--cpu 1")?.len(), history(&env, "--cpu 0")?.len()], [4, 0]);
    let refusal: Value = serde_json::from_str(&env.berth("events --json | sed -n 2p")?.ok()?)?;
    assert_contains(&refusal["reason"].to_string(), "CPU 1 is reserved by default/db");
    assert_eq!(history(&env, &format!("--since {}", refusal["time"]))?, all[1..]);
    await_eq(
        || Ok(env.read("/var/log/follow.log")?.trim().to_owned()),
        env.berth("events")?.ok()?,
    )?;
    assert_eq!(env.berth("events --follow | head -n 1 | cut -c -4")?.ok()?, "TIME");
    Ok(())
}

#[test]
fn a_full_or_stalled_disk_delays_no_container_and_loses_no_event() -> Result<()> {
    let env = TestEnv::new()?;
    env.sh("mkdir -p /var/log/berth; mount -t tmpfs -o size=64k full /var/log/berth
        cat /dev/zero >/var/log/berth/filler || true")?;
    reserve_and_release(&env, "a").and(env.assert_clean())?;
    assert_eq!(history(&env, "")?, ["reserved a 1", "released a 1"]);

    // Opening the file now blocks: another process has a lease on it, and ignores the request for it.
    env.sh("rm /var/log/berth/filler")?;
    let holder = format!(
        r#"$SIG{{IO}} = "IGNORE"; open F, "<", "{FILE}" and fcntl F, 1024, 0 or die $!; mkdir "/run/leased"; sleep"#
    );
    let holder = env.daemon("lease", &["perl", "-e", &holder])?;
    await_eq(|| Ok(env.path("/run/leased").exists()), true)?;
    within(10, || ["b", "c"].iter().try_for_each(|id| reserve_and_release(&env, id)))?;
    assert_eq!(env.read(FILE)?, "");
    env.stop(holder, "KILL").and(env.assert_clean())?;
    assert_eq!((env.read(FILE)?.lines().count(), env.list("/run/berth/events").len()), (6, 0));
    Ok(())
}
