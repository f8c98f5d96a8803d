//! Log files that the release of commit 4b80264 wrote are still read back byte for byte.

use std::fs;
use std::path::Path;

use berth_io::logs::{LogReader, ReadOptions, list_dirs};

#[test]
fn every_format_of_the_first_release_gives_the_exact_output() -> std::io::Result<()> {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/4b80264");
    let stdout = fs::read(fixture.join("expected.stdout"))?;
    let stderr = fs::read(fixture.join("expected.stderr"))?;
    let dirs = list_dirs(&fixture.join("logs"))?;
    let names = Vec::from_iter(dirs.iter().map(|dir| (&*dir.namespace, &*dir.id)));
    assert_eq!(names, [("default", "cri"), ("default", "json"), ("default", "raw")]);

    for dir in &dirs {
        let mut reader = LogReader::open(&dir.path, ReadOptions::default())?;
        assert!(!reader.has_writer()?, "{}", dir.id);
        assert_eq!(reader.has_timestamps()?, dir.id != "raw", "{}", dir.id);
        let mut output = [Vec::new(), Vec::new()];
        reader.read(|fragment| {
            output[fragment.stream as usize].extend_from_slice(fragment.output);
            Ok(())
        })?;
        assert!(output[0] == stdout, "stdout of {} differs", dir.id);
        assert!(output[1] == stderr, "stderr of {} differs", dir.id);
    }
    Ok(())
}
