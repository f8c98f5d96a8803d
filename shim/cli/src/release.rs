//! `berth release`.

use anyhow::{Result, bail, ensure};
use berth_cgroups::Layout;
use berth_config::settings::Settings;
use berth_config::{Quoted, plain};
use berth_ledger::{HoldName, Ledger};

use crate::output::print;
use crate::output::text::short_list;

/// Ends a hold that no container uses, so that its CPUs can be reserved again
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  berth release cache\n  berth release shop/cache   # a pod's")]
pub struct Arguments {
    /// The value of berth.hold. For a pod, POD-NAMESPACE/NAME
    name: String,
    /// Its containerd namespace, needed only if several have the name
    #[arg(short, long)]
    namespace: Option<String>,
}

pub fn run(settings: &Settings, Arguments { name, namespace }: &Arguments) -> Result<()> {
    let layout = Layout::detect()?;
    let mut ledger = Ledger::lock(&settings.state_dir, &layout)?;
    let is_meant = |hold: &HoldName| {
        hold.to_string() == name.trim() && namespace.as_ref().is_none_or(|it| *it == hold.namespace)
    };
    let (idle, mut users) = (ledger.idle_holds()?, ledger.live_claims()?);
    users.retain(|claim| claim.hold().is_some_and(is_meant));
    let is_used = |hold: &HoldName| users.iter().any(|claim| claim.hold() == Some(hold));
    let meant = Vec::from_iter(idle.iter().filter(|it| is_meant(it.name()) && !is_used(it.name())));

    let name = Quoted::new(name);
    match (meant.first(), users.first()) {
        (None, Some(user)) => bail!("hold {name} is in use by {}; stop that first", user.name()),
        (None, None) if idle.is_empty() => bail!("there is no hold {name}"),
        (None, None) => {
            let names = idle.iter().map(|it| format!("{} in {}", it.name(), it.name().namespace));
            bail!("there is no hold {name}; the idle ones are {}", short_list(names))
        }
        (Some(first), _) => ensure!(
            meant.iter().all(|it| it.name().namespace == first.name().namespace),
            "several namespaces have a hold {name}; give --namespace"
        ),
    }
    meant.iter().try_for_each(|hold| ledger.end_hold(hold, "berth release has ended its hold"))?;
    drop(ledger);
    let line = |hold: &&berth_ledger::Hold| {
        plain(format_args!("Hold {} has released CPUs {}.", hold.name(), hold.cpus())) + "\n"
    };
    print(String::from_iter(meant.iter().map(line)))
}
