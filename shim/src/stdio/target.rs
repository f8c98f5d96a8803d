//! Where an engine says that an output should go.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::Result;
use berth_config::Quoted;

use crate::fault::{Kind, unsupported};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    Nowhere,
    /// A FIFO, or whatever else is there already.
    Path(PathBuf),
    /// `file://`
    File(PathBuf),
    /// `binary://` or `binary-v2://`
    Logger(Program),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Program {
    pub path: PathBuf,
    pub arguments: Vec<String>,
    /// Whether it must say that it is ready, rather than only close its descriptor.
    pub must_answer: bool,
}

impl Target {
    pub fn parse(target: &str) -> Result<Self> {
        let Some((scheme, rest)) = target.split_once("://").filter(|_| !target.starts_with('/'))
        else {
            return Ok(if target.is_empty() { Self::Nowhere } else { Self::Path(target.into()) });
        };
        let rest = rest.split('#').next().unwrap_or_default();
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let path = || {
            let is_escape = |piece: &str| {
                piece.as_bytes().get(..2).is_some_and(|hex| hex.iter().all(u8::is_ascii_hexdigit))
            };
            if !path.starts_with('/') || !path.split('%').skip(1).all(is_escape) {
                let target = Quoted::new(target);
                return Err(Kind::InvalidArgument
                    .because(format_args!("{target} is not a {scheme}:///PATH")));
            }
            let bytes = percent_encoding::percent_decode_str(path).collect();
            Ok(PathBuf::from(OsString::from_vec(bytes)))
        };
        match scheme {
            "file" => Ok(Self::File(path()?)),
            "binary" | "binary-v2" => {
                let (arguments, must_answer) = (arguments(query), scheme == "binary-v2");
                Ok(Self::Logger(Program { path: path()?, arguments, must_answer }))
            }
            _ => Err(unsupported(format_args!("output to {} URIs", Quoted::new(scheme))).into()),
        }
    }
}

/// Each key and its first value, as the stock shim passes them.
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
    fn uris_are_decoded_and_other_schemes_are_named() {
        let parse = |target| Target::parse(target).map_err(|error| error.to_string());
        assert_eq!(
            parse("file:///var/a%20b%2525.log?x=1"),
            Ok(Target::File("/var/a b%25.log".into()))
        );
        assert_eq!(parse("/run/odd://name"), Ok(Target::Path("/run/odd://name".into())));
        let arguments = ["--tag", "a b&", "-v", ""].map(str::to_owned).into();
        assert_eq!(
            parse("binary-v2:///bin/log?--tag=a+b%26&-v&--tag=c"),
            Ok(Target::Logger(Program { path: "/bin/log".into(), arguments, must_answer: true }))
        );
        assert!(parse("file://relative").unwrap_err().contains("is not a file:///PATH"));
        assert!(parse("file:///cut%2").unwrap_err().contains("is not a file:///PATH"));
        assert!(parse("npipe:///a").unwrap_err().contains("\"npipe\" URIs"));
    }

    #[test]
    fn fuzz_a_uri_that_is_accepted_names_an_absolute_path() {
        crate::fuzz::fuzz(&["file:///a%20b?x#y", "binary://bin/log?a=b&c"], |_, text| {
            if let Ok(Target::File(path) | Target::Logger(Program { path, .. })) =
                Target::parse(text)
            {
                assert!(path.is_absolute());
            }
        });
    }
}
