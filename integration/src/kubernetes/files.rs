//! The network, the credentials and the configuration of a test's cluster.

use anyhow::Result;
use serde_json::json;

use crate::test_env::SOCKET;
use crate::{TestEnv, paths};

pub const NODE_IP: &str = "10.88.0.1";
pub const KUBECONFIG: &str = "/run/kube/config";
/// The address of the service `kubernetes`. There is no kube-proxy, so the node has it itself.
const API_SERVICE_IP: &str = "10.96.0.1";
/// Without one, a bridge takes that of a port, and pods cannot reach it for a while when the port goes.
const BRIDGE_MAC: &str = "02:00:00:00:00:01";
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

pub fn provide_network(env: &TestEnv) -> Result<()> {
    let plugins = paths::program_dir("cni")?.with_file_name("usr/lib/cni");
    let link = "cni0";
    env.sh(&format!(
        "mkdir -p /run/cni; ln -s {plugins:?} /run/cni/bin
        ip link add {link} address {BRIDGE_MAC} type bridge; ip address add {NODE_IP}/24 dev {link}; ip link set {link} up
        ip address add {API_SERVICE_IP}/32 dev {link}"
    ))?;
    let ipam = json!({"type": "host-local", "subnet": "10.88.0.0/24", "routes": [{"dst": "10.96.0.0/24"}]});
    let bridge = json!({"type": "bridge", "bridge": link, "ipam": ipam});
    let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]});
    env.write("/run/cni/conf/pods.conflist", network.to_string())
}

pub fn configure(env: &TestEnv, cpu_policy: &str) -> Result<()> {
    let cluster = json!({"server": "https://127.0.0.1:443", "insecure-skip-tls-verify": true});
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
        "nodeStatusUpdateFrequency": if paths::is_guest() { "10s" } else { "2s" },
        "oomScoreAdj": 0,
        "resolvConf": "",
        "tlsCertFile": "/run/kube/certificate",
        "tlsPrivateKeyFile": "/run/kube/key",
        "volumePluginDir": "/run/kube/plugins",
    });
    env.write("/run/kube/kubelet.json", kubelet.to_string())?;
    // The daemons would otherwise make RSA keys, which is slow in the guest.
    let mut script = format!(
        "openssl ecparam -name prime256v1 -genkey -noout -out /run/kube/key
        openssl req -x509 -key /run/kube/key -subj /CN=test -addext subjectAltName=IP:{API_SERVICE_IP} -out /run/kube/certificate"
    );
    for (at, (name, value)) in SYSCTLS.iter().enumerate() {
        script += &format!(
            "; echo {value} >/run/kube/{at}; mount --bind /run/kube/{at} /proc/sys/{name}"
        );
    }
    if env.systemd {
        // systemd enables the cpuset controller, which kubelet needs, only while a unit delegates it.
        // On a node, containerd's does.
        let unit =
            "[Unit]\nDefaultDependencies=no\n[Service]\nDelegate=yes\nExecStart=sleep infinity\n";
        env.write("/run/systemd/system/delegate.service", unit)?;
        script += "; systemctl start delegate";
    }
    env.sh(&script).map(drop)
}
