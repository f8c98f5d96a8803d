//! A refusal has the status code of its reason. `stalls` has those that are unavailable.

use anyhow::Result;
use berth_integration::{Code, Status, TestEnv};

use crate::{IDLE, annotated, reserving};

#[test]
fn a_refusal_is_invalid_exhausted_or_a_failed_precondition() -> Result<()> {
    let env = TestEnv::new()?;
    env.set_settings("max_per_container = 1")?;
    let code = |annotations: &[(&str, &str)]| {
        anyhow::Ok(Status::of(env.create("c", &annotated(&env, IDLE, annotations)?))?.code)
    };
    let owner = env.launch("owner", &reserving(&env, IDLE)?)?;
    assert_eq!(code(&[("berth.cores", "1")])?, Code::RESOURCE_EXHAUSTED);
    assert_eq!(code(&[("berth.cpuset", "1")])?, Code::RESOURCE_EXHAUSTED);
    assert_eq!(code(&[("berth.cores", "2")])?, Code::INVALID_ARGUMENT);
    assert_eq!(code(&[("berth.cpuset", "4000")])?, Code::INVALID_ARGUMENT);
    assert_eq!(code(&[("berth.cores", "1"), ("berth.numa", "63")])?, Code::INVALID_ARGUMENT);

    let path = format!("/run/berth/ledger/reserved/{}", env.ledger("reserved")[0]);
    env.write(path, "{")?;
    assert_eq!(code(&[("berth.cores", "1")])?, Code::FAILED_PRECONDITION);
    owner.remove().and_then(|()| env.assert_clean())
}
