//! Links the shim and the tool statically, and orders the shim's functions.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    berth_link::order_functions("containerd-shim-berth-v2", include_str!("function-order.txt"))?;
    match berth_link::link_libc_and_seccomp() {
        Err(error @ berth_link::Error::MissingArchive(_)) => {
            Err(format!("{error}; install libc6-dev and libseccomp-dev").into())
        }
        result => Ok(result?),
    }
}
