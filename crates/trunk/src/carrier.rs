//! What a trunk needs of the network.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use cordage_policy::config::cluster::{Cluster, Host};
use cordage_ring::Bytes;

use crate::rdma::Rdma;
use crate::tcp::Tcp;

/// Listens, in the way that the config asks for.
pub fn open(cluster: &Cluster) -> anyhow::Result<Box<dyn Carrier>> {
    Ok(match &cluster.rdma {
        Some(settings) => Box::new(Rdma::open(cluster, settings)?),
        None => Box::new(Tcp::open(cluster)?),
    })
}

/// A way to make streams between daemons. No call waits. Its descriptor is readable when a stream can be
/// accepted.
pub trait Carrier: AsFd {
    /// Its word in `cordage status`.
    fn name(&self) -> &'static str;

    fn accept(&mut self) -> io::Result<Box<dyn Stream>>;

    /// Starts a stream to a host. It takes no bytes until it is established.
    fn dial(&mut self, host: &Host) -> io::Result<Box<dyn Stream>>;

    /// Reads its files again, for the streams to come.
    fn reload(&mut self, cluster: &Cluster) -> anyhow::Result<()>;
}

/// Bytes in order, in both directions. A call that would wait gives `WouldBlock`, and the descriptor then
/// has an edge, of either kind, when it is worth trying again.
pub trait Stream: AsFd {
    /// Returns zero at the end. Less than was asked for means that nothing more has arrived.
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize>;

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize>;

    /// Takes as much of the parts, in turn, as it can without a copy in between, if any.
    fn write_through(&mut self, _parts: &[Bytes<'_>]) -> io::Result<usize> {
        Ok(0)
    }

    /// Sends whatever it has been holding back.
    fn flush(&mut self) -> io::Result<()>;

    /// The other end's address, once it is established.
    fn source(&self) -> Option<SocketAddr>;

    /// Whether the other end has shown that it is this host, and if not, why.
    fn check_identity(&self, host: &Host) -> Result<(), String>;
}
