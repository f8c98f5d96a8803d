//! Pods, made through CRI as kubelet makes them.

use std::collections::HashMap;

use anyhow::Result;

use crate::grpc::{Connection, Proto, messages};
use crate::{CommandOutput, IMAGE, TestEnv, eventually};

/// Values of CRI's `NamespaceMode`. Pods share the network of the test's sandbox, so that no CNI
/// plugin is needed.
const NODE: i32 = 2;
const CONTAINER: i32 = 1;

messages! {
    Name { name: String = (string, tag = "1") }
    PodName {
        name: String = (string, tag = "1"),
        uid: String = (string, tag = "2"),
        namespace: String = (string, tag = "3"),
    }
    Namespaces { network: i32 = (int32, tag = "1"), pid: i32 = (int32, tag = "2") }
    PodSecurity { namespaces: Option<Namespaces> = (message, optional, tag = "1") }
    PodLinux {
        cgroup_parent: String = (string, tag = "1"),
        security: Option<PodSecurity> = (message, optional, tag = "2"),
    }
    PodConfig {
        metadata: Option<PodName> = (message, optional, tag = "1"),
        log_directory: String = (string, tag = "3"),
        annotations: HashMap<String, String> = (map = "string, string", tag = "7"),
        linux: Option<PodLinux> = (message, optional, tag = "8"),
    }
    RunPod { config: Option<PodConfig> = (message, optional, tag = "1"), handler: String = (string, tag = "2") }
    Resources { cpu_shares: i64 = (int64, tag = "3") }
    Security { namespaces: Option<Namespaces> = (message, optional, tag = "3") }
    Linux {
        resources: Option<Resources> = (message, optional, tag = "1"),
        security: Option<Security> = (message, optional, tag = "2"),
    }
    Config {
        metadata: Option<Name> = (message, optional, tag = "1"),
        image: Option<Name> = (message, optional, tag = "2"),
        command: Vec<String> = (string, repeated, tag = "3"),
        log_path: String = (string, tag = "11"),
        linux: Option<Linux> = (message, optional, tag = "15"),
    }
    Create {
        pod: String = (string, tag = "1"),
        config: Option<Config> = (message, optional, tag = "2"),
        pod_config: Option<PodConfig> = (message, optional, tag = "3"),
    }
    ExecSync {
        id: String = (string, tag = "1"),
        command: Vec<String> = (string, repeated, tag = "2"),
        timeout: i64 = (int64, tag = "3"),
    }
    ExecSyncResponse {
        stdout: String = (string, tag = "1"),
        stderr: String = (string, tag = "2"),
        status: i32 = (int32, tag = "3"),
    }
    Status { state: i32 = (int32, tag = "3"), exit_code: i32 = (int32, tag = "7") }
    ContainerStatusResponse { status: Option<Status> = (message, optional, tag = "1") }
}

/// A running pod whose cgroup parent is `/kubepods/NAME`, or the equivalent systemd slice.
pub struct Pod<'a> {
    env: &'a TestEnv,
    /// The id of its CRI pod sandbox.
    pub id: String,
    config: PodConfig,
}

/// A started container of a pod.
pub struct PodContainer<'a> {
    env: &'a TestEnv,
    /// Its id.
    pub id: String,
    log: String,
}

impl<'a> Pod<'a> {
    /// Runs a pod with the handler `berth` or `runc`. `env` must serve CRI, and have the image in
    /// the namespace `k8s.io`.
    pub fn run(
        env: &'a TestEnv,
        handler: &str,
        name: &str,
        annotations: &[(&str, &str)],
    ) -> Result<Self> {
        let security = Some(PodSecurity { namespaces: Some(namespaces()) });
        let cgroup_parent = if env.systemd {
            format!("kubepods-{name}.slice")
        } else {
            format!("/kubepods/{name}")
        };
        let config = PodConfig {
            metadata: Some(PodName {
                name: name.into(),
                uid: name.into(),
                namespace: "test".into(),
            }),
            log_directory: format!("/var/log/pods/{name}"),
            annotations: annotations
                .iter()
                .map(|&(key, value)| (key.into(), value.into()))
                .collect(),
            linux: Some(PodLinux { cgroup_parent, security }),
        };
        // CRI learns of an imported image a moment later, and would try to pull it until then.
        eventually(|| {
            let request = ImageStatus { inner: Some(Name { name: IMAGE.into() }) };
            let found: ImageStatus =
                env.connect()?.call("runtime.v1.ImageService/ImageStatus", &request)?;
            anyhow::ensure!(found.inner.is_some(), "CRI does not have the image");
            Ok(())
        })?;
        let pod: Name = call(
            env,
            "RunPodSandbox",
            &RunPod { config: Some(config.clone()), handler: handler.into() },
        )?;
        Ok(Self { env, id: pod.name, config })
    }

