//! A runtime class under a real kubelet and API server.

use anyhow::{Context, Result, ensure};
use berth_integration::{IMAGE, Kubernetes, await_eq, eventually, read_example};
use serde_json::{Value, json};

use crate::differential::{OBSERVE, assert_same};
use crate::{IDLE, MASK, MEMORY_HOG, MIB, assert_contains};

pub const READY: &str = r#"{.status.conditions[?(@.type=="Ready")].status}"#;

pub fn container(name: &str, script: &str) -> Value {
    json!({"name": name, "command": ["sh", "-c", script]})
}

pub fn logs(cluster: &Kubernetes, pod: &str, container: &str) -> Result<String> {
    cluster.kubectl("logs", &[pod, "-c", container])?.ok()
}

/// The pid of a running container's init.
pub fn pid(cluster: &Kubernetes, pod: &str, name: &str) -> Result<u32> {
    let template = format!(r#"{{.status.containerStatuses[?(@.name=="{name}")].containerID}}"#);
    let id = cluster.field(&format!("pod/{pod}"), &template)?.replace("containerd://", "");
    let file = format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}/init.pid");
    Ok(cluster.read(file)?.parse()?)
}

/// The masks of the pause containers and of the shims.
fn pause_and_shim_masks(cluster: &Kubernetes) -> Result<Vec<String>> {
    let pauses = cluster.processes().into_iter().filter(|it| it.command == "sleep 86400");
    let masks = pauses.map(|pause| cluster.mask(pause.pid));
    masks.chain(cluster.shim_masks()?.into_iter().map(Ok)).collect()
}

pub fn delete_all(cluster: &Kubernetes) -> Result<()> {
    cluster.kubectl("delete pods --all", &[])?.ok()?;
    let left = || Ok(["reserved", "pooled", "shims"].map(|dir| cluster.ledger(dir).len()));
    await_eq(left, [0; 3]).and(await_eq(|| Ok(cluster.shim_processes()), []))
}

/// A cluster is slow to start, so this one test checks many things.
#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Kubernetes")]
fn the_pod_lifecycle_works_without_a_cpu_manager() -> Result<()> {
    let cluster = &Kubernetes::start("none")?;
    create_web(cluster)?;
    let mut memory_hog = container("app", &format!("exec {MEMORY_HOG}"));
    memory_hog["resources"] = json!({"limits": {"memory": "16Mi"}});
    let spec =
        json!({"runtimeClassName": "berth", "restartPolicy": "Never", "containers": [memory_hog]});
    cluster.create_pod("memory-hog", json!({}), spec)?;
    let spec = json!({"runtimeClassName": "berth", "containers": [container("app", IDLE)]});
    cluster.create_pod("typo", json!({"berth.core": "1"}), spec)?;

    for step in [
        check_placement,
        check_streams,
        check_resize,
        check_statistics,
        check_kubelet_restart,
        check_container_restart,
        check_cpu_resize,
    ] {
        step(cluster)?;
    }
    let reason = "{.status.containerStatuses[0].state.terminated.reason}";
    cluster.await_field("pod/memory-hog", reason, "OOMKilled")?;
    let events = cluster.kubectl("get events --field-selector involvedObject.name=typo", &[])?;
    assert_contains(&events.ok()?, "the nearest valid key is berth.cores");
    delete_all(cluster)?;

    cluster.write("/run/installer.yaml", read_example("installer.yaml")?)?;
    cluster.kubectl("create --validate=strict -f /run/installer.yaml", &[])?.ok()?;
    let example = read_example("pod.yaml")?
        .replace("image: busybox", &format!("image: {IMAGE}\n      imagePullPolicy: Never"))
        .replace("\nspec:", "\nspec:\n  nodeName: node");
    cluster.create(&example)?;
    await_eq(|| logs(cluster, "db", "db"), "on CPU 1")
}

