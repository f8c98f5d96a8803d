//! berth's tool for operators.

fn main() -> std::process::ExitCode {
    berth::tool::main()
}
