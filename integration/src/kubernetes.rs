//! A cluster of one node on top of a bed's containerd: etcd, the API server and kubelet.
//!
//! There is no scheduler and no controller, so a pod is bound to the node as it is created.

use std::cell::RefCell;
use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::bed::SOCKET;
use crate::{Bed, Daemon, IMAGE, Options, Ran, eventually, read_example, tools};

const NODE: &str = "node";
const NODE_IP: &str = "10.88.0.1";
const KUBECONFIG: &str = "/run/kube/config";
/// kubelet would set these, and must find them so without the host's being changed.
const SYSCTLS: [(&str, u32); 6] = [
    ("vm/overcommit_memory", 1),
    ("vm/panic_on_oom", 0),
    ("kernel/panic", 10),
    ("kernel/panic_on_oops", 1),
    ("kernel/keys/root_maxkeys", 1_000_000),
    ("kernel/keys/root_maxbytes", 25_000_000),
];
const API_SERVER: &str = "kube-apiserver --etcd-servers http://127.0.0.1:2379 \
    --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
    --cert-dir /run/kube --token-auth-file /run/kube/tokens --authorization-mode AlwaysAllow --allow-privileged \
    --service-account-key-file /run/kube/key --service-account-signing-key-file /run/kube/key \
    --service-account-issuer test --service-cluster-ip-range 10.96.0.0/24 \
    --disable-admission-plugins ServiceAccount --kubelet-preferred-address-types InternalIP";

/// A bed whose node is ready. Its runtime classes are `berth` and `berth-by-path`.
pub struct Kubernetes {
    bed: Bed,
    kubelet: RefCell<Option<Daemon>>,
    _control_plane: [Daemon; 2],
}

impl Deref for Kubernetes {
    type Target = Bed;

    fn deref(&self) -> &Bed {
        &self.bed
    }
}

impl Kubernetes {
    /// Starts one with a policy for kubelet's CPU manager: `none` or `static`.
    pub fn start(cpu_policy: &str) -> Result<Self> {
        let engines = &["runc-1.4", "kubernetes"];
        let bed = Bed::with(Options { engines, cri: true, ..Options::default() })?;
        bed.import_image("k8s.io")?;
        provide_network(&bed)?;
        configure(&bed, cpu_policy)?;
        let etcd = bed.daemon("etcd", &["etcd", "--data-dir", "/var/lib/etcd"])?;
        let api = bed.daemon("apiserver", &Vec::from_iter(API_SERVER.split_whitespace()))?;
        let cluster = Self { bed, kubelet: RefCell::default(), _control_plane: [etcd, api] };
        cluster.settle("apiserver", || cluster.kubectl("get namespace default", &[])?.ok())?;

        let class = read_example("runtimeclass.yaml")?;
        cluster.create(&format!("{class}---\n{}", class.replace("berth", "berth-by-path")))?;
        cluster.restart_kubelet()?;
        let ready = r#"{.status.conditions[?(@.type=="Ready")].status}"#;
        cluster.await_field(&format!("node/{NODE}"), ready, "True")?;
        Ok(cluster)
    }

    /// Kills kubelet if it runs, starts it, and returns when it serves.
    pub fn restart_kubelet(&self) -> Result<()> {
        self.kubelet.take().map_or(Ok(()), |kubelet| self.stop(kubelet, "KILL"))?;
        let command = format!(
            "kubelet --config /run/kube/kubelet.json --kubeconfig {KUBECONFIG} \
            --hostname-override {NODE} --node-ip {NODE_IP}"
        );
        let kubelet = self.daemon("kubelet", &Vec::from_iter(command.split_whitespace()))?;
        self.kubelet.replace(Some(kubelet));
        self.settle("kubelet", || self.ask_kubelet("pods")).map(drop)
    }

    /// Runs `kubectl` with `words`, split at spaces, followed by `rest` as it is.
    pub fn kubectl(&self, words: &str, rest: &[&str]) -> Result<Ran> {
        let kubectl = ["kubectl", "--kubeconfig", KUBECONFIG];
        self.run(&[&kubectl, &words.split_whitespace().collect::<Vec<_>>()[..], rest].concat())
    }

