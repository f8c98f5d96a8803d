//! Seccomp profiles that were written for runc.

use anyhow::Result;
use berth_integration::{BERTH, RUNC, TestEnv};
use serde_json::{Value, json};

use crate::{IDLE, assert_contains, push};

fn disallow(spec: &mut Value, calls: &[&str]) {
    let rules = spec["linux"]["seccomp"]["syscalls"].as_array_mut().into_iter().flatten();
    for names in rules.filter_map(|rule| rule["names"].as_array_mut()) {
        names.retain(|name| !calls.iter().any(|call| name == call));
    }
}

#[test]
fn a_profile_need_allow_only_the_calls_with_which_runc_changes_ids() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec("")?;
    spec["process"]["args"] = json!(["berth-probe", "observe"]);
    spec["process"]["noNewPrivileges"] = false.into();
    spec["process"]["user"] = json!({"uid": 1000, "gid": 1000});
    disallow(&mut spec, &["setresuid", "setresgid", "getgroups"]);
    for runtime in [BERTH, RUNC] {
        assert_contains(&env.run_spec(runtime, &spec)?.ok()?, "Uid:\t1000\t1000\t1000\t1000");
    }
    Ok(())
}

#[test]
fn init_and_execs_start_under_a_profile_that_kills_for_any_call_they_can_do_without() -> Result<()>
{
    let env = TestEnv::native()?;
    #[rustfmt::skip]
    let unused = [
        "setresuid", "setresgid", "setreuid", "setregid", "getgroups", "statx", "memfd_create",
        "socketpair", "recvmsg", "sendmsg", "mremap", "umask", "stat", "lstat",
    ];
    // With no_new_privs the filter comes last, and need not even allow `read`.
    for (no_new_privs, more) in [(false, &[][..]), (true, &["read", "setuid", "capset"])] {
        let mut spec = env.spec("")?;
        spec["process"]["args"] = json!(["sleep", "600"]);
        spec["process"]["noNewPrivileges"] = no_new_privs.into();
        // As any other user, busybox itself makes some of those calls.
        spec["process"]["user"] = json!({"uid": 0, "gid": 1000, "additionalGids": [7]});
        spec["linux"]["seccomp"]["defaultAction"] = "SCMP_ACT_KILL_PROCESS".into();
        disallow(&mut spec, &[&unused, more].concat());
        let not_set_dumpable = json!([{"index": 0, "value": 4, "op": "SCMP_CMP_NE"}]);
        disallow(&mut spec, &["prctl"]);
        let rule =
            json!({"names": ["prctl"], "action": "SCMP_ACT_ALLOW", "args": not_set_dumpable});
        push(&mut spec["linux"]["seccomp"]["syscalls"], rule);
        let task = env.launch("c", &spec)?;
        spec["process"]["args"] = json!(["echo", "runs"]);
        assert_eq!(task.exec_process(&spec["process"])?.ok()?, "runs");
        assert_eq!(
            [env.status(task.pid, "Seccomp")?, env.status(task.pid, "Name")?],
            ["2", "sleep"]
        );
        task.remove()?;
    }
    Ok(())
}

#[test]
fn a_start_hook_runs_under_a_profile_that_allows_only_runcs_way_to_start_it() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = env.spec("cat /tmp/mark")?;
    disallow(&mut spec, &["memfd_create", "socketpair"]);
    let hook = json!({"path": "/bin/sh", "args": ["sh", "-c", "echo hooked >/tmp/mark"]});
    spec["hooks"]["startContainer"] = json!([hook]);
    assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, "hooked");
    Ok(())
}

#[test]
fn a_profile_may_be_empty_lack_names_or_list_a_foreign_architecture() -> Result<()> {
    let env = TestEnv::new()?;
    let base = env.spec("grep Seccomp: /proc/self/status")?;
    let (mut empty, mut foreign, mut nameless) = (base.clone(), base.clone(), base);
    empty["linux"]["seccomp"] = json!({});
    push(&mut foreign["linux"]["seccomp"]["architectures"], "SCMP_ARCH_LOONGARCH64".into());
    let rule = json!({"names": null, "action": "SCMP_ACT_ALLOW"});
    push(&mut nameless["linux"]["seccomp"]["syscalls"], rule);
    for (spec, mode) in [(empty, 0), (foreign, 2), (nameless, 2)] {
        assert_eq!(env.run_spec(BERTH, &spec)?.ok()?, format!("Seccomp:\t{mode}"));
    }
    Ok(())
}

#[test]
#[cfg_attr(feature = "without-conda", ignore = "needs conda-forge's runc 1.4")]
fn a_rule_for_a_call_newer_than_libseccomp_is_enforced() -> Result<()> {
    let env = TestEnv::new()?;
    let mseal = |runtime, spec: &Value| {
        let output = env.run_spec(runtime, spec)?.ok()?;
        anyhow::Ok(output.lines().find(|line| line.starts_with("mseal")).map(str::to_owned))
    };
    let mut spec = env.spec("berth-probe")?;
    push(&mut spec["linux"]["seccomp"]["syscalls"][0]["names"], "mseal".into());
    assert_eq!(mseal(BERTH, &spec)?, mseal(RUNC, &spec)?);
    let mut rule = json!({"names": ["mseal"], "action": "SCMP_ACT_ERRNO", "errnoRet": 13});
    for args in [json!([]), json!([{"index": 0, "value": 1, "op": "SCMP_CMP_EQ"}])] {
        rule["args"] = args;
        spec["linux"]["seccomp"] = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
        assert_contains(&mseal(BERTH, &spec)?.unwrap_or_default(), "Permission denied");
    }
    Ok(())
}

#[test]
fn a_denial_that_cannot_be_enforced_is_warned_of_at_every_create() -> Result<()> {
    let env = TestEnv::native()?;
    let mut spec = env.spec(IDLE)?;
    let rule = json!({"names": ["next_years_call"], "action": "SCMP_ACT_ERRNO"});
    spec["linux"]["seccomp"] = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
    for id in ["first", "second"] {
        env.launch(id, &spec)?;
        env.await_log(&format!(r#"id="{id}" msg="seccomp: \"next_years_call\" is not a known"#))?;
    }
    Ok(())
}