/// An init container and the application each reserve the one CPU, and a sidecar never has it.
fn create_web(cluster: &Kubernetes) -> Result<()> {
    let one_cpu = json!({"requests": {"cpu": "1", "memory": "32Mi"}, "limits": {"memory": "32Mi"}});
    let mut prepare = container("prepare", MASK);
    prepare["resources"] = one_cpu.clone();
    let mut sidecar = container("sidecar", IDLE);
    sidecar["restartPolicy"] = "Always".into();
    let serve = r#"head -c 9000000 /dev/zero >/dev/shm/held; touch /tmp/ready
        while read line; do [ "$line" != quit ] || exit 3; echo "heard $line"; done"#;
    let mut app = container("app", &format!("{MASK}; {serve}"));
    (app["resources"], app["stdin"]) = (one_cpu, true.into());
    app["readinessProbe"] =
        json!({"exec": {"command": ["test", "-e", "/tmp/ready"]}, "periodSeconds": 1});
    let spec = json!({"runtimeClassName": "berth-by-path", "initContainers": [prepare, sidecar], "containers": [app]});
    cluster.create_pod("web", json!({"berth.cores/prepare": "1", "berth.cores/app": "1"}), spec)
}

fn check_placement(cluster: &Kubernetes) -> Result<()> {
    cluster.await_field("pod/web", READY, "True")?;
    assert_eq!([logs(cluster, "web", "prepare")?, logs(cluster, "web", "app")?], ["1", "1"]);
    assert_eq!(cluster.kubectl("exec web -c sidecar -- sh -c", &[MASK])?.ok()?, "0");
    // The shims of the pod that is refused come and go, and are moved only at their first create.
    eventually(|| {
        let masks = pause_and_shim_masks(cluster)?;
        ensure!(masks.len() > 1 && masks.iter().all(|mask| mask == "0"), "{masks:?}");
        Ok(())
    })?;
    let uid = cluster.field("pod/web", "{.metadata.uid}")?;
    for cgroup in cluster.cgroups(pid(cluster, "web", "app")?)? {
        let pod = cgroup.rsplit('/').nth(1).unwrap_or_default().replace('_', "-");
        assert!(cgroup.starts_with("/kubepods") && pod.contains(&uid), "{cgroup}");
    }
    Ok(())
}

fn check_streams(cluster: &Kubernetes) -> Result<()> {
    let kubectl = "kubectl --kubeconfig /run/kube/config";
    assert_eq!(cluster.sh(&format!("seq 20000 | {kubectl} exec -i web -c app -- wc -l"))?, "20000");
    let result =
        cluster.kubectl("exec web -c app -- sh -c", &["echo $BERTH_CPUS; echo e >&2; exit 4"])?;
    assert_eq!(
        (result.status, &*result.stdout, result.stderr.lines().next()),
        (4, "1\n", Some("e"))
    );

    // containerd passes the input on before it listens to the output, so the first reply can be lost.
    let greet = "until [ -s /var/log/attach.log ]; do echo hello; sleep 1; done; sleep 700";
    let attach = format!("({greet}) | {kubectl} attach -qi web -c app");
    let _client = cluster.daemon("attach", &["sh", "-c", &attach])?;
    await_eq(|| Ok(cluster.read("/var/log/attach.log")?.starts_with("heard hello\n")), true)?;
    await_eq(|| Ok(logs(cluster, "web", "app")?.starts_with("1\nheard hello")), true)
}

fn check_resize(cluster: &Kubernetes) -> Result<()> {
    let app = pid(cluster, "web", "app")?;
    let resources = json!({"limits": {"memory": "48Mi"}});
    let patch = json!({"spec": {"containers": [{"name": "app", "resources": resources}]}});
    cluster.kubectl("patch pod web --subresource resize -p", &[&patch.to_string()])?.ok()?;
    cluster.await_field(
        "pod/web",
        "{.status.containerStatuses[0].resources.limits.memory}",
        "48Mi",
    )?;
    let file = if cluster.is_cgroup_v2() { "memory.max" } else { "memory.limit_in_bytes" };
    let dir = cluster.cgroup_dir("memory", &cluster.cgroups(app)?[0]);
    await_eq(|| Ok(cluster.read(format!("{dir}/{file}"))?.trim().parse::<u64>()?), 48 * MIB)?;
    assert_eq!(cluster.mask(app)?, "1");
    Ok(())
}

