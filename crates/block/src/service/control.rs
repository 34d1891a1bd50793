//! What `cordage block` asks of a running server.

use std::cell::RefCell;
use std::rc::Rc;

use anyhow::{Context, Result};
use cordage_fabric::Device;
use serde::{Deserialize, Serialize};

use super::driver::Hosts;
use crate::export::Export;
use crate::fabric::{Port, Role};
use crate::protocol::Message;
use crate::report::{CacheMode, Status};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Order {
    Status,
    Scrub,
    Replace { old: String, new: String, host: String },
    Cache { mode: Option<CacheMode>, threshold: Option<u8> },
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    /// The state after the order. Long work has only been started.
    Done(Box<Status>),
    Failed(String),
    /// The volume is another tenant's.
    NotYours,
}

impl Message for Order {}
impl Message for Answer {}

pub(super) async fn obey(export: Rc<Export>, hosts: Hosts, order: Order) -> Result<Status> {
    export.volume.stopped().map_or(Ok(()), |why| Err(anyhow::Error::msg(why)))?;
    match order {
        Order::Status => {}
        Order::Scrub => export.volume.start_scrub(),
        Order::Replace { old, new, host } => {
            if export.volume.record().member(&new).is_none() {
                hosts.borrow_mut().insert(new.clone(), host);
            }
            export.volume.replace(&old, &new).await?;
        }
        Order::Cache { mode, threshold } => {
            export.cache.as_ref().context("its server has no cache")?.configure(mode, threshold);
        }
    }
    Ok(export.status())
}

/// A link has one order under way at a time.
pub(super) struct Asker {
    is_owner: bool,
    answer: Option<Rc<RefCell<Option<Answer>>>>,
}

/// A server's port for orders.
pub(super) struct Control {
    pub port: Port<Asker>,
    export: Rc<Export>,
    hosts: Hosts,
}

impl Control {
    pub fn open(device: &Device, export: Rc<Export>, hosts: Hosts) -> Result<Self> {
        let port = Port::open(device, Role::Server, &export.volume.record().name)?;
        port.arm()?;
        Ok(Self { port, export, hosts })
    }

    /// Takes in new orders. The port stays armed, so this is needed only when it is readable.
    pub fn listen(&mut self) -> Result<()> {
        self.port.arm()?;
        let greet =
            |tenant: &str| Asker { is_owner: tenant == self.export.volume.owner, answer: None };
        while self.port.poll(greet, drop)? {}
        self.port.sweep();
        Ok(())
    }

    /// Starts orders and sends answers, and says whether there were any.
    pub fn turn(&mut self) -> bool {
        let mut worked = false;
        for visitor in self.port.visitors.values_mut() {
            if let Some(answer) = visitor.state.answer.as_ref().and_then(|answer| answer.take()) {
                visitor.state.answer = None;
                visitor.put(&answer);
            }
            if let Some(order) = visitor.state.answer.is_none().then(|| visitor.take()).flatten() {
                let (answer, is_owner) =
                    (visitor.state.answer.insert(Rc::default()).clone(), visitor.state.is_owner);
                let obeyed = obey(self.export.clone(), self.hosts.clone(), order);
                self.export.volume.world.tasks.spawn(async move {
                    answer.replace(Some(match is_owner {
                        false => Answer::NotYours,
                        true => match obeyed.await {
                            Ok(status) => Answer::Done(status.into()),
                            Err(error) => Answer::Failed(format!("{error:#}")),
                        },
                    }));
                });
                worked = true;
            }
            visitor.flush();
        }
        worked
    }
}