    /// Creates the objects of a manifest.
    pub fn create(&self, manifest: &str) -> Result<()> {
        self.write("/run/kube/manifest", manifest)?;
        self.kubectl("create --validate=false -f /run/kube/manifest", &[])?.ok().map(drop)
    }

    /// Creates a pod on the node. Its containers get the busybox image.
    pub fn create_pod(&self, name: &str, annotations: Value, mut spec: Value) -> Result<()> {
        (spec["nodeName"], spec["terminationGracePeriodSeconds"]) = (NODE.into(), 0.into());
        for list in ["initContainers", "containers"] {
            for container in spec.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten()
            {
                (container["image"], container["imagePullPolicy"]) = (IMAGE.into(), "Never".into());
            }
        }
        let metadata = json!({"name": name, "annotations": annotations});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
        self.create(&pod.to_string())
    }

    /// What a JSONPath template gives for an object such as `pod/db`.
    pub fn field(&self, object: &str, template: &str) -> Result<String> {
        self.kubectl("get", &[object, "-o", &format!("jsonpath={template}")])?.ok()
    }

    /// Waits until that is `expected`.
    pub fn await_field(&self, object: &str, template: &str, expected: &str) -> Result<()> {
        let holds = || {
            let found = self.field(object, template)?;
            ensure!(found == expected, "{template} of {object} is {found:?}, not {expected:?}");
            Ok(())
        };
        self.settle("kubelet", holds)
            .with_context(|| self.field(object, "{.status}").unwrap_or_default())
    }

    /// Reads a path of kubelet's own API, such as `stats/summary`.
    pub fn ask_kubelet(&self, path: &str) -> Result<Value> {
        let answer = self.kubectl("get --raw", &[&format!("/api/v1/nodes/{NODE}/proxy/{path}")])?;
        Ok(serde_json::from_str(&answer.ok()?)?)
    }

    /// [`eventually`], with the end of a daemon's log if it never comes to pass.
    fn settle<T>(&self, daemon: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let log = || self.sh(&format!("tail -n 15 /var/log/{daemon}.log")).unwrap_or_default();
        eventually(attempt).with_context(log)
    }
}

fn provide_network(bed: &Bed) -> Result<()> {
    let plugins = tools::engine_dir("cni")?.with_file_name("usr/lib/cni");
    let link = "cni0";
    bed.sh(&format!(
        "mkdir -p /run/cni; ln -s {plugins:?} /run/cni/bin
        ip link add {link} type bridge; ip address add {NODE_IP}/24 dev {link}; ip link set {link} up"
    ))?;
    let ipam = json!({"type": "host-local", "subnet": "10.88.0.0/24"});
    let bridge = json!({"type": "bridge", "bridge": link, "ipam": ipam});
    let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]});
    bed.write("/run/cni/conf/pods.conflist", network.to_string())
}

fn configure(bed: &Bed, cpu_policy: &str) -> Result<()> {
    let cluster = json!({"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true});
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "box", "cluster": cluster}],
        "users": [{"name": "box", "user": {"token": "test"}}],
        "contexts": [{"name": "box", "context": {"cluster": "box", "user": "box"}}],
        "current-context": "box",
    });
    bed.write(KUBECONFIG, kubeconfig.to_string())?;
    bed.write("/run/kube/tokens", "test,test,test,system:masters\n")?;
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": if bed.systemd { "systemd" } else { "cgroupfs" },
        "cpuManagerPolicy": cpu_policy,
        "reservedSystemCPUs": if cpu_policy == "static" { "0" } else { "" },
        "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
        "featureGates": {"KubeletCrashLoopBackOffMax": true},
        "evictionHard": {"memory.available": "1Mi"},
        "failSwapOn": false,
        "localStorageCapacityIsolation": false,
        "makeIPTablesUtilChains": false,
        "oomScoreAdj": 0,
        "resolvConf": "",
        "volumePluginDir": "/run/kube/plugins",
    });
    bed.write("/run/kube/kubelet.json", kubelet.to_string())?;
    let mut script =
        "openssl ecparam -name prime256v1 -genkey -noout -out /run/kube/key".to_owned();
    for (at, (name, value)) in SYSCTLS.iter().enumerate() {
        script += &format!(
            "; echo {value} >/run/kube/{at}; mount --bind /run/kube/{at} /proc/sys/{name}"
        );
    }
    bed.sh(&script).map(drop)
}
