//! The messages of containerd's API, and its events.

use anyhow::Result;
use containerd_shim_protos::events::task as event;
use containerd_shim_protos::protobuf::Message;

use crate::TestEnv;
use crate::grpc::{Connection, ResponseStream, messages};

messages! {
    Any { type_url: String = (string, tag = "1"), value: Vec<u8> = (bytes = "vec", tag = "2") }
    Runtime { name: String = (string, tag = "1") }
    Container {
        id: String = (string, tag = "1"),
        runtime: Option<Runtime> = (message, optional, tag = "4"),
        spec: Option<Any> = (message, optional, tag = "5"),
    }
    CreateContainer { container: Option<Container> = (message, optional, tag = "1") }
    Mount {
        kind: String = (string, tag = "1"),
        source: String = (string, tag = "2"),
        options: Vec<String> = (string, repeated, tag = "4"),
    }
    CreateTask {
        id: String = (string, tag = "1"),
        rootfs: Vec<Mount> = (message, repeated, tag = "3"),
        stdin: String = (string, tag = "4"),
        stdout: String = (string, tag = "5"),
        stderr: String = (string, tag = "6"),
        terminal: bool = (bool, tag = "7"),
        checkpoint: Option<Vec<u8>> = (bytes = "vec", optional, tag = "8"),
        options: Option<Any> = (message, optional, tag = "9"),
    }
    CheckpointTask { id: String = (string, tag = "1"), options: Option<Any> = (message, optional, tag = "3") }
    CheckpointResponse { descriptors: Vec<Vec<u8>> = (bytes = "vec", repeated, tag = "1") }
    RuncOptions {
        no_pivot_root: bool = (bool, tag = "1"),
        no_new_keyring: bool = (bool, tag = "2"),
        shim_cgroup: String = (string, tag = "3"),
        binary_name: String = (string, tag = "6"),
        root: String = (string, tag = "7"),
        systemd_cgroup: bool = (bool, tag = "9"),
    }
    CreateResponse { pid: u32 = (uint32, tag = "2") }
    Exec {
        id: String = (string, tag = "1"),
        stdin: String = (string, tag = "2"),
        stdout: String = (string, tag = "3"),
        stderr: String = (string, tag = "4"),
        terminal: bool = (bool, tag = "5"),
        spec: Option<Any> = (message, optional, tag = "6"),
        exec_id: String = (string, tag = "7"),
    }
    // The layout that most task requests share: the two ids, then up to two numbers or flags.
    ProcessRequest {
        id: String = (string, tag = "1"),
        exec_id: String = (string, tag = "2"),
        third: u32 = (uint32, tag = "3"),
        fourth: u32 = (uint32, tag = "4"),
    }
    Number { value: u32 = (uint32, tag = "1") }
    DeleteResponse { status: u32 = (uint32, tag = "3") }
    State {
        pid: u32 = (uint32, tag = "3"),
        /// 1 created, 2 running, 3 stopped, 4 paused.
        status: i32 = (int32, tag = "4"),
        exit_status: u32 = (uint32, tag = "9"),
    }
    GetResponse { process: Option<State> = (message, optional, tag = "1") }
    Pids { processes: Vec<Number> = (message, repeated, tag = "1") }
    Update { id: String = (string, tag = "1"), resources: Option<Any> = (message, optional, tag = "2") }
    Filters { filters: Vec<String> = (string, repeated, tag = "1") }
    Metric { data: Option<Any> = (message, optional, tag = "3") }
    Metrics { metrics: Vec<Metric> = (message, repeated, tag = "1") }
    Envelope { topic: String = (string, tag = "3"), event: Option<Any> = (message, optional, tag = "4") }
    Publish { topic: String = (string, tag = "1"), event: Option<Any> = (message, optional, tag = "2") }
}

impl Any {
    /// A part of an OCI spec, such as `Process`.
    pub fn oci(name: &str, json: &serde_json::Value) -> Option<Self> {
        let type_url = format!("types.containerd.io/opencontainers/runtime-spec/1/{name}");
        Some(Self { type_url, value: json.to_string().into() })
    }
}

/// A task event's topic without `/tasks/`. For an exit, the process id and exit status follow.
pub type Event = String;

/// A subscription to containerd's task events.
pub struct Events {
    first: Option<Envelope>,
    stream: ResponseStream<Envelope>,
}

impl Events {
    /// Returns once the subscription is active.
    pub fn subscribe(env: &TestEnv) -> Result<Self> {
        const SERVICE: &str = "containerd.services.events.v1.Events";
        let connection = env.connect()?;
        let filters =
            Filters { filters: vec![r#"topic~="^/tasks/""#.into(), r#"topic=="/ping""#.into()] };
        // containerd's `Subscribe` (plugins/services/events) sends no acknowledgement, so this
        // publishes events until one comes back.
        let socket = env.path(crate::test_env::SOCKET);
        let (stop, stopped) = std::sync::mpsc::channel::<()>();
        let pinger = std::thread::spawn(move || {
            let connection = Connection::open(&socket)?;
            let ping = Publish { topic: "/ping".into(), event: Some(Any::default()) };
            let pause = std::time::Duration::from_millis(5);
            while stopped.recv_timeout(pause) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                connection.call::<_, ()>(&format!("{SERVICE}/Publish"), &ping)?;
            }
            anyhow::Ok(())
        });
        let mut stream = connection.stream(&format!("{SERVICE}/Subscribe"), &filters)?;
        let first = stream.next()?;
        drop(stop);
        pinger.join().map_err(|_| anyhow::anyhow!("the pinger panicked"))??;
        Ok(Self { first: Some(first), stream })
    }

    /// The events up to and including the first that starts with `last`.
    pub fn until(&mut self, last: &str) -> Result<Vec<Event>> {
        Ok(self.until_of("", last)?.into_iter().map(|(_, event)| event).collect())
    }

    /// Like [`until`](Self::until), but also returns each event's container id. Unless `container`
    /// is empty, only an event of that container ends the list.
    pub fn until_of(&mut self, container: &str, last: &str) -> Result<Vec<(String, Event)>> {
        let mut events = Vec::new();
        let is_last = |(id, event): &(String, Event)| {
            event.starts_with(last) && [id, ""].contains(&container)
        };
        while !events.last().is_some_and(is_last) {
            let Envelope { topic, event } =
                self.first.take().map_or_else(|| self.stream.next(), Ok)?;
            let Some(topic) = topic.strip_prefix("/tasks/") else { continue };
            let bytes = event.unwrap_or_default().value;
            let event = match topic {
                "exit" => {
                    let exit = event::TaskExit::parse_from_bytes(&bytes)?;
                    format!("exit {} {}", exit.id, exit.exit_status)
                }
                topic => topic.to_owned(),
            };
            // Field 1 of every task event is the container id, and `TaskOOM` has no other field.
            events.push((event::TaskOOM::parse_from_bytes(&bytes)?.container_id, event));
        }
        Ok(events)
    }
}
