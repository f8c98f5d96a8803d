//! The names by which users know their containers, in the tool and in refusals.

use anyhow::Result;
use berth_integration::{DOCKERS, Docker, IMAGE, Options, Pod, TestEnv};

use crate::adoption::nomad_task;
use crate::{IDLE, assert_contains, history, push};

#[test]
fn dockers_name_is_an_argument_a_column_a_label_and_part_of_a_refusal() -> Result<()> {
    let docker = Docker::start(DOCKERS[1])?;
    let run = |flags: &str| {
        let words =
            format!("run -d --runtime berth --annotation berth.cores=1 {flags} {IMAGE} sh -c");
        docker.docker(&words, &[&format!("echo hello; {IDLE}")])
    };
    let id = run("--name shop-redis-1 --network none --annotation berth.log=both")?.ok()?;
    let listed = docker.berth_json("ps shop-redis-1")?;
    assert_eq!([&listed[0]["id"], &listed[0]["name"]], [&id, "shop-redis-1"]);
    for command in ["ps", "stats --interval 0.1 shop-redis-1", "cores"] {
        assert_contains(&docker.berth(command)?.ok()?, "shop-redis-1");
    }
    assert_contains(&docker.berth("metrics")?.ok()?, r#"namespace="moby",name="shop-redis-1"} "#);
    assert_contains(
        &run("--name rival")?.stderr,
        &format!("reserved by moby/{} (shop-redis-1)", &id[..12]),
    );
    assert_eq!(history(&docker, "")?, ["reserved shop-redis-1 1", "refused rival"]);

    // An id wins over a name.
    docker
        .docker(&format!("run -d --runtime berth --name {} {IMAGE} sleep 600", &id[..8]), &[])?
        .ok()?;
    assert_eq!(docker.berth_json(&format!("ps {}", &id[..8]))?[0]["id"], id);
    assert_contains(&docker.berth(&format!("resize {} cores=0", &id[..8]))?.stderr, "give the id");
    docker.docker("rename shop-redis-1 renamed", &[])?.ok()?;
    docker.berth("resize renamed cores=0")?.ok()?;
    assert_eq!(docker.berth("logs renamed")?.ok()?, "hello");
    docker.docker("rm -f renamed", &[])?.ok()?;
    assert_eq!(docker.berth("logs shop-redis-1")?.ok()?, "hello");
    Ok(())
}

#[test]
fn every_table_fits_80_columns_with_the_names_of_pods_and_nomad_tasks() -> Result<()> {
    let env = TestEnv::with(Options { cri: true, ..Options::default() })?;
    env.import_image("k8s.io")?;
    let name = "checkout_service_with_a_very_long_name_5d8f7c9b6_x2x9z";
    let hold = "h".repeat(100);
    let pod = Pod::run(&env, "berth", name, &[("berth.cores", "1"), ("berth.hold", &hold)])?;
    let app = pod.start("app", 1, IDLE)?;
    pod.start("sidecar", 0, IDLE)?;
    assert!(pod.start("rival", 1, IDLE).is_err());
    let mut spec = nomad_task(&env, "")?;
    push(&mut spec["process"]["env"], "NOMAD_JOB_NAME=shop".into());
    push(&mut spec["process"]["env"], "NOMAD_TASK_NAME=web".into());
    env.launch("c", &spec)?;

    for (word, id) in [(&*format!("test/{name}/app"), &*app.id), ("web", "c"), ("shop/web", "c")] {
        assert_eq!(env.berth_json(&format!("ps {word}"))?[0]["id"], id);
    }
    for command in ["ps", "stats --interval 0.1", "cores", "cores 0-1", "events"] {
        let shown = env.berth(command)?.ok()?;
        println!("{shown}");
        assert!(shown.lines().all(|line| line.chars().count() <= 80), "{command}");
        assert_contains(&shown, "x2x9z/app");
    }
    assert_contains(&env.berth("ps --wide")?.ok()?, &format!("test/{hold}  test/{name}/app"));
    Ok(())
}
