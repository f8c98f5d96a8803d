//! One scenario under berth and under the stock shim with runc, compared from the inside.
//!
//! Whatever is left out of the comparison is listed in `docs/compatibility.md`.

use anyhow::Result;
use berth_integration::{BERTH, Io, RUNC, Status, TestEnv};
use serde_json::{Value, json};

use crate::{IDLE, assert_contains, bind, drop_namespace, push, with_user_namespace};

/// Prints what a process can learn of its own confinement.
pub const OBSERVE: &str = r#"exec 2>&1
grep -E '^(Umask|Uid|Gid|Groups|Sig(Blk|Ign)|Cap|NoNewPrivs|Seccomp:|Speculation_Store)' /proc/self/status
cat /proc/self/limits /proc/self/uid_map /proc/self/gid_map /proc/self/personality /proc/self/timens_offsets
env | sort; pwd; hostname; echo /proc/self/fd/*; berth-probe
for name in /dev/[a-z]*; do case $name in
    */console | */mqueue) stat -c '%n %F %u' $name ;;
    *) stat -c '%N %A %u %g %t:%T' $name ;;
esac; done
awk '{ printf $5 FS $6; for (i = 7; $i != "-"; i++) printf FS substr($i, 1, 6); print FS $(i + 1) }' /proc/self/mountinfo | sort
for name in /tmp/ids/*; do [ -d $name ] && { stat -c '%n %u:%g' $name/file $name/sub/file; (: >$name/file); umount $name/sub; mount -o remount,bind,rw $name; }; done
stat -c '%n %a' /tmp; head -c 1 /proc/timer_list | wc -c; ls /sys/firmware | wc -l
cd /proc/sys; cat net/ipv4/ip_default_ttl net/ipv4/ip_unprivileged_port_start kernel/domainname /sys/class/net/lo/flags
cd /sys/fs/cgroup; cat devices/devices.list 2>&- | sort; cat pids/pids.max pids.max 2>&-
mknod /dev/probe$$ c 1 11 2>&- && { (: >/dev/probe$$) 2>&- && echo kmsg opens; rm -f /dev/probe$$; }
true"#;

#[track_caller]
pub fn assert_same(berth: &str, runc: &str, case: &str) {
    // libc leaves signal 32 ignored in what the test spawns, and runc passes that on.
    let clean = |view: &str| view.replace("SigIgn:\t0000000080000000", "SigIgn:\t0000000000000000");
    let (berth, runc) = (&clean(berth), &clean(runc));
    let only = |ours: &str, theirs: &str| -> Vec<String> {
        ours.lines()
            .filter(|line| !theirs.lines().any(|other| other == *line))
            .map(str::to_owned)
            .collect()
    };
    assert!(berth.contains("CapEff"), "{case}: nothing was observed: {berth}");
    assert!(
        berth == runc,
        "{case}: only berth: {:#?}\nonly runc: {:#?}",
        only(berth, runc),
        only(runc, berth)
    );
}

/// Compares init's view and an exec's, for ctr's spec as `change` leaves it.
fn compare(env: &TestEnv, case: &str, change: impl Fn(&mut Value)) -> Result<()> {
    let mut spec = env.spec(&format!("{OBSERVE}; echo done; {IDLE}"))?;
    change(&mut spec);
    let view = |runtime| {
        let task = env.create_with(runtime, "c", &spec, Io::to_file())?;
        task.start()?;
        task.await_output("done")?;
        let exec = task.add_exec("e", &task.process(IDLE), Io::default())?.start()?;
        let mut namespaces = String::new();
        for kind in ["cgroup", "ipc", "mnt", "net", "pid", "time", "user", "uts"] {
            let of = |pid: u32| std::fs::read_link(env.path(format!("/proc/{pid}/ns/{kind}")));
            namespaces += &format!(
                "{kind}: host's {}, init's {}\n",
                of(task.pid)? == of(1)?,
                of(exec)? == of(task.pid)?
            );
        }
        let views = [task.output()?, namespaces + &task.exec(OBSERVE)?];
        task.remove()?;
        anyhow::Ok(views)
    };
    let ([init, exec], [runcs_init, runcs_exec]) = (view(BERTH)?, view(RUNC)?);
    assert_same(&init, &runcs_init, &format!("init, {case}"));
    assert_same(&exec, &runcs_exec, &format!("exec, {case}"));
    Ok(())
}

fn with_cgroups(spec: &mut Value, access: &str) {
    let options = ["nosuid", "noexec", "nodev", access];
    push(
        &mut spec["mounts"],
        json!({"type": "cgroup", "source": "cgroup", "destination": "/sys/fs/cgroup", "options": options}),
    );
    push(&mut spec["linux"]["namespaces"], json!({"type": "cgroup"}));
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn identities() -> Result<()> {
    let env = TestEnv::native()?;
    compare(&env, "default", |_| {})?;
    compare(&env, "with new privileges", |spec| spec["process"]["noNewPrivileges"] = false.into())?;
    compare(&env, "a user with groups and an ambient capability", |spec| {
        spec["process"]["user"] =
            json!({"uid": 1000, "gid": 1000, "additionalGids": [7, 9], "umask": 0o27});
        for set in ["inheritable", "ambient"] {
            spec["process"]["capabilities"][set] = json!(["CAP_NET_RAW"]);
        }
    })?;
    compare(&env, "only a bounding set", |spec| {
        spec["process"]["capabilities"] = json!({"bounding": ["CAP_KILL", "CAP_FUTURE"]})
    })?;
    compare(&env, "no seccomp, a missing cwd, 32 bits", |spec| {
        spec["linux"]["seccomp"] = Value::Null;
        spec["linux"]["personality"] = json!({"domain": "LINUX32"});
        spec["process"]["cwd"] = "/new/dir".into();
    })
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn namespaces() -> Result<()> {
    let env = TestEnv::native()?;
    compare(&env, "the host's PID and network", |spec| {
        drop_namespace(spec, "pid");
        drop_namespace(spec, "network");
    })?;
    compare(&env, "a user namespace", with_user_namespace)?;
    compare(&env, "a user namespace with writable cgroups", |spec| {
        with_user_namespace(spec);
        with_cgroups(spec, "rw");
    })?;
    compare(&env, "cgroup and time, names and sysctls", |spec| {
        with_cgroups(spec, "ro");
        push(&mut spec["linux"]["namespaces"], json!({"type": "time"}));
        spec["linux"]["timeOffsets"] = json!({"monotonic": {"secs": 7, "nanosecs": 9}});
        spec["linux"]["sysctl"] = json!({"net.ipv4.ip_default_ttl": "17"});
        spec["linux"]["resources"]["pids"] = json!({"limit": 99});
        (spec["hostname"], spec["domainname"]) = ("host".into(), "domain".into());
    })?;
    let first = env.launch("first", &env.spec(IDLE)?)?;
    compare(&env, "joined", |spec| {
        for (kind, file) in [("network", "net"), ("uts", "uts"), ("pid", "pid"), ("ipc", "ipc")] {
            drop_namespace(spec, kind);
            push(
                &mut spec["linux"]["namespaces"],
                json!({"type": kind, "path": format!("/proc/{}/ns/{file}", first.pid)}),
            );
        }
    })
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn mounts() -> Result<()> {
    let env = TestEnv::native()?;
    env.sh("mkdir -p /run/volume/sub; mount -t tmpfs -o noexec tmpfs /run/volume/sub; touch /run/volume/file")?;
    for propagation in ["", "rshared"] {
        compare(&env, &format!("a read-only root, propagation {propagation:?}"), |spec| {
            spec["root"]["readonly"] = true.into();
            spec["linux"]["rootfsPropagation"] = propagation.into();
            with_cgroups(spec, "rw");
            for mount in [
                bind("/run/volume", "/ro", &["rbind", "ro", "rprivate"]),
                bind("/run/volume", "/rro", &["rbind", "rro", "rslave"]),
                bind("/run/volume", "/flat", &["bind", "nosuid", "noatime", "shared"]),
                bind("/run/volume/sub", "/exec", &["bind", "nodev"]),
                bind("/run/volume/file", "/new/dir/file", &["bind"]),
                json!({"type": "tmpfs", "source": "tmpfs", "destination": "/tmp", "options": ["ro", "size=1m"]}),
            ] {
                push(&mut spec["mounts"], mount);
            }
        })?;
    }
    env.assert_clean()
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn idmapped_mounts() -> Result<()> {
    let env = TestEnv::native()?;
    env.sh("mkdir -p /run/volume/sub /run/ro; mkdir -m 700 /run/private; mount -t tmpfs tmpfs /run/volume/sub
        touch /run/volume/{,sub/}file; chown 7:8 /run/volume/sub/file; cp -a /run/volume /run/private
        mount --rbind -o ro /run/volume /run/ro")?;
    let mapped = |name: &str, source: &str, options: &[&str], host_id: Option<u32>| {
        let mut mount = bind(source, &format!("/tmp/ids/{name}"), options);
        let map = json!(host_id.map(|id| [json!({"containerID": 0, "hostID": id, "size": 1000})]));
        (mount["uidMappings"], mount["gidMappings"]) = (map.clone(), map);
        mount
    };
    let first = env.launch("first", &{
        let mut spec = env.spec(IDLE)?;
        with_user_namespace(&mut spec);
        spec
    })?;
    for joins in [false, true] {
        compare(&env, &format!("a user namespace, joined: {joins}"), |spec| {
            with_user_namespace(spec);
            if joins {
                drop_namespace(spec, "user");
                let path = format!("/proc/{}/ns/user", first.pid);
                push(&mut spec["linux"]["namespaces"], json!({"type": "user", "path": path}));
            }
            // So that it can try to undo what the host's mounts have locked.
            spec["linux"]["seccomp"] = Value::Null;
            for set in ["bounding", "permitted", "effective"] {
                push(&mut spec["process"]["capabilities"][set], "CAP_SYS_ADMIN".into());
            }
            let mut as_kubelet =
                mapped("kubelet", "/run/volume", &["rbind", "rprivate", "rw"], None);
            for key in ["uidMappings", "gidMappings"] {
                as_kubelet[key] = spec["linux"][key].clone();
            }
            for mount in [
                as_kubelet,
                mapped("top", "/run/volume", &["rbind", "idmap"], None),
                mapped("all", "/run/volume", &["rbind", "ridmap", "rro", "rslave"], None),
                mapped("own", "/run/volume", &["rbind", "ridmap"], Some(100_005)),
                mapped("locked", "/run/ro", &["rbind", "idmap"], None),
                mapped("private", "/run/private/volume", &["bind", "idmap", "nosuid"], None),
                mapped("file", "/run/volume/file", &["bind", "idmap"], None),
            ] {
                push(&mut spec["mounts"], mount);
            }
        })?;
    }
    let own = mapped("own", "/run/volume", &["rbind"], Some(5000));
    compare(&env, "no user namespace", |spec| push(&mut spec["mounts"], own.clone()))?;
    let mut spec = env.spec("stat -c %u /tmp/ids/own/file /tmp/ids/own/sub/file")?;
    push(&mut spec["mounts"], own.clone());
    assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "5000\n7");

    let (mut no_groups, mut tmpfs) = (own.clone(), own);
    no_groups["gidMappings"] = Value::Null;
    (tmpfs["type"], tmpfs["options"]) = ("tmpfs".into(), json!([]));
    for (mount, reason) in [
        (no_groups, "needs both uidMappings and gidMappings"),
        (mapped("none", "/run/volume", &["bind", "idmap"], None), "needs both"),
        (tmpfs, "is not a bind mount"),
        (mapped("sys", "/sys", &["bind"], Some(5000)), "which the filesystem may not support"),
    ] {
        let mut spec = env.spec(IDLE)?;
        push(&mut spec["mounts"], mount);
        assert_contains(&Status::of(env.create("c", &spec))?.message, reason);
        assert!(env.create_with(RUNC, "c", &spec, Io::default()).is_err(), "{reason}");
    }
    first.remove().and(env.assert_clean())
}
