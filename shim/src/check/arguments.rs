//! The command line of `berth-check`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use berth_config::Quoted;
use http::Uri;

const USAGE: &str =
    "usage: berth-check http://localhost:PORT/PATH | tcp://localhost:PORT [--timeout 5s]";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_URL_BYTES: usize = 4096;

#[derive(Debug, PartialEq, Eq)]
pub struct Check {
    /// To be tried in turn. All are loopback addresses.
    pub addresses: Vec<SocketAddr>,
    /// `None` if a connection is enough.
    pub request: Option<String>,
    pub timeout: Duration,
}

impl Check {
    pub fn parse(mut words: impl Iterator<Item = String>) -> Result<Self> {
        let (mut url, mut timeout) = (None, DEFAULT_TIMEOUT);
        while let Some(word) = words.next() {
            match word.strip_prefix("--timeout") {
                Some("") => timeout = parse_timeout(&words.next().unwrap_or_default())?,
                Some(rest) if rest.starts_with('=') => timeout = parse_timeout(&rest[1..])?,
                _ if word.starts_with('-') || url.is_some() => {
                    bail!("unexpected {}; {USAGE}", Quoted::new(&word))
                }
                _ => url = Some(word),
            }
        }
        let url = url.context(USAGE)?;
        Self::of_url(url.trim(), timeout).with_context(|| Quoted::new(&url).to_string())
    }

    fn of_url(url: &str, timeout: Duration) -> Result<Self> {
        ensure!(url.len() <= MAX_URL_BYTES, "the URL is longer than {MAX_URL_BYTES} bytes");
        let url: Uri = url.parse().context("not a URL")?;
        let is_http = match url.scheme_str().map(str::to_ascii_lowercase).as_deref() {
            Some("http") => true,
            Some("tcp") => false,
            _ => bail!("the URL must begin with http:// or tcp://"),
        };
        let authority = url.authority().context("the URL has no host")?;
        let host = authority.host();
        ensure!(
            authority.as_str().starts_with(host) && !authority.as_str().contains('@'),
            "a user name is not supported"
        );
        let port = match authority.port_u16() {
            Some(port @ 1..) => port,
            None if is_http && authority == host => 80,
            _ => bail!("give a port from 1 to 65535"),
        };
        let ips: Vec<IpAddr> = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() => vec![ip],
            _ if host.eq_ignore_ascii_case("localhost") => {
                vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]
            }
            _ => bail!("the host must be localhost or a loopback address"),
        };
        let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
        let request = is_http.then(|| {
            let headers = "User-Agent: berth-check\r\nAccept: */*\r\nConnection: close";
            format!("GET {}{query} HTTP/1.1\r\nHost: {authority}\r\n{headers}\r\n\r\n", url.path())
        });
        Ok(Self {
            addresses: ips.into_iter().map(|ip| SocketAddr::new(ip, port)).collect(),
            request,
            timeout,
        })
    }
}

/// A plain number is in seconds.
fn parse_timeout(text: &str) -> Result<Duration> {
    let seconds = || Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
    let time = seconds().or_else(|| humantime::parse_duration(&text.to_lowercase()).ok());
    time.filter(|time| !time.is_zero() && *time <= MAX_TIMEOUT)
        .context("--timeout takes a time of up to 1h, such as 2s")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Check, String> {
        Check::parse(line.split(' ').map(str::to_owned)).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn a_url_gives_the_addresses_and_the_request() {
        let check = parse("--timeout=250ms HTTP://localhost?ready=1#top").unwrap();
        assert_eq!(check.addresses, ["127.0.0.1:80", "[::1]:80"].map(|it| it.parse().unwrap()));
        assert!(
            check.request.unwrap().starts_with("GET /?ready=1 HTTP/1.1\r\nHost: localhost\r\n")
        );
        let check = parse("tcp://[::1]:6379 --timeout 2").unwrap();
        assert_eq!(
            (check.addresses[0].port(), check.request, check.timeout.as_secs()),
            (6379, None, 2)
        );
    }

    #[test]
    fn an_error_names_its_cause() {
        for (line, cause) in [
            ("https://localhost/", "must begin with http:// or tcp://"),
            ("localhost:80", "must begin with"),
            ("http://192.0.2.1/", "loopback address"),
            ("http://localhost@example.test/", "user name"),
            ("tcp://localhost", "give a port"),
            ("http://localhost:99999/", "give a port"),
            ("http://localhost/ --timeout", "--timeout takes"),
            ("-f http://localhost/", "usage:"),
        ] {
            assert!(
                parse(line).is_err_and(|error| error.contains(cause)),
                "{line}: {:?}",
                parse(line)
            );
        }
    }

    #[test]
    fn fuzz_any_check_is_one_request_to_a_loopback_address() {
        let samples =
            ["http://127.0.0.1:8080/a?b --timeout 1s", "tcp://[::1]:1", "http://localhost/"];
        berth_fuzz::fuzz(&samples, |_, text| {
            let Ok(Check { addresses, request, .. }) = parse(text) else { return };
            assert!(addresses.iter().all(|address| address.ip().is_loopback()));
            assert!(request.is_none_or(|it| it.matches(['\r', '\n']).count() == 12));
        });
    }
}
