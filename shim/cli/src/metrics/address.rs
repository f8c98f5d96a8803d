//! Where the metrics are served.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

const BACKLOG: i32 = 128;

#[derive(Debug, Clone, Copy)]
pub enum Address {
    One(SocketAddr),
    /// This port of every IPv4 and IPv6 address.
    Every(u16),
}

impl Address {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        let local = |port: &str| Some(Self::One((Ipv4Addr::LOCALHOST, port.parse().ok()?).into()));
        let address = match text.split_once(':') {
            None => local(text),
            Some(("localhost", port)) => local(port),
            Some(("", port)) => port.parse().ok().map(Self::Every),
            Some(_) => text.parse().ok().map(Self::One),
        };
        address.ok_or("give IP:PORT, such as 127.0.0.1:9750 or [::1]:9750")
    }

    pub fn listen(self) -> Result<TcpListener> {
        match self {
            Self::One(at) => TcpListener::bind(at).with_context(|| format!("listen on {at}")),
            Self::Every(port) => match listen_on_both_families(port) {
                // The kernel has no IPv6.
                Err(Errno::AFNOSUPPORT) => Self::One((Ipv4Addr::UNSPECIFIED, port).into()).listen(),
                result => result.with_context(|| format!("listen on port {port}")),
            },
        }
    }
}

fn listen_on_both_families(port: u16) -> Result<TcpListener, Errno> {
    let socket =
        net::socket_with(AddressFamily::INET6, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_ipv6_v6only(&socket, false)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))?;
    net::listen(&socket, BACKLOG).map(|()| socket.into())
}
