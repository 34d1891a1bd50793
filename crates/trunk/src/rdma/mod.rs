//! Trunks over a verbs device: each stream is one RC queue pair.
//!
//! Two daemons still meet over TCP, which shows who they are and carries the queue pairs' addresses. That
//! connection then stays silent, and its end is the stream's. A queue pair that fails ends its stream, and
//! the daemon dials another as it would after any break.

mod library;
mod offer;
mod pair;
mod port;
mod stream;
mod window;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use cordage_policy::config::cluster::{self, Cluster, Host};

use self::pair::Pair;
use self::port::Port;
use self::stream::{Connection, Remains};
use crate::tcp::Tcp;
use crate::{Carrier, Stream};

/// What a carrier's streams share.
///
/// The port and the thread start with the first stream, by when the daemon has given up its privileges. The
/// kernel refuses commands on a device that was opened with other credentials.
struct Device {
    settings: cluster::Rdma,
    address: IpAddr,
    port: Mutex<Option<Arc<Port>>>,
    /// The thread that sees a closed stream's last bytes off. Ending a card's objects can take
    /// milliseconds too.
    closer: OnceLock<io::Result<(mpsc::Sender<Remains>, JoinHandle<()>)>>,
}

impl Device {
    fn pair(&self) -> io::Result<Pair> {
        let mut slot = self.port.lock().unwrap_or_else(PoisonError::into_inner);
        let open = || Port::open(&self.settings, self.address).map(Arc::new);
        // After a failure the device is opened afresh, since it may have been reset.
        let port = slot.take().map_or_else(open, Ok)?;
        let psn = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ()) as u32 >> 8;
        Pair::new(port.clone(), psn).inspect(|_| *slot = Some(port))
    }

    /// Without a thread, the stream ends at once.
    fn close(&self, stream: Remains) {
        let start = || {
            let (orders, taken) = mpsc::channel();
            let work = || taken.into_iter().for_each(Remains::linger);
            Ok((orders, std::thread::Builder::new().name("closer".into()).spawn(work)?))
        };
        if let Ok((orders, _)) = self.closer.get_or_init(start) {
            let _ = orders.send(stream);
        }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if let Some(Ok((orders, thread))) = self.closer.take() {
            drop(orders);
            let _ = thread.join();
        }
    }
}

/// The carrier for RDMA cards.
pub struct Rdma {
    tcp: Tcp,
    device: Arc<Device>,
}

impl Rdma {
    /// Checks that the device can be used, and listens.
    pub fn open(cluster: &Cluster, settings: &cluster::Rdma) -> Result<Self> {
        let address = cluster.own().address.ip();
        let trial = Port::open(settings, address).and_then(|port| Pair::new(port.into(), 0));
        drop(trial.with_context(|| format!("cannot run trunks over {:?}", settings.device))?);
        let (port, closer) = Default::default();
        let device = Device { settings: settings.clone(), address, port, closer };
        Ok(Self { tcp: Tcp::open(cluster)?, device: device.into() })
    }
}

impl AsFd for Rdma {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tcp.as_fd()
    }
}

impl Carrier for Rdma {
    fn name(&self) -> &'static str {
        "rdma"
    }

    fn accept(&mut self) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(Connection::new(self.tcp.accept()?, self.device.clone(), false)?))
    }

    fn dial(&mut self, host: &Host) -> io::Result<Box<dyn Stream>> {
        Ok(Box::new(Connection::new(self.tcp.dial(host)?, self.device.clone(), true)?))
    }

    fn reload(&mut self, cluster: &Cluster) -> Result<()> {
        self.tcp.reload(cluster)
    }
}
