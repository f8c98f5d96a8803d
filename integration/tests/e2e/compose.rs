//! The example `compose.yaml`, under Docker Compose.

use anyhow::{Result, ensure};
use berth_integration::{
    BERTH, DOCKERS, Docker, IMAGE, ROOTFS, await_eq, eventually, read_example,
};

use crate::{assert_contains, history};

#[test]
fn the_cache_keeps_its_cpu_through_a_crash_a_recreate_and_a_restart_of_dockerd() -> Result<()> {
    let docker = Docker::with_programs(DOCKERS[1], &["compose"])?;
    docker.reconfigure(&[("live-restore", false.into())])?;
    docker.write("/run/shop/compose.yaml", read_example("compose.yaml")?)?;
    // The sandbox has neither a registry nor a network.
    let offline = format!(
        "    image: {IMAGE}\n    command: sleep 600\n    stop_signal: KILL\n    network_mode: none\n    ports: !reset []\n"
    );
    docker.write(
        "/run/shop/compose.override.yaml",
        format!("services:\n  redis:\n{offline}  web:\n{offline}"),
    )?;
    let compose = |words: &str| docker.sh(&format!("cd /run/shop; docker-compose {words}"));
    // Returns the cache's pid, once it is another than `last`.
    let await_placed = |last: u32| {
        eventually(|| {
            let (redis, web) = (docker.pid("shop-redis-1")?, docker.pid("shop-web-1")?);
            ensure!(redis != last && [docker.mask(redis)?, docker.mask(web)?] == ["1", "0"]);
            Ok(redis)
        })
    };
    let await_waiters = |count| await_eq(|| Ok(docker.ledger("waiting").len()), count);
    let asks = "--annotation berth.cores=1 --annotation berth.cores-full=wait";
    let rival =
        |name: &str, command: String| docker.daemon(name, &Vec::from_iter(command.split(' ')));
    let pid = compose("up -d").and_then(|_| await_placed(0))?;

    docker.override_cores("wait = '5s'")?;
    let _rival =
        rival("rival", format!("docker run --name rival --runtime berth {asks} {IMAGE} true"))?;
    await_waiters(1).and(docker.kill("KILL", pid))?;
    let pid = await_placed(pid)?;
    await_eq(|| Ok(docker.read("/var/log/rival.log")?.contains("waited 5s for CPUs")), true)?;

    // This rival does not need dockerd.
    docker.override_cores("wait = '10m'")?;
    let cgroup = if docker.systemd { "system.slice:test:patient" } else { "/default/patient" };
    let run = format!("ctr run --rm --runtime {BERTH} --cgroup {cgroup} {asks} --rootfs {ROOTFS}");
    let _patient = rival("patient", format!("{run} patient /bin/true"))?;
    await_waiters(1)?;
    let pid = compose("up -d --force-recreate").and_then(|_| await_placed(pid))?;
    docker.stop_dockerd("TERM")?;
    assert_eq!(docker.berth_json("cores 1")?[0]["use"], "held");
    docker.start_dockerd().and_then(|()| await_placed(pid))?;
    compose("down").and_then(|_| await_waiters(1))?;
    docker.berth("release shop-redis")?.ok()?;

    await_eq(|| Ok(history(&docker, "")?.pop()), Some("released patient 1".to_owned()))?;
    let story = docker.berth("events")?.ok()?;
    println!("{story}");
    assert_contains(&story, "waited 5s for CPUs");
    let turns = ["reserved shop-redis-1 1", "held shop-redis-1 1"].repeat(4);
    let end = ["released shop-redis-1 1", "reserved patient 1", "released patient 1"];
    assert_eq!(history(&docker, "--cpu 1")?, [&turns[..], &end].concat());
    Ok(())
}