fn check_statistics(cluster: &Kubernetes) -> Result<()> {
    let named = |list: &Value, pointer: &str, name: &str| {
        let is_it = |item: &&Value| item.pointer(pointer).is_some_and(|it| it == name);
        list.as_array().into_iter().flatten().find(is_it).cloned().context("no statistics yet")
    };
    eventually(|| {
        let summary = cluster.ask_kubelet("stats/summary?only_cpu_and_memory=true")?;
        let pod = named(&summary["pods"], "/podRef/name", "web")?;
        for statistics in [&named(&pod["containers"], "/name", "app")?, &pod] {
            let memory = statistics["memory"]["workingSetBytes"].as_u64();
            let cpu = statistics["cpu"]["usageCoreNanoSeconds"].as_u64();
            ensure!(memory > Some(9_000_000) && cpu > Some(0), "{statistics}");
        }
        Ok(())
    })
}

fn check_kubelet_restart(cluster: &Kubernetes) -> Result<()> {
    let app = pid(cluster, "web", "app")?;
    cluster.restart_kubelet()?;
    eventually(|| cluster.kubectl("exec web -c app -- rm /tmp/ready", &[])?.ok())?;
    cluster.await_field("pod/web", READY, "False")?;
    assert_eq!((pid(cluster, "web", "app")?, cluster.mask(app)?.as_str()), (app, "1"));
    Ok(())
}

fn check_container_restart(cluster: &Kubernetes) -> Result<()> {
    cluster.sh(&format!("echo quit >/proc/{}/fd/0", pid(cluster, "web", "app")?))?;
    let status =
        "{.status.containerStatuses[0]['restartCount','ready']} {..lastState.terminated.exitCode}";
    cluster.await_field("pod/web", status, "1 true 3")?;
    await_eq(|| logs(cluster, "web", "app"), "1")
}

