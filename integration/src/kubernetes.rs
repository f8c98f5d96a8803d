//! A cluster of one node on top of a test environment's containerd: etcd, the API server and
//! kubelet.
//!
//! There is no scheduler and no controller, so a pod is bound to the node as it is created.

use std::cell::RefCell;
use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::test_env::SOCKET;
use crate::{CommandOutput, Daemon, IMAGE, Options, TestEnv, eventually, paths, read_example};

const NODE: &str = "node";
const NODE_IP: &str = "10.88.0.1";
const KUBECONFIG: &str = "/run/kube/config";
/// kubelet sets these unless they already have these values. Bind mounts make it see them, so the
/// host's stay unchanged.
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

/// A test environment whose Kubernetes node is ready. Its runtime classes are `berth` and
/// `berth-by-path`.
pub struct Kubernetes {
    env: TestEnv,
    kubelet: RefCell<Option<Daemon>>,
    _control_plane: [Daemon; 2],
}

impl Deref for Kubernetes {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.env
    }
}

impl Kubernetes {
    /// Starts one with a policy for kubelet's CPU manager: `none` or `static`.
    pub fn start(cpu_policy: &str) -> Result<Self> {
        let programs = &["runc-1.4", "kubernetes"];
        let env = TestEnv::with(Options { programs, cri: true, ..Options::default() })?;
        env.import_image("k8s.io")?;
        provide_network(&env)?;
        configure(&env, cpu_policy)?;
        let etcd = env.daemon("etcd", &["etcd", "--data-dir", "/var/lib/etcd"])?;
        let api = env.daemon("apiserver", &Vec::from_iter(API_SERVER.split_whitespace()))?;
        let cluster = Self { env, kubelet: RefCell::default(), _control_plane: [etcd, api] };
        cluster.eventually_or_log("apiserver", || {
            cluster.kubectl("get namespace default", &[])?.ok()
        })?;

        let class = read_example("runtimeclass.yaml")?;
        cluster.create(&format!("{class}---\n{}", class.replace("berth", "berth-by-path")))?;
        cluster.restart_kubelet()?;
        let ready = r#"{.status.conditions[?(@.type=="Ready")].status}"#;
        cluster.await_field(&format!("node/{NODE}"), ready, "True")?;
        Ok(cluster)
    }

    /// Kills kubelet if it runs, starts it, and waits until it answers.
    pub fn restart_kubelet(&self) -> Result<()> {
        self.kubelet.take().map_or(Ok(()), |kubelet| self.stop(kubelet, "KILL"))?;
        let command = format!(
            "kubelet --config /run/kube/kubelet.json --kubeconfig {KUBECONFIG} \
            --hostname-override {NODE} --node-ip {NODE_IP}"
        );
        let kubelet = self.daemon("kubelet", &Vec::from_iter(command.split_whitespace()))?;
        self.kubelet.replace(Some(kubelet));
        self.eventually_or_log("kubelet", || self.ask_kubelet("pods")).map(drop)
    }

    /// Runs `kubectl` with `words`, split at spaces, followed by `rest` as it is.
    pub fn kubectl(&self, words: &str, rest: &[&str]) -> Result<CommandOutput> {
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

    /// Evaluates a JSONPath template on an object such as `pod/db`.
    pub fn field(&self, object: &str, template: &str) -> Result<String> {
        self.kubectl("get", &[object, "-o", &format!("jsonpath={template}")])?.ok()
    }

    /// Waits until [`field`](Self::field) returns `expected`.
    pub fn await_field(&self, object: &str, template: &str, expected: &str) -> Result<()> {
        let matches = || {
            let found = self.field(object, template)?;
            ensure!(found == expected, "{template} of {object} is {found:?}, not {expected:?}");
            Ok(())
        };
        self.eventually_or_log("kubelet", matches)
            .with_context(|| self.field(object, "{.status}").unwrap_or_default())
    }

    /// Reads a path of kubelet's own API, such as `stats/summary`.
    pub fn ask_kubelet(&self, path: &str) -> Result<Value> {
        let answer = self.kubectl("get --raw", &[&format!("/api/v1/nodes/{NODE}/proxy/{path}")])?;
        Ok(serde_json::from_str(&answer.ok()?)?)
    }

    /// Like [`eventually`], but adds the end of a daemon's log to the error.
    fn eventually_or_log<T>(&self, daemon: &str, attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let log = || self.sh(&format!("tail -n 15 /var/log/{daemon}.log")).unwrap_or_default();
        eventually(attempt).with_context(log)
    }
}

fn provide_network(env: &TestEnv) -> Result<()> {
    let plugins = paths::program_dir("cni")?.with_file_name("usr/lib/cni");
    let link = "cni0";
    env.sh(&format!(
        "mkdir -p /run/cni; ln -s {plugins:?} /run/cni/bin
        ip link add {link} type bridge; ip address add {NODE_IP}/24 dev {link}; ip link set {link} up"
    ))?;
    let ipam = json!({"type": "host-local", "subnet": "10.88.0.0/24"});
    let bridge = json!({"type": "bridge", "bridge": link, "ipam": ipam});
    let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]});
    env.write("/run/cni/conf/pods.conflist", network.to_string())
}

fn configure(env: &TestEnv, cpu_policy: &str) -> Result<()> {
    let cluster = json!({"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true});
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "test"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    });
    env.write(KUBECONFIG, kubeconfig.to_string())?;
    env.write("/run/kube/tokens", "test,test,test,system:masters\n")?;
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{SOCKET}"),
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "cgroupDriver": if env.systemd { "systemd" } else { "cgroupfs" },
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
    env.write("/run/kube/kubelet.json", kubelet.to_string())?;
    let mut script =
        "openssl ecparam -name prime256v1 -genkey -noout -out /run/kube/key".to_owned();
    for (at, (name, value)) in SYSCTLS.iter().enumerate() {
        script += &format!(
            "; echo {value} >/run/kube/{at}; mount --bind /run/kube/{at} /proc/sys/{name}"
        );
    }
    env.sh(&script).map(drop)
}
