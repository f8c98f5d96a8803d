//! `berth metrics`.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use berth_config::{Settings, is_unprintable};
use serde_json::json;

use super::figures::{self, Subject};
use super::{accounts, http, inventory, print};

/// Prints the containers' figures in Prometheus's text format, or serves them
///
/// What was not measured has no sample.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  berth metrics\n  berth metrics --listen 127.0.0.1:9750")]
pub struct Arguments {
    /// Serve /metrics at IP:PORT. PORT alone is for this host only, and :PORT for every address
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    listen: Option<SocketAddr>,
}

pub fn run(settings: &Settings, arguments: &Arguments) -> Result<()> {
    // A server that could never answer fails here.
    let text = exposition(settings)?;
    match arguments.listen {
        Some(address) => http::serve(address, || exposition(settings)),
        None => print(text),
    }
}

fn exposition(settings: &Settings) -> Result<String> {
    let containers = inventory::list(settings)?;
    let accounts = accounts::of(&containers)?;
    let names = containers.iter().map(|it| Ok(labels(&serde_json::to_value(&it.identity)?)));
    let names = names.collect::<Result<Vec<_>>>()?;
    let infos = containers.iter().zip(&names).map(|(it, names)| {
        let more = json!({"class": it.class(), "cpus": it.cpus(), "engine": it.engine});
        (format!("{names},{}", labels(&more)), 1.0)
    });
    let mut text = family("container_info", "The container's class, CPUs and engine.", infos);
    for figure in figures::ALL {
        let subjects = containers.iter().zip(&accounts).zip(&names);
        let samples = subjects.filter_map(|((container, account), names)| {
            Some((names.clone(), (figure.read)(&Subject { container, account: account.as_ref() })?))
        });
        text += &family(figure.name, figure.help, samples);
    }
    Ok(text)
}

fn family(name: &str, help: &str, samples: impl Iterator<Item = (String, f64)>) -> String {
    let samples = String::from_iter(
        samples.map(|(labels, value)| format!("berth_{name}{{{labels}}} {value}\n")),
    );
    if samples.is_empty() {
        return samples;
    }
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP berth_{name} {help}\n# TYPE berth_{name} {kind}\n{samples}")
}

/// From the strings of an object. The format has no escape for other control characters, and the
/// text may well go to a terminal.
fn labels(object: &serde_json::Value) -> String {
    let label = |(name, value): (&String, &serde_json::Value)| {
        let value = value.as_str()?.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Some(format!("{name}=\"{}\"", value.replace(is_unprintable, "\u{fffd}")))
    };
    Vec::from_iter(object.as_object().into_iter().flatten().filter_map(label)).join(",")
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let on = |ip: Ipv4Addr, port: &str| port.parse::<u16>().ok().map(|port| (ip, port).into());
    let address = match text.trim().split_once(':') {
        None => on(Ipv4Addr::LOCALHOST, text.trim()),
        Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
        Some(("", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some(_) => text.trim().parse().ok(),
    };
    address.ok_or("give IP:PORT, such as 127.0.0.1:9750 or [::1]:9750")
}