    /// Starts a container that requests `cpus` CPUs and runs a script.
    pub fn start(&self, name: &str, cpus: i64, script: &str) -> Result<PodContainer<'a>> {
        let resources = Some(Resources { cpu_shares: (cpus * 1024).max(2) });
        let config = Config {
            metadata: Some(Name { name: name.into() }),
            image: Some(Name { name: IMAGE.into() }),
            command: shell(script),
            log_path: format!("{name}.log"),
            linux: Some(Linux {
                resources,
                security: Some(Security { namespaces: Some(namespaces()) }),
            }),
        };
        std::fs::create_dir_all(self.env.path(&self.config.log_directory))?;
        let create = Create {
            pod: self.id.clone(),
            config: Some(config),
            pod_config: Some(self.config.clone()),
        };
        let container: Name = call(self.env, "CreateContainer", &create)?;
        call::<()>(self.env, "StartContainer", &container)?;
        Ok(PodContainer {
            env: self.env,
            id: container.name,
            log: format!("{}/{name}.log", self.config.log_directory),
        })
    }

    /// Stops and removes it, with its containers.
    pub fn remove(self) -> Result<()> {
        let id = Name { name: self.id };
        call::<()>(self.env, "StopPodSandbox", &id)?;
        call(self.env, "RemovePodSandbox", &id)
    }
}

impl PodContainer<'_> {
    /// Runs a script as an exec probe does. It is an error if that takes longer than `seconds`.
    pub fn probe(&self, script: &str, seconds: i64) -> Result<CommandOutput> {
        let response: ExecSyncResponse = call(
            self.env,
            "ExecSync",
            &ExecSync { id: self.id.clone(), command: shell(script), timeout: seconds },
        )?;
        Ok(CommandOutput {
            status: response.status as u32,
            stdout: response.stdout,
            stderr: response.stderr,
        })
    }

    /// Waits until CRI says that it has exited, and returns its code.
    pub fn wait(&self) -> Result<i32> {
        const EXITED: i32 = 2;
        eventually(|| {
            let response: ContainerStatusResponse =
                call(self.env, "ContainerStatus", &Name { name: self.id.clone() })?;
            let status = response.status.unwrap_or_default();
            anyhow::ensure!(status.state == EXITED, "the container is in state {}", status.state);
            Ok(status.exit_code)
        })
    }

    /// Its init's pid in the sandbox.
    pub fn pid(&self) -> Result<u32> {
        let file =
            format!("/run/containerd/io.containerd.runtime.v2.task/k8s.io/{}/init.pid", self.id);
        Ok(self.env.read(file)?.parse()?)
    }

    /// The lines of its log, without CRI's prefixes.
    pub fn log(&self) -> Result<Vec<String>> {
        Ok(self
            .env
            .read(&self.log)?
            .lines()
            .filter_map(|line| Some(line.splitn(4, ' ').nth(3)?.to_owned()))
            .collect())
    }
}

impl TestEnv {
    /// The cgroup driver that containerd 2 tells kubelet to use.
    pub fn cgroup_driver(&self) -> Result<&'static str> {
        let config: RuntimeConfig = eventually(|| call(self, "RuntimeConfig", &()))?;
        Ok(if config.linux.unwrap_or_default().driver == 0 { "systemd" } else { "cgroupfs" })
    }
}

messages! {
    ImageStatus { inner: Option<Name> = (message, optional, tag = "1") }
    LinuxConfig { driver: i32 = (int32, tag = "1") }
    RuntimeConfig { linux: Option<LinuxConfig> = (message, optional, tag = "1") }
}

fn namespaces() -> Namespaces {
    Namespaces { network: NODE, pid: CONTAINER }
}

fn shell(script: &str) -> Vec<String> {
    ["sh", "-c", script].map(str::to_owned).into()
}

fn call<A: Proto>(env: &TestEnv, method: &str, request: &impl Proto) -> Result<A> {
    let connection: Connection = env.connect()?;
    connection.call(&format!("runtime.v1.RuntimeService/{method}"), request)
}
