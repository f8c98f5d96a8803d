//! `berth device-plugin`, under a real kubelet, scheduler and controller manager.

use anyhow::{Context, Result, ensure};
use berth_integration::{
    ClusterOptions, IMAGE, Kubernetes, Status, TestEnv, await_eq, eventually, read_example,
    shim_binary,
};
use serde_json::{Value, json};

use crate::kubernetes::{READY, container, delete_all, logs, pid};
use crate::{IDLE, MASK, annotated, assert_contains, findings, reserving};

const SCHEDULED: &str = r#"{.status.conditions[?(@.type=="PodScheduled")].reason}"#;

fn with_scheduler() -> Result<Kubernetes> {
    Kubernetes::with(ClusterOptions { controllers: true, ..ClusterOptions::default() })
}

/// A container that asks for `cores` of the resource, and requests `cpus`.
pub fn granted(name: &str, script: &str, cores: u32, cpus: u32) -> Value {
    let mut container = container(name, script);
    container["resources"] =
        json!({"requests": {"cpu": cpus}, "limits": {"berth.local/cores": cores}});
    container
}

pub fn pod_of(containers: Value) -> Value {
    json!({"runtimeClassName": "berth", "containers": containers})
}

/// The pods of the Deployment `db`, each as `NODE PHASE`, sorted.
fn replicas(cluster: &Kubernetes) -> Result<Vec<String>> {
    let template = r#"jsonpath={range .items[*]}{.spec.nodeName} {.status.phase}{"\n"}{end}"#;
    let pods = cluster.kubectl("get pods -l app=db -o", &[template])?.ok()?;
    let mut pods = Vec::from_iter(pods.lines().map(|line| line.trim().to_owned()));
    pods.sort();
    Ok(pods)
}

fn only_replica(cluster: &Kubernetes) -> Result<String> {
    await_eq(|| replicas(cluster), ["node Running"])?;
    cluster.kubectl("get pods -l app=db -o jsonpath={.items[0].metadata.name}", &[])?.ok()
}

fn restart_and_await_rollout(cluster: &Kubernetes) -> Result<String> {
    cluster.kubectl("rollout restart deployment/db", &[])?.ok()?;
    cluster.kubectl("rollout status deployment/db", &[])?.ok()?;
    let name = only_replica(cluster)?;
    assert_eq!(cluster.field(&format!("pod/{name}"), "{..restartCount}")?, "0");
    await_eq(|| logs(cluster, &name, "db"), "on CPU 1").map(|()| name)
}

