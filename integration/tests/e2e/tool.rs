//! `berth ps`, `cores` and `plan`, and the behaviour that all commands share.

use anyhow::Result;
use berth_integration::{SETTINGS, TestEnv, await_eq};
use serde_json::json;

use crate::{IDLE, annotated, assert_contains, push, reserving};

#[test]
fn ps_and_cores_show_what_the_kernel_has_and_why() -> Result<()> {
    let env = TestEnv::native()?;
    assert_eq!(env.berth_json("ps")?, json!([]));
    let web = env.launch("web", &env.spec(IDLE)?)?;
    let db = env.launch("db", &reserving(&env, IDLE)?)?;
    let listed = env.berth_json("ps")?;
    let fields = |at: usize| {
        json!(
            ["id", "namespace", "class", "cpus", "pid", "engine", "cgroup"]
                .map(|it| &listed[at][it])
        )
    };
    assert_eq!(
        fields(0),
        json!([
            "db",
            "default",
            "reserved",
            "1",
            db.pid,
            "native",
            env.cgroup_of("reserved", "db")
        ])
    );
    assert_eq!(
        fields(1),
        json!(["web", "default", "shared", "0", web.pid, "native", env.cgroup_of("shared", "web")])
    );
    assert_eq!(env.berth("ps w | awk '{print $1, $3, $4}'")?.ok()?, "ID CLASS CPUS\nweb shared 0");
    assert_eq!(env.berth_json("ps -n other")?, json!([]));
    assert_contains(&env.berth("ps x")?.stderr, r#"no container "x" is running"#);

    assert_contains(&env.berth("cores")?.ok()?, "A  default/db [berth.cores=1]: 1");
    assert_contains(&env.berth("cores 1")?.ok()?, "default/db, reserved: berth.cores=1");
    assert_contains(&env.berth("cores 4000")?.stderr, "CPU 4000 is not online");
    let cpus = env.berth_json("cores 0-1")?;
    assert_eq!(
        json!([cpus[0]["use"], cpus[1]["use"], cpus[1]["holder"]["id"]]),
        json!(["system", "reserved", "db"])
    );

    env.write(
        format!("{}/cpuset.cpus", env.cgroup_dir("cpuset", &env.cgroup_of("shared", "web"))),
        "0-1",
    )?;
    assert_eq!(env.berth_json("ps web")?[0]["cpus"], "0-1");
    assert_contains(&env.berth("cores 1")?.ok()?, "2 containers can run on it");
    Ok(())
}

#[test]
fn plan_says_what_a_create_then_does_and_changes_nothing() -> Result<()> {
    let env = TestEnv::new()?;
    assert_eq!(env.berth_json("plan berth.cores=1")?["cpus"], "1");
    assert!(!env.path("/run/berth").exists());
    let web = env.launch("web", &env.spec(IDLE)?)?;
    let planned = env.berth_json("plan cores=1")?;
    assert_eq!(json!([planned["class"], planned["moved"][0]["id"]]), json!(["reserved", "web"]));
    assert_eq!((env.mask(web.pid)?.as_str(), env.ledger("reserved").len()), ("0-1", 0));

    let db = env.launch("db", &reserving(&env, IDLE)?)?;
    assert_eq!(planned["cpus"], env.mask(db.pid)?);
    for (request, reason) in [
        ("cores=1", "CPU 1 is reserved by default/db"),
        ("core=1", "nearest valid key"),
        ("cores", "KEY=VALUE"),
    ] {
        let refused = env.berth(&format!("plan {request}"))?;
        assert!(refused.status > 0 && refused.stderr.contains(reason), "{refused:?}");
    }
    assert_contains(&env.berth_json("plan cores=1")?["refused"].to_string(), "too few are free");
    Ok(())
}

#[test]
fn commands_tolerate_a_closed_pipe_escape_names_and_ask_for_root() -> Result<()> {
    let env = TestEnv::new()?;
    let mut spec = annotated(&env, IDLE, &[])?;
    push(
        &mut spec["process"]["env"],
        format!("NOMAD_JOB_NAME=j{}", "\x1b[2J\u{9b}\u{202e}".repeat(8000)).into(),
    );
    push(&mut spec["process"]["env"], "NOMAD_TASK_NAME=t\nforged".into());
    env.launch("c", &spec)?;
    env.sh(
        "cp $(command -v berth) /run/berth-copy; chmod 755 /run/berth-copy; mkfifo /run/closed",
    )?;
    for command in [
        "ps",
        "ps --json",
        "cores 0",
        "plan cores=1",
        "stats --interval 0.1",
        "metrics",
        "doctor",
        "events",
    ] {
        let shown = env.berth(command)?.ok()?;
        assert!(
            !shown.contains(['\x1b', '\u{9b}', '\u{202e}']) && !shown.contains("\nforged"),
            "{shown}"
        );
        let piped = env.berth(&format!("{command} 3<>/run/closed >/run/closed 3<&-"))?;
        assert_eq!((piped.status, &*piped.stderr), (0, ""), "{command}");
        let nobody = format!("setpriv --reuid 65534 /run/berth-copy --config {SETTINGS} {command}");
        let refused = env.run(&Vec::from_iter(nobody.split(' ')))?;
        assert!(
            refused.status == 1 && refused.stderr.ends_with("run this as root\n"),
            "{refused:?}"
        );
    }
    Ok(())
}

#[test]
fn on_a_terminal_stats_refreshes_in_place_until_q_and_colour_can_be_refused() -> Result<()> {
    let env = TestEnv::new()?;
    let task = env.launch("db", &reserving(&env, IDLE)?)?;
    let berth = format!("berth --config {SETTINGS}");
    let coloured = |variables: &str| {
        let command = format!("TERM=xterm {variables} {berth} cores");
        anyhow::Ok(env.run(&["script", "-qec", &command, "/dev/null"])?.ok()?.contains('\x1b'))
    };
    assert_eq!([coloured("")?, coloured("NO_COLOR=1")?], [true, false]);

    // The shell outlives a Ctrl-C, and shows whether the terminal is as it was.
    for (key, status) in [("q", 0), ("C-c", 130)] {
        let stats = format!(
            r#"trap : INT; was=$(stty -g); echo above; {berth} stats --interval 100ms
            echo $? >/run/{key}; [ "$was" = "$(stty -g)" ] && touch /run/{key}.same; {IDLE}"#
        );
        env.run(&[
            "tmux",
            "new-session",
            "-d",
            "-s",
            key,
            "-x",
            "70",
            "-y",
            "10",
            "bash",
            "-c",
            &stats,
        ])?
        .ok()?;
        let screen =
            || env.sh(&format!("tmux capture-pane -t {key} -p -S - | awk 'NF {{print $1, $7}}'"));
        let execs = u32::from(key != "q");
        await_eq(screen, format!("above \nID EXECS\ndb {execs}"))?;
        task.exec("true")?;
        await_eq(screen, format!("above \nID EXECS\ndb {}", execs + 1))?;
        env.run(&["tmux", "send-keys", "-t", key, key])?.ok()?;
        await_eq(|| Ok(env.path(format!("/run/{key}.same")).exists()), true)?;
        assert_eq!(env.read(format!("/run/{key}"))?, format!("{status}\n"));
    }
    Ok(())
}
