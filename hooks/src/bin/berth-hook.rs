//! berth's placement as OCI hooks, for container managers other than containerd.

fn main() -> std::process::ExitCode {
    berth_hooks::program::main()
}