fn example() -> Result<String> {
    let image = format!("image: {IMAGE}\n          imagePullPolicy: Never");
    Ok(read_example("deployment.yaml")?.replace("image: busybox", &image))
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Kubernetes")]
fn a_deployment_rolls_out_on_a_full_node_and_survives_an_eviction() -> Result<()> {
    let cluster = &with_scheduler()?;
    cluster.create(&example()?)?;
    await_eq(|| replicas(cluster), ["Pending"])?;
    let _plugin = cluster.start_device_plugin()?;
    let first = only_replica(cluster)?;
    await_eq(|| logs(cluster, &first, "db"), "on CPU 1")?;
    let second = restart_and_await_rollout(cluster)?;
    assert_ne!(first, second);

    let eviction =
        json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": second}});
    cluster.write("/run/eviction", eviction.to_string())?;
    cluster
        .kubectl(
            "create -f /run/eviction --raw",
            &[&format!("/api/v1/namespaces/default/pods/{second}/eviction")],
        )?
        .ok()?;
    cluster.kubectl("wait --for=delete --timeout=-1s pod", &[&second])?;
    let third = only_replica(cluster)?;
    await_eq(|| logs(cluster, &third, "db"), "on CPU 1")?;

    // With a surge, the new pod waits for a node that has a CPU.
    let surge =
        json!({"spec": {"strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}});
    cluster.kubectl("patch deployment/db -p", &[&surge.to_string()])?.ok()?;
    cluster.kubectl("rollout restart deployment/db", &[])?.ok()?;
    await_eq(|| replicas(cluster), ["Pending", "node Running"])?;
    let resources = json!({"cpu": "8", "pods": "9", "berth.local/cores": "1"});
    let status = json!({"capacity": resources, "allocatable": resources});
    cluster.create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}, "status": status}).to_string())?;
    await_eq(|| replicas(cluster), ["node Running", "other Pending"])?;
    cluster.kubectl("delete deployment/db node/other", &[])?.ok()?;
    cluster.kubectl("delete pods --all --force", &[])?.ok()?;

    // By annotation, a surge finishes because the new pod shares the old one's hold.
    let by_annotation = example()?
        .replace(r#"limits: {berth.local/cores: "1"}"#, "")
        .replace("{maxSurge: 0, maxUnavailable: 1}", "{maxSurge: 1, maxUnavailable: 0}")
        .replace(
            "      labels: {app: db}",
            "      labels: {app: db}\n      annotations: {berth.cores: '1', berth.hold: db}",
        );
    await_eq(|| cluster.berth("cores | tail -n 1")?.ok().map(|it| it.starts_with("1 of")), true)?;
    cluster.create(&by_annotation)?;
    cluster.kubectl("rollout status deployment/db", &[])?.ok()?;
    restart_and_await_rollout(cluster)?;
    cluster.await_offer(0)
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Kubernetes")]
fn a_grant_lasts_for_its_pods_life_through_restarts_of_kubelet_and_the_plugin() -> Result<()> {
    let cluster = &with_scheduler()?;
    let plugin = cluster.start_device_plugin()?;
    cluster.await_offer(1)?;
    let outside = cluster.launch(
        "outside",
        &annotated(cluster, IDLE, &[("berth.cores", "1"), ("berth.hold", "h")])?,
    )?;
    cluster.await_offer(0)?;

    // The first init container has no CPU yet, and the second has the application's id.
    let gate = container("gate", "until [ -e /tmp/go ]; do sleep 0.1; done");
    let mut spec = pod_of(json!([granted("app", &format!("{MASK}; {IDLE}"), 1, 1)]));
    spec["initContainers"] = json!([gate, granted("prepare", MASK, 1, 1)]);
    cluster.create_pod("db", json!({"berth.hold": "ignored"}), spec)?;
    cluster.await_field("pod/db", SCHEDULED, "Unschedulable")?;
    outside.remove()?;
    cluster.berth("release h")?.ok()?;
    eventually(|| cluster.kubectl("exec db -c gate -- true", &[])?.ok())?;
    let refusal = Status::of(TestEnv::create(cluster, "rival", &reserving(cluster, IDLE)?))?;
    assert_contains(&refusal.message, "1 of the free ones are granted to pods");
    cluster.kubectl("exec db -c gate -- touch /tmp/go", &[])?;
    cluster.await_field("pod/db", READY, "True")?;
    await_eq(|| Ok([logs(cluster, "db", "prepare")?, logs(cluster, "db", "app")?]), ["1", "1"])?;
    cluster.await_log("ignoring berth.hold of app")?;

    let crash = |count: &str| {
        ensure!(cluster.kill_now(pid(cluster, "db", "app")?), "it is not running");
        cluster.await_field(
            "pod/db",
            "{.status.containerStatuses[0]['restartCount','ready']}",
            &format!("{count} true"),
        )?;
        await_eq(|| cluster.mask(pid(cluster, "db", "app")?), "1")
    };
    cluster.stop(plugin, "KILL")?;
    crash("1")?;
    // As after a reboot.
    cluster.sh("rm -r /run/berth/grants")?;
    let _plugin = cluster.start_device_plugin()?;
    cluster.await_offer(1)?;
    eventually(|| cluster.sh("grep -l kubepods /run/berth/grants/*"))?;
    crash("2")?;
    assert_eq!(findings(cluster, "fail")?, "");

    delete_all(cluster)?;
    // kubelet fails a pod that the scheduler sends by an outdated offer, so each change is awaited.
    let rival = eventually(|| cluster.launch("rival", &reserving(cluster, IDLE)?))?;
    cluster.await_offer(0).and(rival.remove())?;
    cluster.await_offer(1)?;
    cluster.create_pod("plain", json!({}), pod_of(json!([granted("app", IDLE, 1, 1)])))?;
    cluster.await_field("pod/plain", READY, "True")?;
    let app = pid(cluster, "plain", "app")?;
    cluster.restart_kubelet()?;
    eventually(|| {
        cluster.sh(
            "grep 'registration request.*berth.local' /var/log/kubelet.log | sed -n 3p | grep .",
        )
    })?;
    cluster.await_offer(1)?;
    cluster.await_field("pod/plain", READY, "True")?;
    assert_eq!((pid(cluster, "plain", "app")?, cluster.mask(app)?.as_str()), (app, "1"));
    delete_all(cluster)
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Kubernetes")]
fn no_pod_can_forge_a_grant_or_have_more_than_it_requests() -> Result<()> {
    let cluster = &Kubernetes::start("none")?;
    let _plugin = cluster.start_device_plugin()?;
    cluster.await_offer(1)?;
    cluster.create_pod("small", json!({}), pod_of(json!([granted("app", IDLE, 1, 0)])))?;
    let events =
        || cluster.kubectl("get events --field-selector involvedObject.name=small", &[])?.ok();
    await_eq(|| Ok(events()?.contains("CPU request in its pod is 0")), true)?;

    // The grant is unused, so its CPU is free.
    let grant = eventually(|| cluster.sh("grep -l pod_uid /run/berth/grants/*"))?;
    cluster.sh(&format!("mkdir /run/grants; cp -a {grant} /run/grants/copy.json"))?;
    for (name, path, reason) in [
        ("thief", &*grant, "it is another container's"),
        ("copy", "/run/grants/copy.json", "not a read-only mount of a file under state_dir"),
    ] {
        let mut app = container("app", &format!("{MASK}; {IDLE}"));
        app["resources"] = json!({"requests": {"cpu": 1}});
        app["volumeMounts"] =
            json!([{"name": "v", "mountPath": "/dev/berth-cores", "readOnly": true}]);
        let mut spec = pod_of(json!([app]));
        spec["volumes"] = json!([{"name": "v", "hostPath": {"path": path}}]);
        cluster.create_pod(name, json!({}), spec)?;
        await_eq(|| logs(cluster, name, "app"), "0-1")?;
        assert_contains(
            &cluster.berth_json(&format!("ps default/{name}/app"))?[0]["unmet"].to_string(),
            reason,
        );
        cluster.kubectl("delete pod", &[name])?.ok()?;
    }
    delete_all(cluster)?;

    eventually(|| {
        cluster.kubectl("delete pods --all", &[])?.ok()?;
        cluster.create_pod(
            "stock",
            json!({}),
            json!({"containers": [granted("app", IDLE, 1, 1)]}),
        )?;
        cluster.kubectl("wait --for=jsonpath={.status.startTime} pod/stock", &[])?.ok()?;
        ensure!(
            cluster.field("pod/stock", "{.status.phase}")? != "Failed",
            "kubelet still counts the others"
        );
        Ok(())
    })?;
    cluster.await_field("pod/stock", READY, "True")?;
    assert_contains(
        &findings(cluster, "warn")?,
        "has a grant of berth.local/cores, but runs under another runtime",
    );
    Ok(())
}

#[test]
fn the_grpc_library_is_in_the_tool_and_not_in_the_shim() -> Result<()> {
    let shim = shim_binary()?;
    let has_it = |path: &std::path::Path| {
        let program = std::fs::read(path).with_context(|| format!("read {path:?}"))?;
        anyhow::Ok(program.windows(12).any(|bytes| bytes == b"grpc-timeout"))
    };
    assert_eq!([has_it(&shim.with_file_name("berth"))?, has_it(&shim)?], [true, false]);
    Ok(())
}