fn check_cpu_resize(cluster: &Kubernetes) -> Result<()> {
    for (request, mask) in [("500m", "0-1"), ("1", "1")] {
        let resources = json!({"requests": {"cpu": request}});
        let patch = json!({"spec": {"containers": [{"name": "app", "resources": resources}]}});
        cluster.kubectl("patch pod web --subresource resize -p", &[&patch.to_string()])?.ok()?;
        let template = "{.status.containerStatuses[0].resources.requests.cpu}";
        cluster.await_field("pod/web", template, request)?;
        await_eq(|| cluster.mask(pid(cluster, "web", "app")?), mask)?;
    }
    Ok(())
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Kubernetes")]
fn a_pod_with_pod_level_resources_reserves_no_more_than_its_request() -> Result<()> {
    let cluster = &Kubernetes::start("none")?;
    cluster.override_cores("system = ''")?;
    let containers = ["a", "b"].map(|name| container(name, IDLE));
    let resources = json!({"requests": {"cpu": "1"}, "limits": {"cpu": "8"}});
    let spec =
        json!({"runtimeClassName": "berth", "resources": resources, "containers": containers});
    cluster.create_pod("p", json!({"berth.cores": "1"}), spec)?;
    cluster.await_field("pod/p", READY, "True")?;
    let [a, b] = ["a", "b"].map(|name| cluster.berth_json(&format!("ps default/p/{name}")));
    assert_eq!(a?[0]["class"], "reserved");
    assert_contains(&b?[0]["unmet"].to_string(), "0 are left of the CPU request of the whole pod");
    Ok(())
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Kubernetes")]
fn the_static_policys_cpu_is_adopted_and_empty_before_its_owner_starts() -> Result<()> {
    let cluster = &Kubernetes::start("static")?;
    let spec = json!({"runtimeClassName": "berth", "containers": [container("app", IDLE)]});
    cluster.create_pod("neighbour", json!({}), spec)?;
    cluster.await_field("pod/neighbour", READY, "True")?;
    let neighbour = pid(cluster, "neighbour", "app")?;
    assert_eq!(cluster.mask(neighbour)?, "0-1");

    let look =
        format!("echo $BERTH_CPUS $({MASK}) $({})", MASK.replace("self", &neighbour.to_string()));
    let mut owner = container("app", &format!("{look}; {IDLE}"));
    owner["resources"] = json!({"limits": {"cpu": "1", "memory": "32Mi"}});
    let spec = json!({"runtimeClassName": "berth", "hostPID": true, "containers": [owner]});
    cluster.create_pod("owner", json!({}), spec)?;
    await_eq(|| logs(cluster, "owner", "app"), "1 1 0")?;
    assert_eq!(pause_and_shim_masks(cluster)?, ["0"; 3]);
    assert_contains(
        &cluster.berth("cores 1")?.ok()?,
        "(default/owner/app), reserved: kubelet chose them",
    );

    let _plugin = cluster.start_device_plugin()?;
    cluster.await_offer(0)?;
    assert_contains(&cluster.read("/var/log/plugin.log")?, "CPU manager has the static policy");

    // A kubelet that has restarted sends every container its cpuset again.
    cluster.restart_kubelet()?;
    eventually(|| cluster.sh(r#"grep '"pinned","cpus":"0"' /run/berth/ledger/pooled/*"#))?;
    assert_eq!(
        [cluster.mask(pid(cluster, "owner", "app")?)?, cluster.mask(neighbour)?],
        ["1", "0"]
    );
    cluster.kubectl("delete pod owner", &[])?.ok()?;
    await_eq(|| pause_and_shim_masks(cluster), ["0-1"; 2])?;
    delete_all(cluster)
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Kubernetes")]
fn berth_check_is_an_exec_probe_that_runs_off_the_reserved_cpu() -> Result<()> {
    let cluster = &Kubernetes::start("none")?;
    cluster.write("/run/config.d/engine.toml", "engine = 'native'")?;
    let mut app = container("app", crate::check::SERVER);
    app["resources"] = json!({"requests": {"cpu": "1"}});
    let command = ["berth-check", "http://localhost/"];
    app["readinessProbe"] =
        json!({"exec": {"command": command}, "periodSeconds": 1, "failureThreshold": 1});
    let annotations = json!({"berth.cores/app": "1", "berth.exec-cpus": "shared"});
    cluster.create_pod(
        "web",
        annotations,
        json!({"runtimeClassName": "berth", "containers": [app]}),
    )?;
    cluster.await_field("pod/web", READY, "True")?;
    let of_exec = cluster
        .kubectl("exec web -- sh -c", &[&format!("rm /tmp/www/index.html; {MASK}")])?
        .ok()?;
    assert_eq!([cluster.mask(pid(cluster, "web", "app")?)?, of_exec], ["1", "0"]);
    cluster.await_field("pod/web", READY, "False")?;
    delete_all(cluster)
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Kubernetes")]
fn a_pod_with_its_own_user_namespace_is_native_and_looks_as_under_runc() -> Result<()> {
    let cluster = &Kubernetes::start("none")?;
    cluster.write("/run/config.d/engine.toml", "engine = 'native'")?;
    cluster.sh("mkdir -p /run/volume/sub; touch /run/volume/{,sub/}file")?;
    let view = |name: &str, class: Value| {
        let mut app = container(
            "app",
            &format!("{OBSERVE}; stat -c %u /bin/sh /etc/hosts; echo done; {IDLE}"),
        );
        app["volumeMounts"] = json!([{"name": "v", "mountPath": "/tmp/ids/v"}]);
        let volumes = json!([{"name": "v", "hostPath": {"path": "/run/volume"}}]);
        let spec = json!({
            "runtimeClassName": class, "hostUsers": false, "hostname": "pod", "volumes": volumes, "containers": [app],
        });
        cluster.create_pod(name, json!({}), spec)?;
        let view = eventually(|| {
            logs(cluster, name, "app").ok().filter(|it| it.ends_with("done")).context("no view")
        });
        let view = view.with_context(|| {
            cluster.field(&format!("pod/{name}"), "{.status}").unwrap_or_default()
        })?;
        // Each pod has another range of the host's ids.
        let is_mapping =
            |line: &&str| line.ends_with(" 65536") && line.split_whitespace().count() == 3;
        assert_eq!(view.lines().filter(is_mapping).count(), 2, "{view}");
        anyhow::Ok(Vec::from_iter(view.lines().filter(|line| !is_mapping(line))).join("\n"))
    };
    let berths = view("ours", "berth-by-path".into())?;
    assert_contains(&berths, "/tmp/ids/v/file 0:0");
    assert_contains(&berths, "\n0\n0\ndone");
    assert_same(&berths, &view("stock", Value::Null)?, "a pod with a user namespace");
    Ok(())
}
