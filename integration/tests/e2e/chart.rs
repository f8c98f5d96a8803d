//! The Helm chart, on a node that has never had berth.

use anyhow::{Context, Result};
use berth_integration::{
    ClusterOptions, Kubernetes, ROOTFS, await_eq, default_timeout, eventually, examples_dir,
    shim_binary,
};
use serde_json::json;

use crate::device_plugin::{granted, pod_of};
use crate::kubernetes::{READY, pid};
use crate::{IDLE, MASK, assert_contains};

/// Starts containerd again whenever it exits, as systemd would, and without berth on its `PATH`.
const SUPERVISOR: &[&str] = &["sh", "-c", r#"PATH=${PATH#*:}; while :; do "$@"; done"#, "sh"];
const RESTART: &str = "pkill -x containerd";
const SHIM: &str = "/run/bin/containerd-shim-berth-v2";

/// Imports the installer's image under two tags, and one with kubectl.
fn provide_images(cluster: &Kubernetes) -> Result<()> {
    let programs = shim_binary()?.parent().context("no directory")?.to_owned();
    cluster.sh(&format!(
        "cp -a {ROOTFS} /run/installer; mkdir -p /run/installer/opt/berth/bin /run/kubectl/bin
        cd {programs:?}; cp berth berth-hook containerd-shim-berth-v2 /run/installer/opt/berth/bin
        cd /run/kubectl; cp $(command -v kubectl) bin; cp -L --parents /lib*/ld-linux* ."
    ))?;
    cluster.write(
        "/run/installer/opt/berth/install-node.sh",
        include_str!("../../packaging/install-node.sh"),
    )?;
    cluster.write(
        "/run/installer/opt/berth/run-on-node.sh",
        include_str!("../../packaging/run-on-node.sh"),
    )?;
    cluster.import_directory("k8s.io", "/run/installer", "berth.test/installer:1")?;
    cluster.import_directory("k8s.io", "/run/kubectl", "berth.test/kubectl:1")?;
    cluster
        .ctr("-n k8s.io image tag berth.test/installer:1 berth.test/installer:2", &[])?
        .ok()
        .map(drop)
}

/// Takes berth out of the cluster, and gives the node an `/etc` of its own. Returns containerd's file.
fn start_without_berth(cluster: &Kubernetes) -> Result<String> {
    cluster.kubectl("delete runtimeclass --all", &[])?.ok()?;
    cluster.sh(&format!(
        "mkdir /run/etc /run/etc-work
        mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc-work overlay /etc
        rm -rf /etc/berth; mkdir /etc/berth; ln -s /run/berth.toml /etc/berth/config.toml
        ln -s /etc/berth/config.d /run/config.d
        sed -i '/containerd.runtimes.berth/,$d' /run/containerd.toml; {RESTART}"
    ))?;
    cluster.read("/run/containerd.toml")
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's Kubernetes")]
fn it_installs_upgrades_under_a_running_pod_and_removes_everything() -> Result<()> {
    let options =
        ClusterOptions { controllers: true, wrapper: SUPERVISOR, ..ClusterOptions::default() };
    let cluster = &Kubernetes::with(options)?;
    provide_images(cluster)?;
    let configuration = start_without_berth(cluster)?;
    let helm = |words: &str, rest: &[&str]| {
        let flags = format!("-n kube-system --timeout {}s", default_timeout().as_secs() * 2 - 5);
        let pods = || {
            cluster.sh(
                "kubectl --kubeconfig /run/kube/config get pods -A; tail -n 3 /var/log/pods/*/*/*",
            )
        };
        cluster
            .helm(&format!("{words} {flags}"), rest)?
            .ok()
            .with_context(|| pods().unwrap_or_default())
    };
    let install = |tag: u32, settings: &str| {
        let values = json!({
            "image": format!("berth.test/installer:{tag}"),
            "kubectlImage": "berth.test/kubectl:1",
            "imagePullPolicy": "Never",
            "binDir": "/run/bin",
            "settings": settings,
            "containerd": {"config": "/run/containerd.toml", "restart": RESTART},
        });
        cluster.write("/run/values.json", values.to_string())?;
        let chart = examples_dir().with_file_name("chart");
        helm("upgrade --install --wait -f /run/values.json berth", &[&chart.to_string_lossy()])
    };

    install(1, "")?;
    cluster.create_pod("db", json!({}), pod_of(json!([granted("app", IDLE, 1, 1)])))?;
    cluster.await_field("pod/db", READY, "True")?;
    assert_eq!(cluster.field("pod/db", "{.spec.nodeSelector}")?, r#"{"berth.local/ready":"true"}"#);
    let app = pid(cluster, "db", "app")?;
    assert_eq!(cluster.mask(app)?, "1");
    let address =
        cluster.kubectl("get pods -n kube-system -l app=berth -o jsonpath={..podIP}", &[])?.ok()?;
    let metrics = cluster.sh(&format!("{ROOTFS}/bin/wget -qO- http://{address}:9750/metrics"))?;
    assert_contains(&metrics, r#"berth_node_cpus{use="reserved"} 1"#);

    let inode = || cluster.sh(&format!("stat -c %i {SHIM}"));
    let before = inode()?;
    install(2, "[cores]\nhold_for = '1h'")?;
    cluster.kubectl("rollout status -n kube-system daemonset", &[])?.ok()?;
    assert_ne!(inode()?, before);
    assert_contains(&cluster.read("/etc/berth/config.d/50-chart.toml")?, "hold_for");
    assert_eq!(eventually(|| cluster.kubectl("exec db -- sh -c", &[MASK])?.ok())?, "1");
    assert_eq!(pid(cluster, "db", "app")?, app);
    cluster.await_offer(1)?;

    assert!(helm("uninstall berth", &[]).is_err());
    let log = cluster.kubectl("logs -n kube-system job/berth-remove -c check-pods", &[])?;
    assert_contains(&log.ok()?, "pods still run under berth; delete them first");
    assert_eq!(
        cluster
            .kubectl("get -n kube-system -o name daemonset/berth runtimeclass/berth", &[])?
            .status,
        0
    );
    cluster.kubectl("delete pod db", &[])?.ok()?;
    helm("uninstall --wait berth", &[])?;
    assert_eq!(cluster.list("/run/bin"), [""; 0]);
    assert_eq!(cluster.read("/run/containerd.toml")?.trim(), configuration.trim());
    assert_eq!(cluster.list("/etc/berth/config.d"), [""; 0]);
    assert!(!cluster.field("node/node", "{.metadata.labels}")?.contains("berth"));
    let kinds = "get -A -o name pods,daemonsets,jobs,runtimeclasses,clusterroles,clusterrolebindings,serviceaccounts";
    await_eq(|| Ok(cluster.kubectl(kinds, &[])?.ok()?.contains("berth")), false)
}
