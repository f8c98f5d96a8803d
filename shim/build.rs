//! Links the shim and the tool statically.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    match berth_link::link_libc_and_seccomp() {
        Err(error @ berth_link::Error::MissingArchive(_)) => {
            Err(format!("{error}; install libc6-dev and libseccomp-dev").into())
        }
        result => Ok(result?),
    }
}
