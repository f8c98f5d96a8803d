//! Calls the shim's binary and socket directly, with requests that no tested containerd sends.

use std::io::Write;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use berth_integration::{Code, TestEnv, await_eq, eventually};
use containerd_shim_protos::api::{
    ConnectRequest, ConnectResponse, DeleteRequest, DeleteResponse, ShutdownRequest,
};
use containerd_shim_protos::bootstrap_api::{BootstrapParams, BootstrapResult};
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::types::introspection::RuntimeInfo;

use crate::assert_contains;

const TASK: &str = "containerd.task.v2.Task";

/// Runs the shim in the bundle `/run/tmp/ID`. Returns its stdout, or its stderr as the error.
fn shim(env: &TestEnv, id: &str, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
    let dir = format!("/run/tmp/{id}");
    env.write(
        format!("{dir}/config.json"),
        r#"{"annotations": {"io.kubernetes.cri.sandbox-id": "pod"}}"#,
    )?;
    let mut command =
        env.command([&["env", "-C", &dir, "containerd-shim-berth-v2"], arguments].concat());
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let _ = child.stdin.take().context("no pipe")?.write_all(input);
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success() && output.stderr.is_empty(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(output.stdout)
}

/// `start` as containerd 2.3 and later run it.
fn start(env: &TestEnv, id: &str, flags: &[&str]) -> Result<BootstrapResult> {
    let params = BootstrapParams {
        instance_id: id.into(),
        namespace: "default".into(),
        containerd_grpc_address: "/run/containerd/containerd.sock".into(),
        containerd_ttrpc_address: "/run/containerd/containerd.sock.ttrpc".into(),
        socket_dir: Some("/run/s".into()),
        ..Default::default()
    };
    let answer = shim(env, id, &[flags, &["start"]].concat(), &params.write_to_bytes()?)?;
    Ok(BootstrapResult::parse_from_bytes(&answer)?)
}

fn connect(env: &TestEnv, address: &str) -> Result<ttrpc::Client> {
    let socket = UnixStream::connect(env.path(address.trim_start_matches("unix://")))?;
    Ok(ttrpc::Client::new(socket.into_raw_fd())?)
}

fn call(
    client: &ttrpc::Client,
    service: &str,
    method: &str,
    payload: Vec<u8>,
) -> Result<Vec<u8>, Option<Code>> {
    let request = ttrpc::Request {
        service: service.into(),
        method: method.into(),
        payload,
        ..Default::default()
    };
    client.request(request).map(|response| response.payload).map_err(|error| match error {
        ttrpc::Error::RpcStatus(status) => Some(status.code()),
        _ => None,
    })
}

fn shut_down(client: &ttrpc::Client, id: &str) -> Result<()> {
    let request = ShutdownRequest { id: id.into(), ..Default::default() }.write_to_bytes()?;
    ensure!(call(client, TASK, "Shutdown", request).is_ok(), "Shutdown failed");
    Ok(())
}

fn await_no_server(env: &TestEnv) -> Result<()> {
    eventually(|| {
        ensure!(
            env.shims().is_empty() && env.sh("find /run/s ! -type d")?.is_empty(),
            "the server is still running"
        );
        Ok(())
    })
}

#[test]
fn version_and_info_describe_the_runtime() -> Result<()> {
    let env = TestEnv::new()?;
    let version = String::from_utf8(shim(&env, "c", &["-v"], b"")?)?;
    assert_eq!(version, format!("containerd-shim-berth-v2 {}\n", env!("CARGO_PKG_VERSION")));
    let info = RuntimeInfo::parse_from_bytes(&shim(&env, "c", &["-info"], b"")?)?;
    assert_eq!(info.name, berth_integration::BERTH);
    let decoded =
        env.ctr("plugins inspect-runtime --runtime", &[berth_integration::BERTH])?.ok()?;
    assert_contains(&decoded, r#""rro""#);
    Ok(())
}

#[test]
fn bootstrap_parameters_get_a_bootstrap_result_with_or_without_flags() -> Result<()> {
    let env = TestEnv::new()?;
    for flags in [&["-namespace", "default", "-id", "c"][..], &[]] {
        let result = start(&env, "c", flags)?;
        assert_eq!((result.version, &*result.protocol), (2, "ttrpc"));
        assert!(result.address.starts_with("unix:///run/s/"), "{}", result.address);
        assert_eq!(env.read("/run/tmp/c/address")?, result.address);

        let client = connect(&env, &result.address)?;
        let answer = call(&client, TASK, "Connect", ConnectRequest::new().write_to_bytes()?)
            .ok()
            .context("Connect")?;
        assert_eq!(ConnectResponse::parse_from_bytes(&answer)?.shim_pid, env.shims()[0].pid);
        shut_down(&client, "c")?;
        await_no_server(&env)?;
    }
    let mismatch = start(&env, "c", &["-id", "other"]).err().context("start succeeded")?;
    assert_contains(&mismatch.to_string(), r#"-id is "other""#);
    Ok(())
}

#[test]
fn a_pods_server_stays_for_a_container_between_its_start_and_its_create() -> Result<()> {
    let env = TestEnv::new()?;
    let address = start(&env, "first", &[])?.address;
    assert_eq!(start(&env, "second", &[])?.address, address);
    assert_eq!(env.shims().len(), 1);
    shut_down(&connect(&env, &address)?, "first")?;
    let deleted = DeleteResponse::parse_from_bytes(&shim(&env, "first", &["delete"], b"")?)?;
    assert_eq!(deleted.exit_status, 137);
    shut_down(&connect(&env, &address)?, "second")?;
    await_no_server(&env)
}

#[test]
fn what_is_unknown_or_broken_gets_a_status_and_the_server_carries_on() -> Result<()> {
    let env = TestEnv::new()?;
    let address = start(&env, "c", &[])?.address;
    let mut garbage_client = UnixStream::connect(env.path(address.trim_start_matches("unix://")))?;
    garbage_client.write_all(&[0xff; 64])?;

    let client = connect(&env, &address)?;
    let code = |service, method, payload: &[u8]| {
        call(&client, service, method, payload.to_vec()).err().flatten()
    };
    assert_eq!(code("containerd.task.v3.Task", "Connect", b""), Some(Code::UNIMPLEMENTED));
    assert_eq!(code(TASK, "Teleport", b""), Some(Code::UNIMPLEMENTED));
    assert_eq!(code(TASK, "State", b"\xff\xff"), Some(Code::INVALID_ARGUMENT));
    for method in [
        "State",
        "Start",
        "Wait",
        "Kill",
        "Delete",
        "Exec",
        "Pids",
        "Pause",
        "Resume",
        "ResizePty",
        "CloseIO",
        "Update",
        "Stats",
    ] {
        assert_eq!(code(TASK, method, b"\x0a\x01x"), Some(Code::NOT_FOUND), "{method}");
    }
    shut_down(&client, "c")?;
    await_no_server(&env)
}

/// This happens when containerd's client dies during `Delete`: containerd stays connected, and
/// never calls `Shutdown`.
#[test]
fn an_empty_server_exits_without_a_shutdown_call() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec("exit 3")?)?;
    assert_eq!(task.wait()?, 3);
    let address = env.read(format!("{}/address", env.bundle("c")))?;
    let request = DeleteRequest { id: "c".into(), ..Default::default() }.write_to_bytes()?;
    ensure!(call(&connect(&env, &address)?, TASK, "Delete", request).is_ok(), "Delete failed");
    env.assert_clean()
}

#[test]
fn the_shim_ignores_sigpipe_and_fills_standard_descriptors_that_are_closed() -> Result<()> {
    let env = TestEnv::new()?;
    // `-info` waits for the end of its input.
    let pid = env
        .sh("mkfifo /run/input; containerd-shim-berth-v2 -info <>/run/input >&- 2>&- & echo $!")?;
    let outputs = || env.sh(&format!("readlink /proc/{pid}/fd/1 /proc/{pid}/fd/2"));
    await_eq(outputs, "/dev/null\n/dev/null".to_owned())?;
    let ignores_sigpipe = || {
        let mask = env.sh(&format!("sed -n 's/^SigIgn:.//p' /proc/{pid}/status"))?;
        Ok(u64::from_str_radix(&mask, 16)? & 1 << (libc::SIGPIPE - 1) != 0)
    };
    await_eq(ignores_sigpipe, true)
}
