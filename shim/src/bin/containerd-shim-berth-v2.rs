//! The runtime `io.containerd.berth.v2`.

fn main() -> std::process::ExitCode {
    berth::command::main()
}
