//! Every failpoint has a test.

use anyhow::Result;
use berth_integration::workspace_dir;

use crate::sources::{packages, rust_files};

#[test]
fn the_tests_visit_every_failpoint() -> Result<()> {
    let tests = workspace_dir().join("integration/tests/e2e/faults/failpoints.rs");
    let (tests, mut count) = (std::fs::read_to_string(tests)?, 0);
    for package in packages()? {
        for path in rust_files(&package.dir.join("src"))? {
            for rest in std::fs::read_to_string(&path)?.split("failpoint(\"").skip(1) {
                let name = rest.split('"').next().unwrap_or_default();
                assert!(tests.contains(&format!("\"{name}\"")), "{name} in {path:?} has no test");
                count += 1;
            }
        }
    }
    assert!(count > 30, "only {count} failpoints were found");
    Ok(())
}
