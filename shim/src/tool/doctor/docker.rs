//! berth's runtime in a running dockerd, and in its file.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Check, Finding};
use crate::fault::describe;
use crate::tool::setup::daemon::Daemon;
use crate::tool::setup::docker::{self, Settings};

const CHECK: Check = Check("docker");
const SOCKET: &str = "/var/run/docker.sock";
/// To answer, dockerd runs several programs for their versions.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BYTES: u64 = 16 << 20;

/// Of `docker info`. It names the runtimes without their types.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Info {
    default_runtime: String,
    runtimes: BTreeMap<String, IgnoredAny>,
}

pub fn check(daemon: &Daemon) -> Vec<Finding> {
    let file = docker::file_of(daemon);
    let settings = Settings::read(&file);
    let Info { default_runtime: loaded, runtimes } = match ask(daemon, &settings) {
        Ok(info) => info,
        Err(error) => {
            let message = format!("ask dockerd for its runtimes: {}", describe(&error));
            return vec![CHECK.warn(message, "see whether docker info works")];
        }
    };
    let flag = daemon.flags(&["default-runtime"]).pop();
    let written = flag.or(settings.default_runtime()).unwrap_or("runc");
    let is_removed = runtimes.contains_key("berth") && !settings.has_runtime("berth");
    let is_berth = settings.is_berth(&loaded) || (loaded == "berth" && is_removed);
    let is_stale = settings.aliases().any(|alias| !runtimes.contains_key(alias))
        || (written != loaded && (is_berth || settings.is_berth(written)))
        || is_removed;

    let mut findings = Vec::new();
    if is_stale {
        // A reload keeps the value of a key that the file no longer has.
        let verb = if is_berth || is_removed { "restart" } else { "reload" };
        let message = format!("dockerd has not loaded what {file:?} says of berth");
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

fn ask(daemon: &Daemon, settings: &Settings) -> Result<Info> {
    let mut hosts = daemon.flags(&["H", "host"]);
    hosts.extend(settings.hosts());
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
    // In this version of HTTP, the body is not chunked and ends with the connection.
    stream.write_all(b"GET /info HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
    let mut answer = String::new();
    match stream.take(MAX_BYTES).read_to_string(&mut answer) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            bail!("no answer in {} s", TIMEOUT.as_secs())
        }
        read => read?,
    };
    let (head, body) = answer.split_once("\r\n\r\n").context("its answer is not HTTP")?;
    let status = head.lines().next().unwrap_or_default();
    ensure!(status.split(' ').nth(1) == Some("200"), "it says {status:?}");
    Ok(serde_json::from_str(body)?)
}
