//! `berth metrics`.

mod address;
mod format;
mod node;
mod server;

use anyhow::Result;
use berth_cgroups::Layout;
use berth_config::settings::{Settings, Source};
use serde_json::json;

use self::address::Address;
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
    #[arg(long, value_name = "ADDRESS", value_parser = Address::parse)]
    listen: Option<Address>,
}

pub fn run(source: &Source, arguments: &Arguments, client: &dyn ShimClient) -> Result<()> {
    // Runs before listening too, so that a server that could never respond fails at startup.
    let text = exposition(source, client)?;
    match arguments.listen {
        Some(address) => server::serve(address.listen()?, || exposition(source, client)),
        None => print(text),
    }
}

fn exposition(source: &Source, client: &dyn ShimClient) -> Result<String> {
    let settings = &Settings::load(source)?;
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
