//! The binary and its socket, addressed directly, for what no containerd here would send.

use std::io::Write;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use berth_integration::{Bed, Code, eventually};
use containerd_shim_protos::api::{
    ConnectRequest, ConnectResponse, DeleteRequest, DeleteResponse, ShutdownRequest,
};
use containerd_shim_protos::bootstrap_api::{BootstrapParams, BootstrapResult};
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::types::introspection::RuntimeInfo;

use crate::assert_contains;

const TASK: &str = "containerd.task.v2.Task";

/// Runs the shim in the bundle `/run/tmp/ID`, and returns its output or its complaint.
fn shim(bed: &Bed, id: &str, arguments: &[&str], input: &[u8]) -> Result<Vec<u8>> {
    let dir = format!("/run/tmp/{id}");
    bed.write(
        format!("{dir}/config.json"),
        r#"{"annotations": {"io.kubernetes.cri.sandbox-id": "pod"}}"#,
    )?;
    let mut command =
        bed.command([&["env", "-C", &dir, "containerd-shim-berth-v2"], arguments].concat());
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
fn start(bed: &Bed, id: &str, flags: &[&str]) -> Result<BootstrapResult> {
    let params = BootstrapParams {
        instance_id: id.into(),
        namespace: "default".into(),
        containerd_grpc_address: "/run/containerd/containerd.sock".into(),
        containerd_ttrpc_address: "/run/containerd/containerd.sock.ttrpc".into(),
        socket_dir: Some("/run/s".into()),
        ..Default::default()
    };
    let answer = shim(bed, id, &[flags, &["start"]].concat(), &params.write_to_bytes()?)?;
    Ok(BootstrapResult::parse_from_bytes(&answer)?)
}

fn connect(bed: &Bed, address: &str) -> Result<ttrpc::Client> {
    let socket = UnixStream::connect(bed.path(address.trim_start_matches("unix://")))?;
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

fn await_no_server(bed: &Bed) -> Result<()> {
    eventually(|| {
        ensure!(
            bed.shims().is_empty() && bed.sh("find /run/s ! -type d")?.is_empty(),
            "the server stays"
        );
        Ok(())
    })
}

#[test]
fn version_and_info_describe_the_runtime() -> Result<()> {
    let bed = Bed::new()?;
    let version = String::from_utf8(shim(&bed, "c", &["-v"], b"")?)?;
    assert_eq!(version, format!("containerd-shim-berth-v2 {}\n", env!("CARGO_PKG_VERSION")));
    let info = RuntimeInfo::parse_from_bytes(&shim(&bed, "c", &["-info"], b"")?)?;
    assert_eq!(info.name, berth_integration::BERTH);
    let decoded =
        bed.ctr("plugins inspect-runtime --runtime", &[berth_integration::BERTH])?.ok()?;
    assert_contains(&decoded, r#""rro""#);
    Ok(())
}

#[test]
fn bootstrap_parameters_are_answered_in_kind_with_or_without_flags() -> Result<()> {
    let bed = Bed::new()?;
    for flags in [&["-namespace", "default", "-id", "c"][..], &[]] {
        let result = start(&bed, "c", flags)?;
        assert_eq!((result.version, &*result.protocol), (2, "ttrpc"));
        assert!(result.address.starts_with("unix:///run/s/"), "{}", result.address);
        assert_eq!(bed.read("/run/tmp/c/address")?, result.address);

        let client = connect(&bed, &result.address)?;
        let answer = call(&client, TASK, "Connect", ConnectRequest::new().write_to_bytes()?)
            .ok()
            .context("Connect")?;
        assert_eq!(ConnectResponse::parse_from_bytes(&answer)?.shim_pid, bed.shims()[0].pid);
        shut_down(&client, "c")?;
        await_no_server(&bed)?;
    }
    let mismatch = start(&bed, "c", &["-id", "other"]).err().context("start succeeded")?;
    assert_contains(&mismatch.to_string(), r#"-id is "other""#);
    Ok(())
}

#[test]
fn a_pods_server_stays_for_a_container_between_its_start_and_its_create() -> Result<()> {
    let bed = Bed::new()?;
    let address = start(&bed, "first", &[])?.address;
    assert_eq!(start(&bed, "second", &[])?.address, address);
    assert_eq!(bed.shims().len(), 1);
    shut_down(&connect(&bed, &address)?, "first")?;
    let deleted = DeleteResponse::parse_from_bytes(&shim(&bed, "first", &["delete"], b"")?)?;
    assert_eq!(deleted.exit_status, 137);
    shut_down(&connect(&bed, &address)?, "second")?;
    await_no_server(&bed)
}

#[test]
fn what_is_unknown_or_broken_gets_a_status_and_the_server_carries_on() -> Result<()> {
    let bed = Bed::new()?;
    let address = start(&bed, "c", &[])?.address;
    let mut rude = UnixStream::connect(bed.path(address.trim_start_matches("unix://")))?;
    rude.write_all(&[0xff; 64])?;

    let client = connect(&bed, &address)?;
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
    await_no_server(&bed)
}

/// As when containerd's client dies during `Delete`: containerd stays connected, and says no more.
#[test]
fn a_server_that_is_emptied_and_never_shut_down_leaves() -> Result<()> {
    let bed = Bed::new()?;
    let task = bed.launch("c", &bed.spec("exit 3")?)?;
    assert_eq!(task.wait()?, 3);
    let address = bed.read(format!("{}/address", bed.bundle("c")))?;
    let request = DeleteRequest { id: "c".into(), ..Default::default() }.write_to_bytes()?;
    ensure!(call(&connect(&bed, &address)?, TASK, "Delete", request).is_ok(), "Delete failed");
    bed.assert_clean()
}
