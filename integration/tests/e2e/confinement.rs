//! What confines init and execs.

use anyhow::{Context, Result};
use berth_integration::{BERTH, Io, Status, TestEnv, eventually, require_guest};
use serde_json::{Value, json};

use crate::{IDLE, assert_contains, bind, drop_namespace, push, with_user_namespace};

#[test]
fn an_exec_is_under_the_containers_filter_and_capabilities_even_if_it_names_none() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("c", &env.spec(IDLE)?)?;
    let process = json!({"args": ["/bin/sh", "-c", "/bin/berth-probe; /bin/cat /proc/self/status"], "cwd": "/", "user": {}});
    let output = task.exec_process(&process)?.ok()?;
    for expected in [
        "clone: ok",
        "clone-newuser: Operation not permitted",
        "future: Function not implemented",
        "Seccomp:\t2",
    ] {
        assert_contains(&output, expected);
    }
    for set in ["CapEff", "CapBnd"] {
        assert_contains(&output, &format!("{set}:\t{}", env.status(task.pid, set)?));
    }
    Ok(())
}

#[test]
fn an_exec_shares_every_namespace_of_init_and_none_of_the_hosts() -> Result<()> {
    const KINDS: [&str; 8] = ["cgroup", "ipc", "mnt", "net", "pid", "time", "user", "uts"];
    let env = TestEnv::new()?;
    let mut spec = env.spec(IDLE)?;
    with_user_namespace(&mut spec);
    for kind in ["cgroup", "time"] {
        push(&mut spec["linux"]["namespaces"], json!({"type": kind}));
    }
    spec["linux"]["timeOffsets"] = json!({"boottime": {"secs": 900_000_000}});
    let task = env.launch("c", &spec)?;
    let exec = task.add_exec("e", &task.process(IDLE), Io::default())?.start()?;
    for kind in KINDS {
        let of = |pid: u32| std::fs::read_link(env.path(format!("/proc/{pid}/ns/{kind}")));
        assert_eq!(of(exec)?, of(task.pid)?);
        assert_ne!(of(exec)?, of(1)?);
    }
    assert_eq!(env.status(exec, "Uid")?, "100000\t100000\t100000\t100000");
    assert!(task.exec("cut -d. -f1 /proc/uptime")?.parse::<u64>()? >= 900_000_000);
    assert_eq!(task.exec("cut -d: -f3 /proc/self/cgroup | uniq")?, "/");
    Ok(())
}

#[test]
fn a_container_joins_the_namespaces_that_its_spec_names() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec(IDLE)?;
    with_user_namespace(&mut spec);
    spec["hostname"] = "first".into();
    spec["linux"]["sysctl"] = json!({"net.ipv4.ip_default_ttl": "17"});
    let first = env.launch("first", &spec)?;

    let script =
        "hostname; cat /proc/sys/net/ipv4/ip_default_ttl /proc/1/comm /sys/class/net/lo/flags";
    let mut spec = env.spec(script)?;
    with_user_namespace(&mut spec);
    for (kind, file) in
        [("network", "net"), ("uts", "uts"), ("pid", "pid"), ("ipc", "ipc"), ("user", "user")]
    {
        drop_namespace(&mut spec, kind);
        push(
            &mut spec["linux"]["namespaces"],
            json!({"type": kind, "path": format!("/proc/{}/ns/{file}", first.pid)}),
        );
    }
    first.exec("true")?;
    assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "first\n17\nsleep\n0x9");
    Ok(())
}

#[test]
fn a_user_namespace_that_is_joined_must_have_the_specs_mappings() -> Result<()> {
    let env = TestEnv::native()?;
    let mut spec = joining(&foreign_user_namespace(&env)?, env.spec(IDLE)?);
    spec["linux"]["uidMappings"][0]["hostID"] = 200_000.into();
    assert_contains(&Status::of(env.create("c", &spec))?.message, "which is not the spec's");
    Ok(())
}

/// The path of a user namespace that uid 7 owns, with the mappings of [`with_user_namespace`].
fn foreign_user_namespace(env: &TestEnv) -> Result<String> {
    let pid = env.sh(
        r"setpriv --reuid 7 --regid 7 --clear-groups unshare --user sleep 900 >&- 2>&- &
        until grep -qx sleep /proc/$!/comm; do sleep 0.01; done
        for map in uid_map gid_map; do env printf '0 100000 1000\n1000 300000 10' >/proc/$!/$map; done
        echo $!",
    )?;
    Ok(format!("/proc/{pid}/ns/user"))
}

