//! Root filesystems that are not a plain mount.

use anyhow::Result;
use berth_integration::{
    BERTH, IMAGE, Io, Mount, Options, ROOTFS, RUNC, Status, TestEnv, require_guest,
};

use crate::{assert_contains, with_user_namespace};

fn on(kind: &str, source: &str, options: &[&str]) -> Io {
    let options = options.iter().map(ToString::to_string).collect();
    Io {
        snapshot: Some(Mount { kind: kind.into(), source: source.into(), options }),
        ..Io::to_file()
    }
}

#[test]
fn a_fuse_snapshot_is_mounted_by_its_helper_as_under_the_stock_shim() -> Result<()> {
    let wrapper = &["sh", "-c", r#"PATH=/run/helpers:$PATH exec "$@""#, "sh"];
    let env = TestEnv::with(Options { wrapper, ..Options::default() })?;
    let helper = r#"#!/bin/sh
        echo "$@" >>/run/arguments; [ -d "$1" ] || { echo no such layer; exit 1; }; mount --bind "$1" "$2""#;
    env.write("/run/helpers/mount.fuse3", helper)?;
    env.sh("chmod +x /run/helpers/mount.fuse3")?;
    let spec = env.spec("echo runs")?;
    for runtime in [BERTH, RUNC] {
        let io = on("fuse3.layers", ROOTFS, &["ro", "lowerdir=/a"]);
        assert_eq!(env.create_with(runtime, "c", &spec, io)?.run()?.ok()?, "runs");
        env.assert_clean()?;
    }
    let line = format!("{ROOTFS} {}/rootfs -o ro -o lowerdir=/a -t layers\n", env.bundle("c"));
    assert_eq!(env.read("/run/arguments")?, line.repeat(2));
    let refused = env.create_with(BERTH, "c", &spec, on("fuse3.layers", "/missing", &[]));
    assert_contains(&Status::of(refused)?.message, "no such layer");
    env.assert_clean()
}

#[test]
#[ignore = "needs the guest: takes one of the host's loop devices"]
fn a_snapshot_in_a_file_gets_a_loop_device_for_as_long_as_it_is_mounted() -> Result<()> {
    require_guest()?;
    let env = TestEnv::new()?;
    env.sh(&format!("modprobe loop; mke2fs -q -t ext4 -d {ROOTFS} /var/lib/root.img 200M"))?;
    for (options, expected) in [(&["loop"][..], "written"), (&["loop", "ro"], "refused")] {
        let spec = env.spec("touch /file 2>&- && echo written || echo refused")?;
        let task = env.create_with(BERTH, "c", &spec, on("ext4", "/var/lib/root.img", options))?;
        assert_eq!(task.run()?.ok()?, expected);
        berth_integration::await_eq(|| env.sh("losetup -a"), "")?;
    }
    env.assert_clean()
}

#[test]
fn an_idmapped_snapshot_shows_the_containers_owners_even_if_its_layers_are_mounts() -> Result<()> {
    const MAPS: [&str; 2] = ["uidmap=0:100000:1000", "gidmap=0:100000:1000"];
    let env = TestEnv::new()?;
    env.sh(&format!(
        "mkdir -p /run/layers/{{1,2,upper,work}}; cd /run/layers; chown 100000:100000 upper
        mount --bind {ROOTFS} 1; mount -t tmpfs tmpfs 2; touch 2/file; chown 7:8 2/file"
    ))?;
    let mut spec = env.spec("stat -c %u:%g /bin/busybox /file && echo text >/file")?;
    with_user_namespace(&mut spec);
    let dirs = [
        "lowerdir=/run/layers/2:/run/layers/1",
        "upperdir=/run/layers/upper",
        "workdir=/run/layers/work",
    ];
    let overlay = on("overlay", "overlay", &[&dirs[..], &MAPS].concat());
    assert_eq!(env.create_with(BERTH, "c", &spec, overlay)?.run()?.ok()?, "0:0\n7:8");
    assert_eq!(env.sh("cd /run/layers; stat -c %u:%s 2/file upper/file")?, "7:0\n100007:5");

    spec["process"]["args"][2] = "stat -c %u:%g /bin/busybox".into();
    let bind = on("bind", ROOTFS, &[&["rbind"], &MAPS[..]].concat());
    assert_eq!(env.create_with(BERTH, "c", &spec, bind)?.run()?.ok()?, "0:0");

    env.import_image("default")?;
    let run = format!(
        "run --rm --runtime {BERTH} --remap-labels --uidmap 0:100000:65536 --gidmap 0:100000:65536 {IMAGE} c"
    );
    assert_eq!(env.ctr(&run, &["stat", "-c", "%u:%g", "/bin/busybox"])?.ok()?, "0:0");
    env.assert_clean()
}
