//! `berth_hooks::files`.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use berth_hooks::files::{self, FileError};

use crate::shape::SendError;

#[test]
fn types_and_signatures_are_unchanged() {
    implements!([FileError]: SendError);
    let _: FileError = FileError::at::<ErrorKind>("read", Path::new("/a"))(ErrorKind::Other);
    let _: fn(&FileError) -> io::ErrorKind = FileError::kind;
    let _: fn(&FileError) -> bool = FileError::is_gone;
    let _: fn(Result<u8, FileError>) -> Result<Option<u8>, FileError> = files::unless_gone::<u8>;
    let _: fn(&Path) -> Result<String, FileError> = files::read;
    let _: fn(&Path, u64) -> Result<Vec<u8>, FileError> = files::read_bounded;
    let _: fn(&Path) -> Result<u8, FileError> = files::parse::<u8>;
    let _: fn(&Path, u8) -> Result<(), FileError> = files::write;
    let _: fn(&Path, &[u8], u32) -> Result<(), FileError> = files::replace;
    let _: fn(&Path) -> Result<(), FileError> = files::remove;
    let _: fn(&Path) -> Result<(), FileError> = files::private_dir;
    let _: fn(&Path) -> Result<File, FileError> = files::lock;
}

#[test]
fn files_are_written_read_and_removed() -> Result<()> {
    let temp = tempfile::tempdir()?;
    let (dir, file) = (temp.path().join("a/b"), temp.path().join("a/b/file"));
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    files::private_dir(&dir)?;
    assert!(files::write(&file, 1).unwrap_err().is_gone());
    files::replace(&file, b"12\n", 0o600)?;
    assert_eq!([mode(&dir), mode(&file)], [0o700, 0o600]);

    files::write(&file, 34)?;
    assert_eq!(files::unless_gone(files::read(&file))?.as_deref(), Some("34\n"));
    assert_eq!(files::parse::<u32>(&file)?, 34);
    assert_eq!(files::parse::<bool>(&file).unwrap_err().kind(), ErrorKind::InvalidData);
    assert_eq!(files::read_bounded(&file, 3)?, b"34\n");
    assert!(!files::read_bounded(&file, 2).unwrap_err().is_gone());

    files::remove(&file)?;
    files::remove(&file)?;
    assert_eq!(files::read(&file).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(files::unless_gone(files::read(&file))?, None);

    let _lock = files::lock(&file)?;
    assert_eq!(mode(&file), 0o600);
    Ok(())
}
