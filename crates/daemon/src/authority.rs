//! The policy tables, and the gate loader where there is one.

use std::io;
use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};

use cordage_gate::{Link, Loader};
use cordage_policy::{Crossing, Frame, Passage, Tables, Verdict};

/// What decides on frames. The relay and the gates use the same tables, so a limit holds across both.
#[derive(Clone)]
pub(crate) enum Authority {
    Kernel(Arc<Loader>),
    /// With the reason why there are no gates.
    RelayOnly(Arc<Tables>, Arc<str>),
}

impl Authority {
    pub(crate) fn new() -> Self {
        match Loader::new() {
            Ok(loader) => Self::Kernel(Arc::new(loader)),
            Err(error) => Self::RelayOnly(Tables::boxed().into(), error.to_string().into()),
        }
    }

    /// The loader, or why there is none.
    pub(crate) fn loader(&self) -> Result<&Arc<Loader>, &str> {
        match self {
            Self::Kernel(loader) => Ok(loader),
            Self::RelayOnly(_, why) => Err(why),
        }
    }

    #[inline]
    pub(crate) fn judge(&self, now: u64, crossing: &Crossing, frame: &Frame<'_>) -> Verdict {
        match self {
            Self::Kernel(loader) => loader.judge(now, crossing, frame),
            Self::RelayOnly(tables, _) => tables.admit(now, crossing, frame),
        }
    }

    /// The same for a frame to or from a proxy.
    #[inline]
    pub(crate) fn judge_passage(
        &self,
        now: u64,
        crossing: &Crossing,
        passage: Passage,
        frame: &Frame<'_>,
    ) -> Verdict {
        match (self.admit_passage(now, crossing, passage, frame), self) {
            (Verdict::Pass, Self::Kernel(loader)) => loader.consult(now, crossing, frame),
            (verdict, _) => verdict,
        }
    }
}

impl Deref for Authority {
    type Target = Tables;

    fn deref(&self) -> &Tables {
        match self {
            Self::Kernel(loader) => loader.tables(),
            Self::RelayOnly(tables, _) => tables,
        }
    }
}

/// The connection that is waiting for a gate, the gate's crossing, and its sender's LID.
pub(crate) type Order = (u32, Crossing, u16);

/// The thread that loads gates, since the verifier takes milliseconds.
pub(crate) struct Workshop {
    pub(crate) orders: mpsc::Sender<Order>,
    pub(crate) finished: mpsc::Receiver<(Order, io::Result<Link>)>,
}

impl Workshop {
    /// `signal` is an eventfd, which is written after each gate.
    pub(crate) fn start(loader: Arc<Loader>, signal: OwnedFd) -> io::Result<Self> {
        let ((orders, taken), (deliver, finished)) = (mpsc::channel::<Order>(), mpsc::channel());
        std::thread::Builder::new().name("gates".into()).spawn(move || {
            for order in taken {
                let _ = deliver.send((order, loader.link(order.1, order.2)));
                let _ = rustix::io::write(&signal, &1u64.to_ne_bytes());
            }
        })?;
        Ok(Self { orders, finished })
    }
}
