//! Runs a container that forks at once beside a shared neighbour, under the stock shim and under
//! berth, and prints what the kernel says of each process. Then it measures the time that an
//! application loses to busy neighbours under each.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use berth_integration::{
    BERTH, Io, Options, ProcessInfo, RUNC, ResourceUsage, Task, TestEnv, eventually,
};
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
/// How long the lost time is measured for.
const SECONDS: usize = 3;

fn main() -> Result<()> {
    let env = TestEnv::with(Options {
        containerd: "containerd-1.6",
        programs: &["runc-1.1"],
        ..Options::default()
    })?;
    println!(
        "\nA private containerd runs on CPUs 0-1. \"web\" is shared; \"db\" wants a CPU to itself."
    );

    let mut db = env.spec(FORKS_AT_ONCE)?;
    db["linux"]["resources"]["cpu"]["cpus"] = "1".into();
    show(&env, "The stock shim and runc, with --cpuset-cpus 1", RUNC, &db)?;

    let mut db = env.spec(FORKS_AT_ONCE)?;
    db["annotations"] = json!({"berth.cores": "1"});
    show(&env, "berth, with --annotation berth.cores=1", BERTH, &db)?;

    println!("\nTime that a spinning application loses, in one run of {SECONDS} s each");
    let mut pinned = env.spec("exec berth-probe spin")?;
    let mut reserved = pinned.clone();
    pinned["linux"]["resources"]["cpu"]["cpus"] = "1".into();
    reserved["annotations"] = json!({"berth.cores": "1"});
    show_lost_time(&env, "alone", RUNC, &pinned, 0)?;
    show_lost_time(&env, "two busy neighbours, runc, --cpuset-cpus 1", RUNC, &pinned, 2)?;
    show_lost_time(&env, "two busy neighbours, berth, berth.cores=1", BERTH, &reserved, 2)?;
    env.assert_clean()
}

fn show_lost_time(
    env: &TestEnv,
    title: &str,
    runtime: &str,
    application: &Value,
    neighbours: usize,
) -> Result<()> {
    print!("  {title:<46}");
    std::io::stdout().flush()?;
    let launch = |id: &str, spec: &Value| {
        let task = env.create_with(runtime, id, spec, Io::to_file())?;
        task.start().map(|_| task)
    };
    let busy = env.spec("while :; do :; done")?;
    let neighbours = (0..neighbours).map(|index| launch(&format!("busy{index}"), &busy));
    let neighbours = neighbours.collect::<Result<Vec<_>>>()?;
    let application = launch("application", application)?;
    // It prints the share of each second that it has lost. Polling for that would disturb it.
    std::thread::sleep(Duration::from_secs(SECONDS as u64));
    let shares = eventually(|| {
        let shares =
            application.output()?.lines().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
        Ok(shares.get(..SECONDS).context("the application has not reported")?.to_vec())
    })?;
    println!("{:5.1}%", shares.iter().sum::<f64>() / SECONDS as f64 * 100.0);
    neighbours.into_iter().chain([application]).try_for_each(Task::remove)
}

fn show(env: &TestEnv, title: &str, runtime: &str, db: &Value) -> Result<()> {
    let web = env.create_with(runtime, "web", &env.spec("exec sleep 600")?, Io::to_file())?;
    web.start()?;
    let before = env.mask(web.pid)?;

    let db = env.create_with(runtime, "db", db, Io::to_file())?;
    let created = db.created_in;
    // db's init exists and has run none of its code.
    let during = env.mask(web.pid)?;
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
    let cgroup = env.cgroups(web.pid)?.join(" ");
    println!("  {:<26}{before:<6}{cgroup}", "web, before db");
    println!("  {:<26}{during:<6}{cgroup}", "web, as db starts");
    let shim_processes = shim_processes(env)?;
    db.remove()?;
    println!("  {:<26}{:<6}{cgroup}", "web, after db", env.mask(web.pid)?);
    println!("  Create and start of db took {}. Helper processes:", milliseconds(started));
    shim_processes.iter().for_each(|process| println!("    {process}"));
    web.remove()
}

/// Each line that db prints, with the time from the start of the create until it reached the log.
fn watch(db: &Task<'_>, began: Instant, created: Duration) -> Result<Vec<(String, Duration)>> {
    let mut seen = Vec::new();
    while began.elapsed() < berth_integration::default_timeout() {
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

fn shim_processes(env: &TestEnv) -> Result<Vec<String>> {
    let describe = |process: ProcessInfo| {
        let ResourceUsage { pss_kib, threads, descriptors } = env.resource_usage(process.pid)?;
        Ok(format!(
            "{:<26}threads {threads:<4}descriptors {descriptors:<4}PSS {pss_kib} KiB",
            process.program()
        ))
    };
    env.shim_processes().into_iter().map(describe).collect()
}

fn milliseconds(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}
