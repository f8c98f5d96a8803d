//! `start`: find the server of the container's pod, or fork one, and print its address.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use berth_config::CgroupPath;
use berth_hooks::cgroup::Layout;
use berth_hooks::files;
use containerd_shim::{Flags, StartOpts};

use super::bootstrap::Bootstrap;
use super::print;
use crate::bundle::Bundle;
use crate::options::Options;
use crate::sys::{self, Side};
use crate::{logger, rpc, socket};

/// Containers that agree in the first of these annotations share a server, as under the stock shim.
const GROUP_KEYS: [&str; 2] = ["io.containerd.runc.v2.group", "io.kubernetes.cri.sandbox-id"];

pub fn start(flags: &Flags, input: &[u8]) -> Result<()> {
    let bootstrap =
        Bootstrap::read(flags, input, std::env::var("TTRPC_ADDRESS").unwrap_or_default())?;
    let opts = &bootstrap.opts;
    let bundle = Bundle::new(super::bundle_dir()?);
    // With the prefix, a group never finds a stock shim, which would start it unpinned.
    let address =
        opts.socket_address(&format!("berth/{}", group(&bundle).as_deref().unwrap_or(&opts.id)));
    bundle.write_address(&address)?;
    let answer = bootstrap.answer(&address)?;

    let bound = socket::bind_or_lease(socket::path(&address), &opts.id)
        .with_context(|| format!("listen on {address}"))?;
    let Some((listener, socket)) = bound else { return print(&answer) };
    // The server is this same image: there is nothing that a second execution would shed.
    match prepare(opts).and_then(|()| Ok(sys::fork()?)) {
        Ok(Side::Parent { .. }) => print(&answer),
        Ok(Side::Child) => {
            detach()?;
            logger::init(opts.debug, &opts.id);
            let events_socket = socket::path(&opts.ttrpc_address).to_owned();
            let (namespace, id) = (opts.namespace.clone(), opts.id.clone());
            let bundle = bundle.dir().to_owned();
            rpc::serve(rpc::Setup { listener, socket, events_socket, namespace, id, bundle })
        }
        Err(error) => {
            socket.remove();
            Err(error)
        }
    }
}

/// A spec that cannot be read here is reported by `Create`, which can say more.
fn group(bundle: &Bundle) -> Option<String> {
    let mut annotations = bundle.read_annotations().ok()?;
    GROUP_KEYS.iter().find_map(|key| annotations.remove(*key))
}

/// Sets what the server inherits, while a failure can still be reported.
fn prepare(opts: &StartOpts) -> Result<()> {
    // Under memory pressure the kernel should take a shim before containerd.
    let score = Path::new("/proc/self/oom_score_adj");
    files::write(score, (files::parse::<i32>(score)? + 1).min(1000))?;
    if std::env::var_os("SCHED_CORE").is_some_and(|value| !value.is_empty()) {
        sys::new_core_schedule().context("enable core scheduling")?;
    }
    for extension in &opts.extensions {
        let Options { shim_cgroup, .. } = Options::decode(extension)?;
        if !shim_cgroup.is_empty() {
            join(&shim_cgroup).context("runtime option ShimCgroup")?;
        }
    }
    Ok(())
}

/// On v1 the operator chooses the hierarchies, by where the cgroup exists.
fn join(path: &str) -> Result<()> {
    let cgroup = Layout::detect()?.cgroup(CgroupPath::root().join(path)?);
    let dirs = cgroup.layout().hierarchies().iter().map(|hierarchy| cgroup.dir_in(hierarchy));
    let dirs: Vec<_> = dirs.filter(|dir| dir.exists()).collect();
    anyhow::ensure!(!dirs.is_empty(), "cgroup {} does not exist", cgroup.path());
    Ok(dirs.iter().try_for_each(|dir| files::write(&dir.join("cgroup.procs"), 0))?)
}

/// containerd reads `start`'s output to its end, so the server must not keep it open.
fn detach() -> Result<()> {
    let open =
        |path| File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path);
    let null = open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(open("log").unwrap_or(null))?;
    rustix::process::setsid()?;
    // The bundle goes with the first container, and the server may outlive it.
    Ok(std::env::set_current_dir("/")?)
}
