//! Runs a container that forks at once beside a shared neighbour, under the stock shim and under
//! berth, and prints what the kernel says of each process.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berth_integration::{BERTH, Bed, Footprint, Io, Options, RUNC, Resident, Task};
use serde_json::{Value, json};

/// Each process prints its name, CPUs and cgroup with shell builtins, before doing anything else.
const FORKS_AT_ONCE: &str = r#"
report() {
    while read -r key value; do [ "$key" != Cpus_allowed_list: ] || cpus=$value; done </proc/self/status
    while IFS=: read -r _ names path; do
        case $names in *cpuset*) cgroup=$path ;; '') : "${cgroup:=$path}" ;; esac
    done </proc/self/cgroup
    echo "$1 $cpus $cgroup"
}
report fork-1 & report fork-2 & report init; wait; echo ready; exec sleep 600"#;

fn main() -> Result<()> {
    let bed = Bed::with(Options {
        containerd: "containerd-1.6",
        engines: &["runc-1.1"],
        ..Options::default()
    })?;
    println!(
        "\nA private containerd runs on CPUs 0-1. \"web\" is shared; \"db\" wants a CPU to itself."
    );

    let mut db = bed.spec(FORKS_AT_ONCE)?;
    db["linux"]["resources"]["cpu"]["cpus"] = "1".into();
    show(&bed, "The stock shim and runc, with --cpuset-cpus 1", RUNC, &db)?;

    let mut db = bed.spec(FORKS_AT_ONCE)?;
    db["annotations"] = json!({"berth.cores": "1"});
    show(&bed, "berth, with --annotation berth.cores=1", BERTH, &db)?;

    bed.assert_clean()?;
    println!(
        "\nTimes are of one run, not a benchmark. The box and everything in it is being removed."
    );
    Ok(())
}

fn show(bed: &Bed, title: &str, runtime: &str, db: &Value) -> Result<()> {
    let web = bed.create_with(runtime, "web", &bed.spec("exec sleep 600")?, Io::to_file())?;
    web.start()?;
    let before = bed.mask(web.pid)?;

    let db = bed.create_with(runtime, "db", db, Io::to_file())?;
    let created = db.created_in;
    // db's init exists and has run none of its code.
    let during = bed.mask(web.pid)?;
    let began = Instant::now();
    db.start()?;
    let started = created + began.elapsed();
    let seen = watch(&db, began, created)?;

    println!("\n{title}\n  {:<26}{:<6}{:<32}SEEN AFTER", "PROCESS", "CPUS", "CGROUP");
    for (line, after) in seen {
        let mut words = line.split(' ');
        let mut next = || words.next().context("a process printed a short report");
        println!(
            "  {:<26}{:<6}{:<32}{}",
            format!("db {}", next()?),
            next()?,
            next()?,
            milliseconds(after)
        );
    }
    let cgroup = bed.cgroups(web.pid)?.join(" ");
    println!("  {:<26}{before:<6}{cgroup}", "web, before db");
    println!("  {:<26}{during:<6}{cgroup}", "web, as db starts");
    let helpers = helpers(bed)?;
    db.remove()?;
    println!("  {:<26}{:<6}{cgroup}", "web, after db", bed.mask(web.pid)?);
    println!("  Create and start of db took {}. Helper processes:", milliseconds(started));
    helpers.iter().for_each(|helper| println!("    {helper}"));
    web.remove()
}

/// Each report, with how long after the create began it reached the log.
fn watch(db: &Task<'_>, began: Instant, created: Duration) -> Result<Vec<(String, Duration)>> {
    let mut seen = Vec::new();
    while began.elapsed() < berth_integration::patience() {
        let output = db.output()?;
        for line in
            output.split_inclusive('\n').skip(seen.len()).filter_map(|line| line.strip_suffix('\n'))
        {
            if line == "ready" {
                return Ok(seen);
            }
            seen.push((line.to_owned(), created + began.elapsed()));
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    anyhow::bail!("db did not report; it printed {:?}", db.output()?)
}

fn helpers(bed: &Bed) -> Result<Vec<String>> {
    let describe = |helper: Resident| {
        let Footprint { pss_kib, threads, descriptors } = bed.footprint(helper.pid)?;
        Ok(format!(
            "{:<26}threads {threads:<4}descriptors {descriptors:<4}PSS {pss_kib} KiB",
            helper.program()
        ))
    };
    bed.helpers().into_iter().map(describe).collect()
}

fn milliseconds(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}
