//! `berth metrics`.

mod format;
mod node;
mod server;

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use berth_cgroups::Layout;
use berth_config::settings::Settings;
use serde_json::json;

use self::format::{family, labels};
pub use self::node::node_metric_descriptions;
use crate::container_metrics::{self, MetricSource};
use crate::output::print;
use crate::shim_client::ShimClient;
use crate::{counters, inventory};

/// Prints the metrics of the containers and the host in Prometheus's text format, or serves them
///
/// A value that was not measured has no sample.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  berth metrics\n  berth metrics --listen 127.0.0.1:9750")]
pub struct Arguments {
    /// Serve /metrics at IP:PORT. PORT alone is for this host only, and :PORT for every address
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    listen: Option<SocketAddr>,
}

pub fn run(settings: &Settings, arguments: &Arguments, client: &dyn ShimClient) -> Result<()> {
    // Runs before listening too, so that a server that could never respond fails at startup.
    let text = exposition(settings, client)?;
    match arguments.listen {
        Some(address) => server::serve(address, || exposition(settings, client)),
        None => print(text),
    }
}

fn exposition(settings: &Settings, client: &dyn ShimClient) -> Result<String> {
    let layout = Layout::detect()?;
    let snapshot = inventory::take_snapshot(settings, &layout)?;
    let containers = inventory::from_snapshot(&snapshot, &layout)?;
    let counters = counters::fetch(&containers, client)?;
    let identity_labels =
        containers.iter().map(|it| Ok(labels(&serde_json::to_value(&it.identity)?)));
    let identity_labels = identity_labels.collect::<Result<Vec<_>>>()?;
    let infos = containers.iter().zip(&identity_labels).map(|(it, identity_labels)| {
        let info = json!({"class": it.class(), "cpus": it.cpus(), "engine": it.engine});
        (format!("{identity_labels},{}", labels(&info)), 1.0)
    });
    let mut text = family("container_info", "The container's class, CPUs and engine.", infos);
    for metric in container_metrics::ALL {
        let sources = containers.iter().zip(&counters).zip(&identity_labels);
        let samples = sources.filter_map(|((container, counters), labels)| {
            let source = MetricSource { container, counters: counters.as_ref() };
            Some((labels.clone(), (metric.read)(&source)?))
        });
        text += &family(metric.name, metric.help, samples);
    }
    Ok(text + &node::exposition(settings, &snapshot, &containers, &identity_labels)?)
}

fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let on = |ip: Ipv4Addr, port: &str| port.parse::<u16>().ok().map(|port| (ip, port).into());
    let address = match text.trim().split_once(':') {
        None => on(Ipv4Addr::LOCALHOST, text.trim()),
        Some(("localhost", port)) => on(Ipv4Addr::LOCALHOST, port),
        Some(("", port)) => on(Ipv4Addr::UNSPECIFIED, port),
        Some(_) => text.trim().parse().ok(),
    };
    address.ok_or("give IP:PORT, such as 127.0.0.1:9750 or [::1]:9750")
}