fn joining(user_namespace: &str, mut spec: Value) -> Value {
    with_user_namespace(&mut spec);
    drop_namespace(&mut spec, "user");
    push(&mut spec["linux"]["namespaces"], json!({"type": "user", "path": user_namespace}));
    spec
}

#[test]
fn an_exec_is_never_the_hosts_root_or_dumpable_in_a_user_namespace_of_another_owner() -> Result<()>
{
    let env = TestEnv::native()?;
    let task = env.launch("c", &joining(&foreign_user_namespace(&env)?, env.spec(IDLE)?))?;
    let dir = env.cgroup_dir("freezer", &env.cgroup_of("shared", "c"));
    let (file, [frozen, thawed]) = match env.is_cgroup_v2() {
        true => (format!("{dir}/cgroup.freeze"), ["1", "0"]),
        false => (format!("{dir}/freezer.state"), ["FROZEN", "THAWED"]),
    };
    // A process that enters the frozen cgroup stops there, before it does anything else.
    env.write(&file, frozen)?;
    let init = task.pid;
    let observe = || {
        let pid = eventually(|| {
            let pids = env.sh(&format!("cat {dir}/cgroup.procs"))?;
            let pid = pids.lines().find(|pid| *pid != init.to_string());
            Ok(pid.context("nothing has entered")?.parse::<u32>()?)
        })?;
        let is_inside = env.status(pid, "NSpid")?.contains('\t');
        let seen =
            (is_inside, env.status(pid, "Uid")?, env.sh(&format!("stat -c %u /proc/{pid}/mem"))?);
        env.write(&file, thawed).map(|()| seen)
    };
    let (seen, id) = std::thread::scope(|scope| {
        let observer = scope.spawn(observe);
        let id = task.exec("id -u");
        (observer.join(), id)
    });
    let (is_inside, uids, memory_owner) = seen.ok().context("the watcher panicked")??;
    assert!(!is_inside || uids == "100000\t100000\t100000\t100000", "{uids}");
    assert_eq!([memory_owner, id?], ["0", "0"]);
    Ok(())
}

#[test]
fn a_sysctl_is_refused_in_a_host_namespace_given_by_path() -> Result<()> {
    let env = TestEnv::native()?;
    // This is harmless even if berth's check fails: the first key does not exist, and the others
    // are in the sandbox's own namespaces.
    for (kind, key) in
        [("user", "user.missing"), ("ipc", "kernel.msgmax"), ("uts", "kernel.domainname")]
    {
        let mut spec = env.spec(IDLE)?;
        drop_namespace(&mut spec, kind);
        let path = format!("/proc/1/ns/{kind}");
        push(&mut spec["linux"]["namespaces"], json!({"type": kind, "path": path}));
        spec["linux"]["sysctl"][key] = "4096".into();
        assert_contains(&Status::of(env.create("c", &spec))?.message, "the host's");
    }
    env.assert_clean()
}

#[test]
fn no_profile_is_dropped_because_apparmors_flag_cannot_be_read() -> Result<()> {
    let env = TestEnv::native()?;
    env.sh("mount -t tmpfs tmpfs /sys/module; mkdir -p /sys/module/apparmor/parameters/enabled")?;
    for profile in ["unconfined", "some-profile"] {
        let mut spec = env.spec(IDLE)?;
        spec["process"]["apparmorProfile"] = profile.into();
        assert_contains(&Status::of(env.create("c", &spec))?.message, "AppArmor: is a directory");
    }
    env.assert_clean()
}

#[test]
fn a_user_namespace_gets_a_volume_from_a_directory_that_it_cannot_enter() -> Result<()> {
    let env = TestEnv::new()?;
    env.sh("mkdir -p /run/home/data; echo kept >/run/home/data/file; chown 7:7 /run/home; chmod 700 /run/home; ln -s /run/home/data /run/link")?;
    let mut spec = env.spec("cat /tmp/file")?;
    with_user_namespace(&mut spec);
    push(&mut spec["mounts"], bind("/run/link", "/tmp", &["rbind", "ro"]));
    assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "kept");
    Ok(())
}

#[test]
fn a_device_that_is_not_allowed_cannot_be_opened() -> Result<()> {
    let script = "mknod /dev/kmsg2 c 1 11; (: >/dev/kmsg2) 2>&- || echo no-write; (: </dev/mine) && echo read
        (: >/dev/mine) 2>&- || echo no-write; head -c 1 /dev/urandom >/dev/null && echo standard";
    let env = TestEnv::new()?;
    let mut spec = env.spec(script)?;
    let (major, minor) = (10, 229);
    spec["linux"]["devices"] =
        json!([{"path": "/dev/mine", "type": "c", "major": major, "minor": minor}]);
    let rule = json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "r"});
    push(&mut spec["linux"]["resources"]["devices"], rule);
    assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "no-write\nread\nno-write\nstandard");
    Ok(())
}

