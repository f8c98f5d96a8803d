//! berth's placement as OCI hooks, for engines other than containerd.

fn main() -> std::process::ExitCode {
    berth_hooks::hook_main()
}
