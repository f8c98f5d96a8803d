//! Checks berth's runtime in a running dockerd and in its `daemon.json`.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berth_sys::describe;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::finding::{Check, Finding};
use crate::host::daemon::Daemon;
use crate::setup::docker::{self, DaemonConfig};

const CHECK: Check = Check("docker");
const SOCKET: &str = "/var/run/docker.sock";
/// Generous, because dockerd runs several programs to report their versions.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BYTES: u64 = 16 << 20;

/// Part of the response to `GET /info`. It lists the runtimes without their types.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Info {
    default_runtime: String,
    runtimes: BTreeMap<String, IgnoredAny>,
}

pub fn check(daemon: &Daemon) -> Vec<Finding> {
    let file = docker::file_of(daemon);
    let config = DaemonConfig::read(&file);
    let Info { default_runtime: loaded, runtimes } = match query_info(daemon, &config) {
        Ok(info) => info,
        Err(error) => {
            let message = format!("ask dockerd for its runtimes: {}", describe(error.as_ref()));
            return vec![CHECK.warn(message, "see whether docker info works")];
        }
    };
    let flag = daemon.flags(&["default-runtime"]).pop();
    let configured = flag.or(config.default_runtime()).unwrap_or("runc");
    let is_removed = runtimes.contains_key("berth") && !config.has_runtime("berth");
    let is_berth = config.is_berth(&loaded) || (loaded == "berth" && is_removed);
    let is_stale = config.aliases().any(|alias| !runtimes.contains_key(alias))
        || (configured != loaded && (is_berth || config.is_berth(configured)))
        || is_removed;

    let mut findings = Vec::new();
    if is_stale {
        // A reload keeps the value of a key that was removed from the file (moby's
        // `reloadPlatform`).
        let verb = if is_berth || is_removed { "restart" } else { "reload" };
        let message = format!("dockerd has not loaded berth's configuration from {file:?}");
        findings.push(CHECK.warn(message, format!("systemctl {verb} docker")));
    }
    if !is_berth {
        findings.push(CHECK.warn(
            format!("the default runtime is {loaded:?}, whose containers stay on reserved CPUs"),
            "run berth setup docker --write --default, and reload Docker",
        ));
    } else if !is_stale {
        findings.push(CHECK.ok("berth is the default runtime"));
    }
    findings
}

fn query_info(daemon: &Daemon, config: &DaemonConfig) -> Result<Info> {
    let mut hosts = daemon.flags(&["H", "host"]);
    hosts.extend(config.hosts());
    let socket = match hosts.iter().find_map(|host| host.strip_prefix("unix://")) {
        Some(path) if !path.is_empty() => path,
        None if !hosts.is_empty() && !hosts.iter().any(|it| it.starts_with("fd://")) => {
            bail!("it has no Unix socket")
        }
        _ => SOCKET,
    };
    let mut stream =
        UnixStream::connect(socket).with_context(|| format!("connect to {socket:?}"))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    // With HTTP/1.0, the body is not chunked and ends when the connection closes.
    stream.write_all(b"GET /info HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
    let mut response = String::new();
    match stream.take(MAX_BYTES).read_to_string(&mut response) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("no answer in {} s", TIMEOUT.as_secs())
        }
        read => read?,
    };
    let (head, body) = response.split_once("\r\n\r\n").context("its answer is not HTTP")?;
    let status = head.lines().next().unwrap_or_default();
    ensure!(status.split(' ').nth(1) == Some("200"), "it says {status:?}");
    Ok(serde_json::from_str(body)?)
}
