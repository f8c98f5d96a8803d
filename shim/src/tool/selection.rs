//! The containers that a command line names.

use anyhow::{Result, bail};
use berth_config::Quoted;

use super::inventory::Container;
use super::table::some_of;

/// Which containers a command is about.
#[derive(clap::Args)]
pub struct Selection {
    /// Containers' ids, or their beginnings [default: all]
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Only those in this containerd namespace
    #[arg(short, long)]
    namespace: Option<String>,
}

impl Selection {
    /// Fails unless each id is that of one container. The result selects the same ones later.
    pub fn resolve(&self, containers: &[Container]) -> Result<impl Fn(&Container) -> bool + use<>> {
        let namespace = self.namespace.clone();
        let is_within =
            move |it: &Container| namespace.iter().all(|name| *name == it.claim.namespace);
        let names = || {
            let within = containers.iter().filter(|it| is_within(it));
            within.map(|it| (it.claim.namespace.as_str(), it.claim.id.as_str()))
        };
        let mut chosen = Vec::new();
        for id in &self.ids {
            let Some((namespace, id)) = find(names(), id)? else {
                bail!("no container {} is running under berth", Quoted::new(id))
            };
            chosen.push((namespace.to_owned(), id.to_owned()));
        }
        Ok(move |it: &Container| {
            let is_it =
                |(namespace, id): &(_, _)| (namespace, id) == (&it.claim.namespace, &it.claim.id);
            is_within(it) && (chosen.is_empty() || chosen.iter().any(is_it))
        })
    }
}

/// The one namespace and id among `names` whose id is `typed`, or else begins with it.
pub fn find<'a>(
    names: impl Iterator<Item = (&'a str, &'a str)>,
    typed: &str,
) -> Result<Option<(&'a str, &'a str)>> {
    let mut names =
        Vec::from_iter(names.filter(|(_, id)| !typed.is_empty() && id.starts_with(typed)));
    let is_exact = names.iter().any(|(_, id)| *id == typed);
    names.retain(|(_, id)| !is_exact || *id == typed);
    if names.len() > 1 {
        let fix = if is_exact { "give --namespace" } else { "give more of the id" };
        let names = some_of(names.iter().map(|(namespace, id)| format!("{namespace}/{id}")));
        bail!("{} could be {names}; {fix}", Quoted::new(typed));
    }
    Ok(names.pop())
}
