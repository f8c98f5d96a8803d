//! `berth_hooks`: planning, admitting and updating a container.

use std::fmt::Debug;
use std::path::Path;

use anyhow::Result;
use berth_config::{CgroupPath, CpuSet, Request, RequestError, Reservation, Settings};
use berth_hooks::cgroup::systemd::Opening;
use berth_hooks::cgroup::{Cgroup, Driver, Layout};
use berth_hooks::ledger::Claim;
use berth_hooks::placement::{Class, Placement, Reason, Refusal};
use berth_hooks::{
    Admitted, Applicant, Error, Location, Node, ParentError, Plan, RawSpec, Survey, admit, plan,
    reassign, repin, takes_mems,
};
use serde_json::{Value, json};

use crate::shape::{Auto, Data};
use crate::support::{IdleProcess, cpus, in_sandbox, path, record, settings, spec};

const BUNDLE: &str = "/run/bundle";

#[test]
fn types_and_signatures_are_unchanged() {
    exhaustive_struct!(Applicant { namespace: &str, id: &str, bundle: &Path });
    exhaustive_struct!(Admitted { class: Class, cpus: CpuSet });
    exhaustive_struct!(Location { path: CgroupPath, driver: Driver, in_spec: String });
    public_fields!(Plan { request: Request, location: Location });
    implements!([Applicant<'_>]: Auto + Debug + Copy);
    implements!([Admitted, Plan]: Auto + Debug + Clone);
    implements!([Location]: Data);

    let _: fn(&Settings, Applicant<'_>, &RawSpec) -> Result<Plan, Error> = plan;
    let _: fn(
        &mut Node<'_>,
        &Settings,
        Applicant<'_>,
        &Plan,
        &Cgroup,
        Option<&Opening>,
        &mut RawSpec,
    ) -> Result<Admitted, Error> = admit;
    let _: fn(&mut Node<'_>, &Cgroup, &Path, CpuSet, Option<u64>) -> Result<(), Error> = reassign;
    let _: fn(&Node<'_>, &Cgroup, &Path, CpuSet) -> Result<(), Error> = repin;
    let _: fn(&Claim, &CpuSet) -> Result<bool, Error> = takes_mems;
}

fn applicant(id: &str) -> Applicant<'_> {
    Applicant { namespace: "default", id, bundle: Path::new(BUNDLE) }
}

fn plan_for(json: Value) -> Result<Plan, Error> {
    plan(&settings(), applicant("db"), &spec(json))
}

/// Plans and admits a container. Returns its cgroup and its injected spec too.
fn create(
    node: &mut Node<'_>,
    id: &str,
    json: Value,
) -> Result<(Admitted, Cgroup, RawSpec), Error> {
    let mut spec = spec(json);
    let plan = plan(&settings(), applicant(id), &spec)?;
    let cgroup = Layout::detect()?.cgroup(plan.location.path.clone());
    let admitted = admit(node, &settings(), applicant(id), &plan, &cgroup, None, &mut spec)?;
    Ok((admitted, cgroup, spec))
}

#[track_caller]
fn reason<T: Debug>(result: Result<T, Error>) -> Reason {
    match result {
        Err(Error::Refused(Refusal { reason, .. })) => reason,
        other => panic!("not a refusal: {other:?}"),
    }
}

#[test]
fn a_plan_has_the_request_and_the_cgroup() -> Result<()> {
    let Plan { request, location, .. } = plan_for(json!({"annotations": {"berth.cpuset": "1"}}))?;
    let reservation = Some(Reservation::Exact(cpus("1")));
    assert_eq!(request, Request { reservation, ..Request::default() });
    let in_spec = "/berth/reserved/default--db".to_owned();
    assert_eq!(location, Location { path: path(&in_spec), driver: Driver::Cgroupfs, in_spec });

    let scope = Location {
        path: path("/berth.slice/berth-shared.slice/docker-default--db.scope"),
        driver: Driver::Systemd,
        in_spec: "berth-shared.slice:docker:default--db".to_owned(),
    };
    assert_eq!(
        plan_for(json!({"linux": {"cgroupsPath": "system.slice:docker:db"}}))?.location,
        scope
    );
    Ok(())
}

#[test]
fn an_invalid_plan_gives_its_error() {
    let annotated = |annotations| plan_for(json!({"annotations": annotations})).unwrap_err();
    assert!(matches!(
        annotated(json!({"berth.smt": "off"})),
        Error::Request(RequestError::NoReservation("berth.smt"))
    ));
    assert!(matches!(
        annotated(json!({"berth.cores": "1", "berth.isolation": "host"})),
        Error::HostIsolationForbidden
    ));
    assert!(matches!(annotated(json!({"berth.cgroup-parent": "/a"})),
        Error::Parent(ParentError::NotAllowed(parent)) if parent == path("/a")));
    let in_pod = |key: &str, value| {
        annotated(json!({
            "io.kubernetes.cri.container-type": "container",
            "io.kubernetes.cri.container-name": "app",
            key: value,
        }))
    };
    assert!(matches!(
        in_pod("berth.cgroup-parent", "/a"),
        Error::Parent(ParentError::WouldEscape(_))
    ));
    assert_eq!(
        reason::<()>(Err(in_pod("berth.cores/app", "1"))),
        Reason::AboveRequest { wanted: 1, requested: 0 }
    );

    let at = |cgroup| plan_for(json!({"linux": {"cgroupsPath": cgroup}})).unwrap_err();
    assert!(matches!(at("/"), Error::Parent(ParentError::Root)));
    assert!(matches!(at("/a/.."), Error::Parent(ParentError::Path(_))));
    assert!(matches!(at("a:b:c"), Error::Parent(ParentError::UnitName(_, "slice"))));
    let cpuset = json!({"linux": {"resources": {"cpu": {"cpus": "x"}}}});
    assert!(matches!(plan_for(cpuset), Err(Error::Spec(_))));
}

#[test]
fn bound_memory_stays_on_its_numa_node() -> Result<()> {
    let mut claim = Claim::from(record("db", Class::Reserved, "1"));
    assert!(takes_mems(&claim, &cpus("0"))?);
    claim.terms.node = Some(1);
    assert!(!takes_mems(&claim, &cpus("0-1"))?);
    assert_eq!(
        reason(takes_mems(&claim, &cpus("0"))),
        Reason::MemoryIsBound { node: 1, to: cpus("0") }
    );
    Ok(())
}

#[test]
fn admit_reserves_cpus_creates_the_cgroup_and_injects_the_spec() -> Result<()> {
    in_sandbox(|| {
        let (layout, state_dir) = (Layout::detect()?, settings().state_dir);
        let mut node = Node::lock(&state_dir, &layout)?;
        let (Admitted { class, cpus: given }, web, _) = create(&mut node, "web", json!({}))?;
        assert_eq!((class, given), (Class::Shared, cpus("0-1")));
        let neighbour = IdleProcess::spawn_in(&web)?;

        let reserving = json!({
            "annotations": {"berth.cores": "1"},
            "linux": {"resources": {"cpu": {"quota": 100_000}}},
        });
        let survey = Survey::take(&state_dir, &layout)?;
        let decided = survey.decide(&settings(), applicant("db"), &plan_for(reserving.clone())?)?;
        assert_eq!(decided.placement, Placement { class: Class::Reserved, cpus: cpus("1") });
        assert_eq!(neighbour.mask(), "0-1");

        let (admitted, db, injected) = create(&mut node, "db", reserving.clone())?;
        assert_eq!((admitted.class, admitted.cpus), (Class::Reserved, cpus("1")));
        assert_eq!(node.claim(db.path(), Path::new(BUNDLE))?, decided);
        assert_eq!((db.effective_cpus()?, neighbour.mask()), (cpus("1"), "0".into()));
        let linux = json!({
            "cgroupsPath": "/berth/reserved/default--db",
            "resources": {"cpu": {"cpus": "1", "quota": -1}},
        });
        assert_eq!((&injected.value()["linux"], injected.env("BERTH_CPUS")), (&linux, Some("1")));
        assert_eq!(reason(create(&mut node, "rival", reserving)), Reason::TooFew { wanted: 1 });

        node.leave(db.path(), Path::new(BUNDLE))?;
        db.remove()?;
        assert_eq!(neighbour.mask(), "0-1");
        Ok(())
    })
}

#[test]
fn admit_honours_a_change_to_the_plans_request() -> Result<()> {
    in_sandbox(|| {
        let layout = Layout::detect()?;
        let mut node = Node::lock(&settings().state_dir, &layout)?;
        let (mut plan, mut spec) = (plan_for(json!({}))?, spec(json!({})));
        plan.request.reservation = Some(Reservation::Exact(cpus("1")));
        plan.location.in_spec = "/test/db".to_owned();
        let cgroup = layout.cgroup(path("/test/db"));
        let admitted =
            admit(&mut node, &settings(), applicant("db"), &plan, &cgroup, None, &mut spec)?;
        assert_eq!((admitted.class, cgroup.effective_cpus()?), (Class::Reserved, cpus("1")));
        assert_eq!(spec.value()["linux"]["cgroupsPath"], "/test/db");
        Ok(())
    })
}

#[test]
fn an_update_pins_a_shared_container_but_does_not_move_a_reservation() -> Result<()> {
    in_sandbox(|| {
        let (layout, bundle) = (Layout::detect()?, Path::new(BUNDLE));
        let mut node = Node::lock(&settings().state_dir, &layout)?;
        let (_, web, _) = create(&mut node, "web", json!({}))?;
        repin(&node, &web, bundle, cpus("1"))?;
        assert_eq!(web.effective_cpus()?, cpus("1"));
        reassign(&mut node, &web, bundle, cpus("0"), None)?;
        let pinned = Placement { class: Class::Pinned, cpus: cpus("0") };
        assert_eq!(node.claim(web.path(), bundle)?.placement, pinned);

        let (_, db, _) = create(&mut node, "db", json!({"annotations": {"berth.cores": "1"}}))?;
        repin(&node, &db, bundle, cpus("1"))?;
        assert_eq!(
            reason(reassign(&mut node, &db, bundle, cpus("0"), None)),
            Reason::Immovable { own: cpus("1"), to: cpus("0") }
        );
        Ok(())
    })
}

#[test]
fn only_reassign_moves_an_adopted_reservation() -> Result<()> {
    in_sandbox(|| {
        let (layout, bundle) = (Layout::detect()?, Path::new(BUNDLE));
        let mut node = Node::lock(&settings().state_dir, &layout)?;
        let (_, web, _) = create(&mut node, "web", json!({}))?;
        let nomad_task = json!({
            "process": {"env": ["NOMAD_ALLOC_ID=a", "NOMAD_ALLOC_DIR=/alloc", "NOMAD_CPU_CORES=1"]},
            "mounts": [{"source": "/opt/nomad/alloc/a/alloc", "destination": "/alloc"}],
            "linux": {"resources": {"cpu": {"cpus": "1"}}},
        });
        let (_, task, _) = create(&mut node, "task", nomad_task)?;
        assert_eq!(node.claim(task.path(), bundle)?.terms.adopted, Some(cpus("0")));
        assert_eq!([task.effective_cpus()?, web.effective_cpus()?], [cpus("1"), cpus("0")]);

        assert!(matches!(reason(repin(&node, &task, bundle, cpus("0"))), Reason::Immovable { .. }));
        reassign(&mut node, &task, bundle, cpus("0"), None)?;
        assert_eq!([task.effective_cpus()?, web.effective_cpus()?], [cpus("0"), cpus("1")]);
        Ok(())
    })
}
