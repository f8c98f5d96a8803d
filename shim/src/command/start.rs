//! `start`: find the server of the container's pod, or fork one, and print its address.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use berth_cgroups::{Cgroup, Driver, Layout};
use berth_config::CgroupPath;
use berth_engine::Bundle;
use berth_sys::process::{self, Fork};
use berth_sys::{attributes, files, logger};
use containerd_shim::{Flags, StartOpts};

use super::bootstrap::Bootstrap;
use super::invocation::{bundle_dir, print};
use crate::options::Options;
use crate::{rpc, socket};

/// Containers that agree in the first of these annotations share a server, as under the stock shim
/// (its `groupLabels`).
const GROUP_KEYS: [&str; 2] = ["io.containerd.runc.v2.group", "io.kubernetes.cri.sandbox-id"];

pub fn start(flags: &Flags, input: &[u8]) -> Result<()> {
    let bootstrap =
        Bootstrap::read(flags, input, std::env::var("TTRPC_ADDRESS").unwrap_or_default())?;
    let opts = &bootstrap.opts;
    let bundle = Bundle::new(bundle_dir()?);
    // With the prefix, a group never finds a stock shim, which would start it unpinned.
    let address =
        opts.socket_address(&format!("berth/{}", group(&bundle).as_deref().unwrap_or(&opts.id)));
    bundle.write_address(&address)?;
    let answer = bootstrap.answer(&address)?;

    let bound = socket::bind_or_join(socket::path(&address), &opts.id)
        .with_context(|| format!("listen on {address}"))?;
    let Some((listener, socket)) = bound else { return print(&answer) };
    // The server is a plain fork: this process holds nothing that an execve would free.
    match prepare(opts).and_then(|()| Ok(process::fork()?)) {
        Ok(Fork::Parent { .. }) => print(&answer),
        Ok(Fork::Child) => {
            detach()?;
            logger::init_for_shim(opts.debug, &opts.id);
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
    // Under memory pressure the kernel should kill a shim before containerd, as
    // `AdjustOOMScore` has it for the stock shim.
    let score = Path::new("/proc/self/oom_score_adj");
    files::write(score, (files::parse::<i32>(score)? + 1).min(1000))?;
    if std::env::var_os("SCHED_CORE").is_some_and(|value| !value.is_empty()) {
        attributes::enable_core_scheduling().context("enable core scheduling")?;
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
    Ok(Cgroup::new(&Layout::detect()?, CgroupPath::root().join(path)?, Driver::Cgroupfs).join()?)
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
