//! System errors: reading them from a call's result, and putting them into words.

use std::error::Error;
use std::io;

/// The result of a call that returns -1 and sets `errno`.
pub fn check<T: Into<i64>>(result: T) -> io::Result<i64> {
    match result.into() {
        -1 => Err(io::Error::last_os_error()),
        value => Ok(value),
    }
}

/// An error and all of its causes, on one line.
pub fn describe(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    Vec::from_iter(causes.map(describe_one)).join(": ")
}

/// An error without its causes. A system error is spelled as Go spells it, because dockerd chooses
/// the exit codes 126 and 127 by looking for that spelling (`setExitCodeFromError`).
pub fn describe_one(error: &(dyn Error + 'static)) -> String {
    let errno = (error.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error))
        .or_else(|| error.downcast_ref::<rustix::io::Errno>().map(|errno| errno.raw_os_error()))
        .or_else(|| error.downcast_ref::<nix::Error>().map(|&errno| errno as i32));
    match errno {
        Some(errno) => nix::Error::from_raw(errno).desc().to_lowercase(),
        None => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn system_errors_read_as_docker_expects() {
        let error = crate::files::read("/no/such/file".as_ref()).unwrap_err();
        assert_eq!(describe(&error), "read \"/no/such/file\": no such file or directory");
        assert_eq!(describe(&rustix::io::Errno::ACCESS), "permission denied");
    }
}
