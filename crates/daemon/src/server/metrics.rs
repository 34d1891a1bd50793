//! The metrics' server, whose threads talk to scrapers and ask the daemon's loop for the figures.

use std::ffi::CString;
use std::sync::mpsc::{self, Receiver, Sender};

use anyhow::Result;
use cordage_link::status::Snapshot;
use cordage_metrics::{Exporter, Reader, Refused};
use cordage_policy::Identity;
use nix::unistd::{Gid, User, getgrouplist};
use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};

use super::{Kind, Server};
use crate::{log, status};

/// A user with its groups, or `None` for a bearer of the token; and where the answer goes.
type Scrape = (Option<(u32, Vec<u32>)>, Sender<Result<Snapshot, Refused>>);
pub(super) type Scrapes = Receiver<Scrape>;

/// A TCP socket has no groups, so they come from the user database, which may be slow.
fn groups(user: u32) -> Option<Vec<u32>> {
    let user = User::from_uid(user.into()).ok()??;
    let groups = getgrouplist(&CString::new(user.name).ok()?, user.gid).ok()?;
    Some(groups.into_iter().map(Gid::as_raw).collect())
}

impl Server {
    /// Listens where the config says, which may take privileges.
    pub(super) fn bind_metrics(&self) -> Result<Option<Exporter>> {
        let metrics = self.fabric.governor.config().metrics.as_ref();
        metrics.map(|it| Exporter::bind(it.listen, it.token_file.as_deref())).transpose()
    }

    /// Starts the server's thread, which inherits whatever privileges are left.
    pub(super) fn serve_metrics(
        &mut self,
        exporter: Exporter,
        complete: fn(&mut Snapshot),
    ) -> Result<()> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        self.poller.add(&signal, Kind::Metrics, 0, EventFlags::IN | EventFlags::ET)?;
        let (ask, scrapes) = mpsc::channel();
        self.scrapes = Some(scrapes);
        let survey = move |reader| {
            let user = match reader {
                Reader::Bearer => None,
                Reader::User(user) => Some((user, groups(user).unwrap_or_default())),
            };
            let (reply, answer) = mpsc::channel();
            // If the loop has ended, the answer's channel is closed.
            let _ = ask.send((user, reply));
            let _ = rustix::io::write(&signal, &1u64.to_ne_bytes());
            let mut snapshot =
                answer.recv().unwrap_or(Err(Refused::Unavailable("the daemon is stopping".into())));
            snapshot.iter_mut().for_each(complete);
            snapshot
        };
        log!("the metrics are at {}", exporter.url()?);
        std::thread::Builder::new().name("metrics".into()).spawn(move || exporter.serve(survey))?;
        Ok(())
    }

    pub(super) fn answer_scrapes(&self) {
        let governor = &self.fabric.governor;
        let readers = governor.config().metrics.iter().flat_map(|metrics| &metrics.readers);
        let readers: Vec<_> = readers.map(|reader| reader.id).chain(self.operators()).collect();
        for (user, reply) in self.scrapes.iter().flat_map(Receiver::try_iter) {
            let answer = match user.filter(|(uid, _)| !readers.contains(uid)) {
                None => Ok(status::snapshot(&self.fabric, None, true)),
                Some((uid, groups)) => governor
                    .tenant_name(&Identity::User { uid, groups })
                    .map(|own| status::snapshot(&self.fabric, Some(&own), false))
                    .ok_or(Refused::Forbidden),
            };
            let _ = reply.send(answer);
        }
    }

    /// Root, the user that started the daemon, and the one that it has become.
    pub(super) fn operators(&self) -> [u32; 3] {
        [0, self.starter, rustix::process::geteuid().as_raw()]
    }
}
