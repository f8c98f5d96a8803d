//! Links `berth-hook` statically where it can. Users of the library need nothing static.

fn main() -> Result<(), berth_link::Error> {
    match berth_link::link_libc() {
        Err(error @ berth_link::Error::MissingArchive(_)) => {
            println!("cargo::warning={error}, so berth-hook is not static");
            Ok(())
        }
        result => result,
    }
}
