//! Resolves the container ids on a command line.

use anyhow::{Result, bail};
use berth_config::Quoted;

use crate::inventory::Container;
use crate::output::text::short_list;

/// The containers that a subcommand applies to.
#[derive(clap::Args)]
pub struct Selection {
    /// Container ids, or prefixes of them [default: all]
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Only those in this containerd namespace
    #[arg(short, long)]
    namespace: Option<String>,
}

impl Selection {
    /// Fails unless each id matches exactly one container. Returns a filter that can be applied to
    /// later listings too.
    pub fn resolve(&self, containers: &[Container]) -> Result<impl Fn(&Container) -> bool + use<>> {
        let namespace = self.namespace.clone();
        let in_namespace =
            move |it: &Container| namespace.iter().all(|name| *name == it.claim.namespace);
        let names = || {
            let candidates = containers.iter().filter(|it| in_namespace(it));
            candidates.map(|it| (it.claim.namespace.as_str(), it.claim.id.as_str()))
        };
        let mut selected = Vec::new();
        for id in &self.ids {
            let Some((namespace, id)) = find(names(), id)? else {
                bail!("no container {} is running under berth", Quoted::new(id))
            };
            selected.push((namespace.to_owned(), id.to_owned()));
        }
        Ok(move |it: &Container| {
            let is_match =
                |(namespace, id): &(_, _)| (namespace, id) == (&it.claim.namespace, &it.claim.id);
            in_namespace(it) && (selected.is_empty() || selected.iter().any(is_match))
        })
    }
}

/// Finds the namespace and id whose id equals `prefix`, or else starts with it. Fails if several
/// match.
pub fn find<'a>(
    names: impl Iterator<Item = (&'a str, &'a str)>,
    prefix: &str,
) -> Result<Option<(&'a str, &'a str)>> {
    let mut names =
        Vec::from_iter(names.filter(|(_, id)| !prefix.is_empty() && id.starts_with(prefix)));
    let is_exact = names.iter().any(|(_, id)| *id == prefix);
    names.retain(|(_, id)| !is_exact || *id == prefix);
    if names.len() > 1 {
        let fix = if is_exact { "give --namespace" } else { "give more of the id" };
        let names = short_list(names.iter().map(|(namespace, id)| format!("{namespace}/{id}")));
        bail!("{} could be {names}; {fix}", Quoted::new(prefix));
    }
    Ok(names.pop())
}
