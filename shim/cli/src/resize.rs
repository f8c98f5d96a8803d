//! `berth resize`.

use anyhow::{Context, Result, ensure};
use berth_config::plain;
use berth_config::request::Resize;
use berth_config::settings::Settings;

use crate::arguments::parse_annotation;
use crate::inventory::{self, FIRST_RELEASE};
use crate::output::print;
use crate::selection;
use crate::shim_client::ShimClient;

/// Changes a running container's reservation, until its task ends
///
/// It keeps as many of its CPUs as it can, and its neighbours leave the new ones before it arrives.
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  berth resize shop-redis-1 cores=4\n  berth resize 3f9c cpuset=2-3\n  berth resize web cores=0   # makes it shared"
)]
pub struct Arguments {
    /// The container's id, a prefix of it, or its name
    id: String,
    /// Any of cores, cpuset, smt, numa, near and core-type, with the values of those annotations
    #[arg(value_name = "KEY=VALUE", required = true, value_parser = parse_annotation)]
    keys: Vec<(String, String)>,
    /// Its containerd namespace, needed only if several have the id
    #[arg(short, long)]
    namespace: Option<String>,
}

pub fn run(settings: &Settings, arguments: &Arguments, client: &dyn ShimClient) -> Result<()> {
    let keys = Resize::parse(arguments.keys.iter().map(|(key, value)| (&**key, &**value)))?;
    let containers = inventory::list(settings)?;
    let container = selection::one(&containers, arguments.namespace.as_deref(), &arguments.id)?;
    let title = container.title();
    let resize = || {
        let version = container.shim_version.as_ref();
        let version =
            version.context("the hooks have placed it, and a resize needs berth's shim")?;
        ensure!(version != FIRST_RELEASE, "its shim is of the older version {version}; restart it");
        Ok(client.resize(&container.shim_address().context("its shim has no socket")?, &keys)?)
    };
    resize().with_context(|| format!("resize {title}"))?;

    let now = inventory::list(settings)?;
    let now = now.iter().find(|it| it.claim.cgroup == container.claim.cgroup);
    let now = now.and_then(|it| Some((it.class(), it.cpus()?)));
    let (class, cpus) = now.with_context(|| format!("{title} has ended"))?;
    print(plain(format_args!("{title} is {class} on CPUs {cpus}.")) + "\n")
}
