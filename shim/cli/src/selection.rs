//! Resolves the container ids and names on a command line.

use anyhow::{Result, bail};
use berth_config::Quoted;

use crate::inventory::Container;
use crate::output::text::short_list;

/// The containers that a subcommand applies to.
#[derive(clap::Args)]
pub struct Selection {
    /// Container ids, prefixes of them, or names [default: all]
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Only those in this containerd namespace
    #[arg(short, long)]
    namespace: Option<String>,
}

impl Selection {
    pub fn has_ids(&self) -> bool {
        !self.ids.is_empty()
    }

    /// Fails unless each word matches a container. Returns a filter that can be applied to later
    /// listings too.
    pub fn resolve(&self, containers: &[Container]) -> Result<impl Fn(&Container) -> bool + use<>> {
        let (namespace, mut selected) = (self.namespace.clone(), Vec::new());
        for word in &self.ids {
            let found = matching(containers, namespace.as_deref(), word)?;
            selected
                .extend(found.iter().map(|it| (it.claim.namespace.clone(), it.claim.id.clone())));
        }
        Ok(move |it: &Container| {
            let is_match =
                |(namespace, id): &(_, _)| (namespace, id) == (&it.claim.namespace, &it.claim.id);
            namespace.iter().all(|name| *name == it.claim.namespace)
                && (selected.is_empty() || selected.iter().any(is_match))
        })
    }
}

/// The one container that `word` stands for. That is changed, so a prefix does not win over a name.
pub fn one<'a>(
    containers: &'a [Container],
    namespace: Option<&str>,
    word: &str,
) -> Result<&'a Container> {
    let in_namespace = |it: &&Container| namespace.is_none_or(|name| name == it.claim.namespace);
    let mut found = matching(containers, namespace, word)?;
    if found.iter().all(|it| it.claim.id != word && !is_called(it, word)) {
        found.extend(containers.iter().filter(in_namespace).filter(|it| is_called(it, word)));
    }
    match found[..] {
        [only] => Ok(only),
        ref several => {
            let titles = short_list(several.iter().map(|it| it.title()));
            bail!("{} could be {titles}; give the id", Quoted::new(word))
        }
    }
}

/// The container whose id begins with `word`, or else all that have that name. Fails if there is none.
fn matching<'a>(
    containers: &'a [Container],
    namespace: Option<&str>,
    word: &str,
) -> Result<Vec<&'a Container>> {
    let in_namespace = |it: &&Container| namespace.is_none_or(|name| name == it.claim.namespace);
    let mut found = Vec::from_iter(containers.iter().filter(in_namespace));
    let has_name = found.iter().any(|it| is_called(it, word));
    match by_id(found.iter().map(|it| (&*it.claim.namespace, &*it.claim.id)), word, has_name)? {
        Some(id) => found.retain(|it| (&*it.claim.namespace, &*it.claim.id) == id),
        None => found.retain(|it| is_called(it, word)),
    }
    if found.is_empty() {
        bail!("no container {} is running under berth", Quoted::new(word));
    }
    Ok(found)
}

pub fn is_called(container: &Container, word: &str) -> bool {
    [&container.identity.name, &container.docker_name]
        .into_iter()
        .flatten()
        .any(|it| is_name(it, word))
}

/// A pod's namespace and a Nomad task's job may be left out.
pub fn is_name(name: &str, word: &str) -> bool {
    name == word || name.split_once('/').is_some_and(|(_, rest)| rest == word)
}

/// The namespace and id that `word` is, or begins. That wins over a container that `has_name`, unless
/// several ids begin so.
pub fn by_id<'a>(
    ids: impl Iterator<Item = (&'a str, &'a str)>,
    word: &str,
    has_name: bool,
) -> Result<Option<(&'a str, &'a str)>> {
    let found = find(ids, word).or_else(|error| if has_name { Ok(None) } else { Err(error) })?;
    if let Some((namespace, id)) = found.filter(|_| has_name) {
        let word = Quoted::new(word);
        log::warn!("{word} is taken as the id {namespace}/{id}, though it is a name too");
    }
    Ok(found)
}

/// Finds the namespace and id whose id equals `prefix`, or else starts with it. Fails if several
/// match.
fn find<'a>(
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
