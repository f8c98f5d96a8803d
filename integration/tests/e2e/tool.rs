//! `berth ps`, `cores` and `plan`, and the habits that all commands share.

use anyhow::Result;
use berth_integration::{Bed, SETTINGS, await_eq};
use serde_json::json;

use crate::{IDLE, annotated, assert_contains, push, reserving};

#[test]
fn ps_and_cores_show_what_the_kernel_has_and_why() -> Result<()> {
    let bed = Bed::native()?;
    assert_eq!(bed.berth_json("ps")?, json!([]));
    let web = bed.launch("web", &bed.spec(IDLE)?)?;
    let db = bed.launch("db", &reserving(&bed, IDLE)?)?;
    let listed = bed.berth_json("ps")?;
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
            bed.cgroup_of("reserved", "db")
        ])
    );
    assert_eq!(
        fields(1),
        json!(["web", "default", "shared", "0", web.pid, "native", bed.cgroup_of("shared", "web")])
    );
    assert_eq!(bed.berth("ps w | awk '{print $1, $3, $4}'")?.ok()?, "ID CLASS CPUS\nweb shared 0");
    assert_eq!(bed.berth_json("ps -n other")?, json!([]));
    assert_contains(&bed.berth("ps x")?.stderr, r#"no container "x" is running"#);

    assert_contains(&bed.berth("cores")?.ok()?, "A  default/db [berth.cores=1]: 1");
    assert_contains(&bed.berth("cores 1")?.ok()?, "default/db, reserved: berth.cores=1");
    assert_contains(&bed.berth("cores 4000")?.stderr, "CPU 4000 is not online");
    let cpus = bed.berth_json("cores 0-1")?;
    assert_eq!(
        json!([cpus[0]["use"], cpus[1]["use"], cpus[1]["holder"]["id"]]),
        json!(["system", "reserved", "db"])
    );

    bed.write(
        format!("{}/cpuset.cpus", bed.cgroup_dir("cpuset", &bed.cgroup_of("shared", "web"))),
        "0-1",
    )?;
    assert_eq!(bed.berth_json("ps web")?[0]["cpus"], "0-1");
    assert_contains(&bed.berth("cores 1")?.ok()?, "2 containers can run on it");
    Ok(())
}

#[test]
fn plan_says_what_a_create_then_does_and_changes_nothing() -> Result<()> {
    let bed = Bed::new()?;
    assert_eq!(bed.berth_json("plan berth.cores=1")?["cpus"], "1");
    assert!(!bed.path("/run/berth").exists());
    let web = bed.launch("web", &bed.spec(IDLE)?)?;
    let planned = bed.berth_json("plan cores=1")?;
    assert_eq!(json!([planned["class"], planned["moved"][0]["id"]]), json!(["reserved", "web"]));
    assert_eq!((bed.mask(web.pid)?.as_str(), bed.ledger("reserved").len()), ("0-1", 0));

    let db = bed.launch("db", &reserving(&bed, IDLE)?)?;
    assert_eq!(planned["cpus"], bed.mask(db.pid)?);
    for (request, reason) in
        [("cores=1", "default/db holds 1"), ("core=1", "nearest valid key"), ("cores", "KEY=VALUE")]
    {
        let refused = bed.berth(&format!("plan {request}"))?;
        assert!(refused.status > 0 && refused.stderr.contains(reason), "{refused:?}");
    }
    assert_contains(&bed.berth_json("plan cores=1")?["refused"].to_string(), "too few are free");
    Ok(())
}

#[test]
fn a_closed_pipe_is_no_error_a_name_is_only_text_and_others_are_told_to_be_root() -> Result<()> {
    let bed = Bed::new()?;
    let mut spec = annotated(&bed, IDLE, &[])?;
    push(
        &mut spec["process"]["env"],
        format!("NOMAD_JOB_NAME=j{}", "\x1b[2J\u{9b}\u{202e}".repeat(8000)).into(),
    );
    push(&mut spec["process"]["env"], "NOMAD_TASK_NAME=t\nforged".into());
    bed.launch("c", &spec)?;
    bed.sh(
        "cp $(command -v berth) /run/berth-copy; chmod 755 /run/berth-copy; mkfifo /run/closed",
    )?;
    for command in
        ["ps", "ps --json", "cores 0", "plan cores=1", "stats --interval 0.1", "metrics", "doctor"]
    {
        let shown = bed.berth(command)?.ok()?;
        assert!(
            !shown.contains(['\x1b', '\u{9b}', '\u{202e}']) && !shown.contains("\nforged"),
            "{shown}"
        );
        let piped = bed.berth(&format!("{command} 3<>/run/closed >/run/closed 3<&-"))?;
        assert_eq!((piped.status, &*piped.stderr), (0, ""), "{command}");
        let nobody = format!("setpriv --reuid 65534 /run/berth-copy --config {SETTINGS} {command}");
        let refused = bed.run(&Vec::from_iter(nobody.split(' ')))?;
        assert!(
            refused.status == 1 && refused.stderr.ends_with("run this as root\n"),
            "{refused:?}"
        );
    }
    Ok(())
}

#[test]
fn on_a_terminal_stats_refreshes_in_place_and_colour_can_be_refused() -> Result<()> {
    let bed = Bed::new()?;
    let task = bed.launch("db", &reserving(&bed, IDLE)?)?;
    let berth = format!("berth --config {SETTINGS}");
    let coloured = |variables: &str| {
        let command = format!("TERM=xterm {variables} {berth} cores");
        anyhow::Ok(bed.run(&["script", "-qec", &command, "/dev/null"])?.ok()?.contains('\x1b'))
    };
    assert_eq!([coloured("")?, coloured("NO_COLOR=1")?], [true, false]);

    let stats = format!("echo above; {berth} stats --interval 100ms");
    bed.run(&["tmux", "new-session", "-d", "-x", "70", "-y", "10", &stats])?.ok()?;
    let screen = || bed.sh("tmux capture-pane -p -S - | awk 'NF {print $1, $7}'");
    await_eq(screen, "above \nID EXECS\ndb 0")?;
    task.exec("true")?;
    await_eq(screen, "above \nID EXECS\ndb 1")
}
