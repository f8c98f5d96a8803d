//! The blocks for Nomad's docker plugin, and for the CPUs that its client keeps from tasks.

use std::path::Path;

use anyhow::{Result, ensure};
use berth_config::CpuSet;
use berth_config::names::RUNTIME_TYPE;
use berth_config::settings::{Settings, Source};
use berth_placement::{Topology, system_cpus};

use super::edit::{Edit, Original};

pub const FILE: &str = "/etc/nomad.d/berth.hcl";
const TEMPLATE: &str = include_str!("../../templates/nomad.hcl");

/// What comes before and after the system CPUs.
const RESERVED: [&str; 2] = [
    "\n# berth's cores.system, which no task is to reserve.\nclient {\n  reserved {\n    cores = \"",
    "\"\n  }\n}\n",
];

/// The plugin block, and the client's if it `reserves` the system CPUs. The first disables Nomad's log
/// collection only if berth is set to write those files.
pub fn blocks(source: &Source, reserves: bool) -> Result<String> {
    let settings = Settings::load(source)?;
    let plugin = match settings.logs.nomad_alloc_dir {
        Some(_) => TEMPLATE.to_owned(),
        None => TEMPLATE.replace("disable_log_collection", "# disable_log_collection"),
    };
    let system = system_cpus(&Topology::read_outline()?, &settings.cores);
    Ok(match reserves && !system.is_empty() {
        true => format!("{plugin}{}{system}{}", RESERVED[0], RESERVED[1]),
        false => plugin,
    })
}

/// In Nomad the last `plugin "docker"` block replaces all others, so this fails if one exists.
pub fn add(path: &Path, source: &Source) -> Result<Vec<Edit>> {
    let by_hand = "add what berth setup nomad prints to it by hand";
    let file = Original::read(path)?;
    let mut reserves = true;
    for other in files_beside(&file.path).into_iter().filter(|other| other.path != file.path) {
        ensure!(
            !other.text.contains("plugin") || !other.text.contains("docker"),
            "{:?} configures the docker plugin already; {by_hand}",
            other.path
        );
        // The last value would replace the others.
        if other
            .text
            .lines()
            .any(|line| !line.trim_start().starts_with(['#', '/']) && line.contains("cores"))
        {
            log::warn!(
                "leaving the client's cores to {:?}; berth doctor compares them",
                other.path
            );
            reserves = false;
        }
    }
    ensure!(
        matches_template(&file) || file.text.trim().is_empty(),
        "it has other content; {by_hand}"
    );
    Ok(Vec::from_iter(file.replace(blocks(source, reserves)?)))
}

pub fn remove(path: &Path) -> Result<Vec<Edit>> {
    let file = Original::read(path)?;
    if matches_template(&file) {
        return Ok(Vec::from_iter(file.delete(false)));
    }
    ensure!(
        !file.text.contains(RUNTIME_TYPE),
        "it has other content; take {RUNTIME_TYPE} out of it by hand"
    );
    Ok(Vec::new())
}

/// The configuration files that Nomad reads in the directory of `path`.
pub fn files_beside(path: &Path) -> Vec<Original> {
    let entries = path.parent().and_then(|dir| dir.read_dir().ok()).into_iter().flatten().flatten();
    let paths = entries.map(|entry| entry.path());
    let paths = paths.filter(|path| path.extension().is_some_and(|it| it == "hcl" || it == "json"));
    paths.filter_map(|path| Original::read(&path).ok()).collect()
}

fn matches_template(file: &Original) -> bool {
    let text = file.text.replace("# disable_log_collection", "disable_log_collection");
    let is_reserved_block = |rest: &str| {
        let cpus = rest.strip_prefix(RESERVED[0]).and_then(|rest| rest.strip_suffix(RESERVED[1]));
        cpus.is_some_and(|cpus| cpus.parse::<CpuSet>().is_ok())
    };
    text.strip_prefix(TEMPLATE).is_some_and(|rest| rest.is_empty() || is_reserved_block(rest))
}
