//! Links the probe statically, since it runs inside images that have no libc.

fn main() -> Result<(), berth_link::Error> {
    berth_link::link_libc()
}
