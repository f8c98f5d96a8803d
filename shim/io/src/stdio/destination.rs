//! Parsing the destination that a container manager gives for stdout or stderr.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use berth_config::Quoted;

use crate::error::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Destination {
    Nowhere,
    /// A plain path: a FIFO, or any other file that already exists.
    Path(PathBuf),
    /// `file://`
    File(PathBuf),
    /// `binary://` or `binary-v2://`
    Logger(LoggerProgram),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LoggerProgram {
    pub path: PathBuf,
    pub arguments: Vec<String>,
    /// Whether it must write a byte to signal that it is ready (`binary-v2://`). Otherwise closing
    /// the descriptor is enough.
    pub must_signal_ready: bool,
}

impl Destination {
    pub fn parse(text: &str) -> Result<Self> {
        let Some((scheme, rest)) = text.split_once("://").filter(|_| !text.starts_with('/')) else {
            return Ok(if text.is_empty() { Self::Nowhere } else { Self::Path(text.into()) });
        };
        let rest = rest.split('#').next().unwrap_or_default();
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let path = || {
            let is_escape = |part: &str| {
                part.as_bytes().get(..2).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit))
            };
            if !path.starts_with('/') || !path.split('%').skip(1).all(is_escape) {
                let text = Quoted::new(text);
                return Err(Error::invalid_argument(format_args!(
                    "{text} is not a {scheme}:///PATH"
                )));
            }
            let bytes = percent_encoding::percent_decode_str(path).collect();
            Ok(PathBuf::from(OsString::from_vec(bytes)))
        };
        match scheme {
            "file" => Ok(Self::File(path()?)),
            "binary" | "binary-v2" => {
                let (arguments, must_signal_ready) = (arguments(query), scheme == "binary-v2");
                Ok(Self::Logger(LoggerProgram { path: path()?, arguments, must_signal_ready }))
            }
            _ => Err(Error::unsupported(format_args!("output to {} URIs", Quoted::new(scheme)))),
        }
    }
}

/// Each key of the query and its first value, as containerd's `NewBinaryCmd` passes them.
fn arguments(query: &str) -> Vec<String> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for (key, value) in form_urlencoded::parse(query.as_bytes()).into_owned() {
        if pairs.iter().all(|(known, _)| *known != key) {
            pairs.push((key, value));
        }
    }
    pairs.into_iter().flat_map(<[String; 2]>::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uris_are_decoded_and_unsupported_schemes_are_named() {
        let parse = |text| Destination::parse(text).map_err(|error| error.to_string());
        assert_eq!(
            parse("file:///var/a%20b%2525.log?x=1"),
            Ok(Destination::File("/var/a b%25.log".into()))
        );
        assert_eq!(parse("/run/odd://name"), Ok(Destination::Path("/run/odd://name".into())));
        let arguments = ["--tag", "a b&", "-v", ""].map(str::to_owned).into();
        assert_eq!(
            parse("binary-v2:///bin/log?--tag=a+b%26&-v&--tag=c"),
            Ok(Destination::Logger(LoggerProgram {
                path: "/bin/log".into(),
                arguments,
                must_signal_ready: true
            }))
        );
        assert!(parse("file://relative").unwrap_err().contains("is not a file:///PATH"));
        assert!(parse("file:///cut%2").unwrap_err().contains("is not a file:///PATH"));
        assert!(parse("npipe:///a").unwrap_err().contains("\"npipe\" URIs"));
    }

    #[test]
    fn fuzz_a_uri_that_is_accepted_names_an_absolute_path() {
        berth_fuzz::fuzz(&["file:///a%20b?x#y", "binary://bin/log?a=b&c"], |_, text| {
            if let Ok(Destination::File(path) | Destination::Logger(LoggerProgram { path, .. })) =
                Destination::parse(text)
            {
                assert!(path.is_absolute());
            }
        });
    }
}
