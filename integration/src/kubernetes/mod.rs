//! A cluster of one node on top of a test environment's containerd: etcd, the API server and
//! kubelet, and on request the scheduler and the controller manager.

mod files;

use std::cell::RefCell;
use std::ops::Deref;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use self::files::{KUBECONFIG, NODE_IP};
use crate::{
    CommandOutput, Daemon, IMAGE, Options, RUNC_PROGRAM, SETTINGS, TestEnv, eventually, is_guest,
    read_example,
};

const NODE: &str = "node";
const ETCD: &str = "etcd --data-dir /var/lib/etcd --unsafe-no-fsync --heartbeat-interval 1000 --election-timeout 5000";
/// Collecting garbage less often saves time, which counts in the guest.
const GO_ENV: &str = "env GOGC=800";
/// The sandbox's network leads nowhere, so every address of it will do.
const API_SERVER: &str = "kube-apiserver --etcd-servers http://127.0.0.1:2379 --secure-port 443 \
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none --enable-priority-and-fairness=false \
    --tls-cert-file /run/kube/certificate --tls-private-key-file /run/kube/key --watch-cache=false \
    --token-auth-file /run/kube/tokens --authorization-mode RBAC --allow-privileged \
    --service-account-key-file /run/kube/key --service-account-signing-key-file /run/kube/key \
    --service-account-issuer test --service-cluster-ip-range 10.96.0.0/24 \
    --kubelet-preferred-address-types InternalIP --disable-admission-plugins TaintNodesByCondition";
/// Without the controller of nodes' lifecycles, a test can add a node that has no kubelet.
const CONTROLLER_MANAGER: &str = "kube-controller-manager --root-ca-file /run/kube/certificate \
    --controllers deployment,replicaset,daemonset,job,garbagecollector,serviceaccount,root-ca-cert-publisher";

/// The configuration of a [`Kubernetes`].
#[derive(Debug, Clone, Copy)]
pub struct ClusterOptions<'a> {
    /// The policy of kubelet's CPU manager: `none` or `static`.
    pub cpu_policy: &'a str,
    /// Whether the scheduler and the controller manager run.
    pub controllers: bool,
    /// See [`Options::cpus`].
    pub cpus: &'a str,
    /// See [`Options::wrapper`].
    pub wrapper: &'a [&'a str],
}

impl Default for ClusterOptions<'_> {
    fn default() -> Self {
        Self { cpu_policy: "none", controllers: false, cpus: "0-1", wrapper: &[] }
    }
}

/// A test environment whose Kubernetes node is ready. Its runtime classes are `berth` and
/// `berth-by-path`.
pub struct Kubernetes {
    env: TestEnv,
    kubelet: RefCell<Option<Daemon>>,
    control_plane: Vec<Daemon>,
    has_controllers: bool,
    last_kubectl: RefCell<String>,
}

impl Deref for Kubernetes {
    type Target = TestEnv;

    fn deref(&self) -> &TestEnv {
        &self.env
    }
}

impl Kubernetes {
    /// Starts one without controllers, with a policy for kubelet's CPU manager.
    pub fn start(cpu_policy: &str) -> Result<Self> {
        Self::with(ClusterOptions { cpu_policy, ..ClusterOptions::default() })
    }

    /// Starts one with the given options.
    pub fn with(options: ClusterOptions<'_>) -> Result<Self> {
        let ClusterOptions { cpu_policy, controllers, cpus, wrapper } = options;
        let programs = &[RUNC_PROGRAM, "kubernetes", "helm"];
        let env =
            TestEnv::with(Options { programs, cri: true, cpus, wrapper, ..Options::default() })?;
        env.import_image("k8s.io")?;
        files::provide_network(&env)?;
        files::configure(&env, cpu_policy)?;
        let mut cluster = Self {
            env,
            kubelet: RefCell::default(),
            control_plane: Vec::new(),
            has_controllers: controllers,
            last_kubectl: RefCell::default(),
        };
        cluster.add_daemon("etcd", ETCD)?;
        // Only a controller would make the service account that this admission plugin asks for.
        let without = if controllers { "" } else { ",ServiceAccount" };
        cluster.add_daemon("apiserver", &format!("{API_SERVER}{without}"))?;
        cluster
            .eventually_or_log("apiserver", || cluster.kubectl("get --raw /readyz", &[])?.ok())?;
        if controllers {
            let flags = format!("--kubeconfig {KUBECONFIG} --leader-elect=false --secure-port 0");
            cluster.add_daemon("scheduler", &format!("kube-scheduler {flags}"))?;
            cluster.add_daemon("controllers", &format!("{CONTROLLER_MANAGER} {flags}"))?;
            cluster.eventually_or_log("controllers", || {
                cluster.kubectl("get serviceaccount/default configmap/kube-root-ca.crt", &[])?.ok()
            })?;
        }

        let class = read_example("runtimeclass.yaml")?;
        cluster.create(&format!("{class}---\n{}", class.replace("berth", "berth-by-path")))?;
        cluster.restart_kubelet()?;
        let ready = r#"{.status.conditions[?(@.type=="Ready")].status}"#;
        cluster.await_field(&format!("node/{NODE}"), ready, "True")?;
        Ok(cluster)
    }

