//! A busybox root filesystem, and an image of it that needs no registry.

use anyhow::Result;
use serde_json::json;

use crate::{Sandbox, paths};

/// The image's name in every container manager.
pub const IMAGE: &str = "berth.test/busybox:latest";
/// The unpacked root, in the sandbox.
pub const ROOTFS: &str = "/var/lib/busybox";
/// The image as `docker save` would write it.
pub const ARCHIVE: &str = "/var/lib/busybox.tar";

pub fn unpack(sandbox: &Sandbox) -> Result<()> {
    let busybox = paths::program_dir("busybox")?.join("busybox");
    sandbox.write(
        format!("{ROOTFS}/etc/passwd"),
        "root:x:0:0::/root:/bin/sh\napp:x:1000:1000::/home/app:/bin/sh\n",
    )?;
    sandbox.write(format!("{ROOTFS}/etc/group"), "root:x:0:\napp:x:1000:\n")?;
    let script = r#"cd "$1"; mkdir -p bin dev proc root run sys; mkdir -m 1777 tmp; shift
        cp "$@" bin; chroot . /bin/busybox --install /bin"#;
    let programs =
        [Some(busybox), paths::probe_binary()].map(|path| Some(path?.to_str()?.to_owned()));
    let programs: Vec<&str> = programs.iter().flatten().map(String::as_str).collect();
    sandbox.run(&[&["sh", "-ec", script, "sh", ROOTFS], &programs[..]].concat())?.ok().map(drop)
}

pub fn archive(sandbox: &Sandbox) -> Result<()> {
    if sandbox.path(ARCHIVE).exists() { Ok(()) } else { pack(sandbox, ROOTFS, IMAGE, ARCHIVE) }
}

/// Writes the image `name`, whose one layer is the directory `root`, to the file `archive`.
pub fn pack(sandbox: &Sandbox, root: &str, name: &str, archive: &str) -> Result<()> {
    let pack = format!(
        "mkdir -p /run/tmp/image; tar -C {root} -cf - . | tee /run/tmp/image/layer.tar | sha256sum"
    );
    let digest = sandbox.sh(&pack)?;
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "config": {"Env": ["PATH=/bin"], "Cmd": ["sleep", "86400"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", &digest[..64])]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    sandbox.write("/run/tmp/image/config.json", config.to_string())?;
    sandbox.write("/run/tmp/image/manifest.json", manifest.to_string())?;
    sandbox.sh(&format!("cd /run/tmp/image; tar -cf {archive} *; rm *")).map(drop)
}
