//! Chooses the one network interface that a process listens on.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::path::Path;
use std::{fmt, io};

use crate::{Error, Result, core::error, settings};

pub(super) const REMEDY: &str = "name the interface that reaches the other hosts with \
                                 MOEWAY_INTERFACE or moeway.configure(interface=...)";

/// A network interface of this host, or a port of an RDMA device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// What UCX calls it.
    pub name: String,
    /// Its first address. An RDMA port has none.
    pub address: Option<IpAddr>,
}

impl Interface {
    /// The one that is configured, or else the one that reaches `coordinator`, a `host:port`.
    pub fn choose(coordinator: Option<&str>) -> Result<Self> {
        let unusable = |problem: String| Error::Network(format!("{problem}; {REMEDY}"));
        let usable = Self::all()?;
        let choices = match usable.is_empty() {
            true => "this host has none that is up".to_owned(),
            false => format!("this host has {}", error::list(&usable)),
        };
        if let Some(name) = settings::get().interface {
            let found = usable.into_iter().find(|found| found.name == name);
            return found.or_else(|| Self::rdma_port(&name)).ok_or_else(|| {
                unusable(format!(
                    "the interface {name} cannot reach another host ({choices})"
                ))
            });
        }
        let Some(coordinator) = coordinator else {
            return Err(unusable(format!(
                "there is no coordinator to choose an interface by ({choices})"
            )));
        };
        let source = source_towards(coordinator).map_err(|error| {
            unusable(format!(
                "no interface reaches the coordinator {coordinator}: {error} ({choices})"
            ))
        })?;
        let found = usable.into_iter().find(|one| one.address == Some(source));
        found.ok_or_else(|| {
            unusable(format!(
                "the coordinator {coordinator} is reached from {source}, \
                 which other hosts cannot reach ({choices})"
            ))
        })
    }

    /// Each address of each interface that can reach another host.
    pub fn all() -> Result<Vec<Self>> {
        let all = if_addrs::get_if_addrs().map_err(|error| Error::system("getifaddrs", error))?;
        let usable = all.into_iter().filter(|one| {
            let is_link_local = one.ip().is_ipv6() && one.is_link_local();
            one.is_oper_up() && !one.is_loopback() && !is_link_local
        });
        let describe = |one: if_addrs::Interface| Self {
            address: Some(one.ip()),
            name: one.name,
        };
        Ok(usable.map(describe).collect())
    }

    /// The port that `name` stands for, if it is like "mlx5_0:1".
    fn rdma_port(name: &str) -> Option<Self> {
        let (device, port) = name.split_once(':')?;
        let path = format!("/sys/class/infiniband/{device}/ports/{port}");
        Path::new(&path).exists().then(|| Self {
            name: name.to_owned(),
            address: None,
        })
    }

    /// The transports that UCX may use on it.
    pub(super) fn transports(&self) -> &'static str {
        match self.address {
            Some(_) => "tcp",
            None => "ib",
        }
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            Some(address) => write!(f, "{} at {address}", self.name),
            None => write!(f, "{}", self.name),
        }
    }
}

/// The address that packets to `target` would come from. Connecting a UDP socket sends none.
fn source_towards(target: &str) -> io::Result<IpAddr> {
    let probe = |target: SocketAddr| {
        let any: IpAddr = match target {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = UdpSocket::bind((any, 0))?;
        socket.connect(target)?;
        Ok(socket.local_addr()?.ip())
    };
    // A host's own name often stands for a loopback address as well as for its real one.
    let sources = target.to_socket_addrs()?.map(probe);
    let best = sources.min_by_key(|source: &io::Result<IpAddr>| {
        source.as_ref().map_or(2, |ip| u8::from(ip.is_loopback()))
    });
    best.unwrap_or_else(|| Err(io::ErrorKind::NotFound.into()))
}