    fn add_daemon(&mut self, name: &str, command: &str) -> Result<()> {
        let command = format!("{GO_ENV} {command}");
        let daemon = self.daemon(name, &Vec::from_iter(command.split_whitespace()))?;
        self.control_plane.push(daemon);
        Ok(())
    }

    /// Starts `berth device-plugin`, whose output goes to `/var/log/plugin.log`.
    pub fn start_device_plugin(&self) -> Result<Daemon> {
        self.daemon("plugin", &["berth", "--config", SETTINGS, "device-plugin"])
    }

    /// Waits until the scheduler can see that the node has `count` of `berth.local/cores`.
    pub fn await_offer(&self, count: usize) -> Result<()> {
        let template = r"{.status.allocatable.berth\.local/cores}";
        self.await_field(&format!("node/{NODE}"), template, &count.to_string())
            .with_context(|| self.read("/var/log/plugin.log").unwrap_or_default())
    }

    /// Runs `helm` with `words`, split at spaces, followed by `rest` as it is.
    pub fn helm(&self, words: &str, rest: &[&str]) -> Result<CommandOutput> {
        let helm = ["helm", "--kubeconfig", KUBECONFIG];
        self.run(&[&helm, &words.split_whitespace().collect::<Vec<_>>()[..], rest].concat())
    }

    /// Kills kubelet if it runs, starts it, and waits until it answers.
    pub fn restart_kubelet(&self) -> Result<()> {
        self.kubelet.take().map_or(Ok(()), |kubelet| self.stop(kubelet, "KILL"))?;
        let command = format!(
            "{GO_ENV} kubelet --config /run/kube/kubelet.json --kubeconfig {KUBECONFIG} \
            --hostname-override {NODE} --node-ip {NODE_IP}"
        );
        let kubelet = self.daemon("kubelet", &Vec::from_iter(command.split_whitespace()))?;
        self.kubelet.replace(Some(kubelet));
        self.eventually_or_log("kubelet", || self.ask_kubelet("pods")).map(drop)
    }

    /// Runs `kubectl` with `words`, split at spaces, followed by `rest` as it is.
    pub fn kubectl(&self, words: &str, rest: &[&str]) -> Result<CommandOutput> {
        let kubectl = ["env", "GOGC=off", "kubectl", "--kubeconfig", KUBECONFIG];
        let command = [&kubectl, &words.split_whitespace().collect::<Vec<_>>()[..], rest].concat();
        // kubectl is slow to start, so a poll without a pause would leave the daemons no CPU.
        if self.last_kubectl.replace(command.join(" ")) == command.join(" ") {
            std::thread::sleep(Duration::from_millis(if is_guest() { 4000 } else { 100 }));
        }
        self.run(&command)
    }

    /// Creates the objects of a manifest.
    pub fn create(&self, manifest: &str) -> Result<()> {
        self.write("/run/kube/manifest", manifest)?;
        self.kubectl("create --validate=false -f /run/kube/manifest", &[])?.ok().map(drop)
    }

    /// Creates a pod, on the node unless there is a scheduler. Its containers get the busybox image.
    pub fn create_pod(&self, name: &str, annotations: Value, mut spec: Value) -> Result<()> {
        spec["terminationGracePeriodSeconds"] = u32::from(self.has_controllers).into();
        if !self.has_controllers {
            spec["nodeName"] = NODE.into();
        }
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
