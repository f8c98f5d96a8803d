//! `berth device-plugin`.
//!
//! One loop follows the ledger and kubelet, and registers again whenever kubelet has restarted.

mod api;
mod grpc;
mod kubelet;
mod node;

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_cgroups::Layout;
use berth_config::names::CORES_RESOURCE;
use berth_config::settings::{Settings, Source};
use berth_sys::{describe, files, lock};
use tokio::net::UnixListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use self::kubelet::Kubelet;
use self::node::{Node, Offer};
use crate::host::process::is_root;

const ENDPOINT: &str = "berth.sock";
/// A hold runs out, and a pod's cgroup goes, with no event to wait for.
const INTERVAL: Duration = Duration::from_secs(1);

/// Offers kubelet the CPUs that can be reserved, as the resource berth.local/cores
///
/// A container that asks for N of it, and requests N CPUs, gets a reservation of N.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  berth device-plugin")]
pub struct Arguments {
    /// kubelet's --root-dir
    #[arg(long, value_name = "DIR", default_value = Kubelet::DEFAULT_DIR)]
    kubelet_dir: PathBuf,
}

pub fn run(source: &Source, arguments: &Arguments) -> Result<()> {
    ensure!(is_root(), "the device plugin writes to the ledger; run this as root");
    let kubelet = Kubelet(std::path::absolute(&arguments.kubelet_dir)?);
    let node = Node { source: source.clone(), layout: Layout::detect()?, kubelet };
    let offer = node.offer()?;
    // Two would take the socket from each other.
    let path = Settings::load(source)?.state_dir.join("device-plugin.lock");
    let _only_one = lock::acquire(&path, Duration::from_secs(10))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(follow(Arc::new(node), offer))
}

/// Never returns. After an error the last offer stands, so that no allocated id is withdrawn.
async fn follow(node: Arc<Node>, first: Offer) -> ! {
    let (offers, mut registration) = (watch::Sender::new(first), None);
    let mut said = Vec::new();
    loop {
        // kubelet admits its pods again once the plugin has registered, so their grants come first.
        let followed = node.follow_kubelet();
        let offered = node.offer().map(|offer| {
            offers.send_if_modified(|old| std::mem::replace(old, offer.clone()) != offer);
        });
        registration.take_if(|it: &mut Registration| !it.is_current(&node.kubelet));
        let registered = match registration {
            Some(_) => Ok(()),
            None => Registration::new(&node, &offers).await.map(|it| registration = Some(it)),
        };
        let mut lines =
            Vec::from_iter([followed, offered, registered].into_iter().filter_map(|result| {
                Some(format!("warning: {}", describe(result.err()?.as_ref())))
            }));
        lines.extend(
            registration.iter().map(|_| format!("registered {CORES_RESOURCE} with kubelet")),
        );
        lines.push(offers.borrow().to_string());
        for line in lines.iter().filter(|line| !said.contains(*line)) {
            let _ = writeln!(std::io::stderr(), "berth: {}", berth_config::plain(line));
        }
        said = lines;
        tokio::time::sleep(INTERVAL).await;
    }
}

/// A socket that is being served, and that kubelet has been told of.
struct Registration {
    server: JoinHandle<()>,
    /// Of the plugin's socket and of kubelet's.
    sockets: [Option<FileId>; 2],
}

/// An inode's number may be used again, so its time counts too.
type FileId = (u64, i64, i64);

impl Registration {
    async fn new(node: &Arc<Node>, offers: &watch::Sender<Offer>) -> Result<Self> {
        let [own, kubelets] = sockets(&node.kubelet);
        ensure!(kubelets.exists(), "waiting for kubelet to make {kubelets:?}");
        files::remove(&own)?;
        let listener = UnixListener::bind(&own).with_context(|| format!("listen on {own:?}"))?;
        let server = tokio::spawn(grpc::serve(listener, Arc::clone(node), offers.subscribe()));
        let registration = Self { server, sockets: [file_id(&own), file_id(&kubelets)] };
        grpc::register(&kubelets, ENDPOINT).await.map(|()| registration)
    }

    /// A kubelet that starts removes the plugins' sockets, and makes its own anew.
    fn is_current(&self, kubelet: &Kubelet) -> bool {
        !self.server.is_finished() && sockets(kubelet).map(|it| file_id(&it)) == self.sockets
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.server.abort();
    }
}

fn sockets(kubelet: &Kubelet) -> [PathBuf; 2] {
    [ENDPOINT, "kubelet.sock"].map(|name| kubelet.plugin_file(name))
}

fn file_id(path: &Path) -> Option<FileId> {
    path.metadata().ok().map(|meta| (meta.ino(), meta.mtime(), meta.mtime_nsec()))
}