#[test]
fn a_created_process_exposes_no_descriptor_or_executable_of_the_host() -> Result<()> {
    let env = TestEnv::native()?;
    let task = env.create("c", &env.spec(IDLE)?)?;
    let held = env.sh(&format!("readlink /proc/{}/fd/* | cut -d: -f1 | sort", task.pid))?;
    assert_eq!(held, "/dev/null\npipe\npipe\nsocket");
    assert_eq!(task.exec("readlink /proc/1/exe || echo hidden")?, "hidden");

    // Even root on the host cannot write to the process's executable, or make it writable.
    let exe = format!("/proc/{}/exe", task.pid);
    assert_eq!(env.sh(&format!("stat -L -f -c %T {exe}"))?, "overlayfs");
    assert_contains(&env.run(&["chmod", "700", &exe])?.stderr, "Read-only file system");
    Ok(())
}

#[test]
fn scheduling_and_the_oom_score_follow_the_spec_and_execs_die_first() -> Result<()> {
    let env = TestEnv::native()?;
    let show = "cat /proc/self/oom_score_adj; cut -d' ' -f19,41 /proc/self/stat; ionice";
    let mut spec = env.spec(&format!("{show}; exec sleep 600"))?;
    spec["process"]["oomScoreAdj"] = 300.into();
    spec["process"]["scheduler"] = json!({"policy": "SCHED_BATCH", "nice": 5});
    spec["process"]["ioPriority"] = json!({"class": "IOPRIO_CLASS_BE", "priority": 6});
    let task = env.launch("first", &spec)?;
    task.await_output("300\n5 3\nbest-effort: prio 6\n")?;
    assert_eq!(task.exec(show)?, "1000\n5 3\nbest-effort: prio 6");

    spec["annotations"] = json!({"berth.exec-oom": "equal"});
    assert_eq!(env.launch("equal", &spec)?.exec("cat /proc/self/oom_score_adj")?, "300");
    Ok(())
}

#[test]
#[ignore = "needs the guest: loads a profile into the kernel"]
fn init_and_exec_run_under_the_apparmor_profile() -> Result<()> {
    let env = TestEnv::new()?;
    require_guest()?;
    env.write("/run/tmp/profile", "profile berth-test flags=(attach_disconnected) { file, capability, signal, deny /etc/group r, }")?;
    env.sh("apparmor_parser -r /run/tmp/profile")?;
    let show = "cat /proc/self/attr/current; cat /etc/group 2>&- || echo denied";
    let mut spec = env.spec(&format!("{show}; {IDLE}"))?;
    spec["process"]["apparmorProfile"] = "berth-test".into();
    let task = env.launch("c", &spec)?;
    task.await_output("berth-test (enforce)\ndenied")?;
    let mut process = task.process(show);
    process["apparmorProfile"] = serde_json::Value::Null;
    assert_eq!(task.exec_process(&process)?.ok()?, "berth-test (enforce)\ndenied");
    Ok(())
}

#[test]
fn a_user_namespace_may_have_namespaces_that_the_host_owns() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec(IDLE)?;
    push(&mut spec["linux"]["namespaces"], json!({"type": "cgroup"}));
    let first = env.launch("first", &spec)?;
    let joined = format!("/proc/{}/ns/cgroup", first.pid);

    let mut spec = env.spec(IDLE)?;
    with_user_namespace(&mut spec);
    push(&mut spec["linux"]["namespaces"], json!({"type": "cgroup", "path": joined}));
    // Without a PID namespace of its own, it can mount no procfs.
    drop_namespace(&mut spec, "pid");
    spec["mounts"][0] = bind("/proc", "/proc", &["rbind"]);
    spec["linux"]["sysctl"] = json!({"net.ipv4.ip_default_ttl": "17"});
    let seen = env
        .launch("c", &spec)?
        .exec("cat /proc/sys/net/ipv4/ip_default_ttl; readlink /proc/self/ns/cgroup")?;
    assert_eq!(seen, format!("17\n{}", env.sh(&format!("readlink {joined}"))?));
    Ok(())
}

#[test]
fn a_task_that_has_not_started_ends_at_sigterm_as_under_runc() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.create("c", &env.spec(IDLE)?)?;
    task.kill(crate::SIGTERM)?;
    let status = task.wait()?;
    task.delete()?;
    let task = env.create_with(berth_integration::RUNC, "c", &env.spec(IDLE)?, Io::default())?;
    task.kill(crate::SIGTERM)?;
    assert_eq!(status, task.wait()?);
    Ok(())
}
