//! Locks on blocks, granted in the order in which they were asked for.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::task::{Poll, Waker};

use crate::blocks::{Span, UNIT};

struct Ticket {
    number: u64,
    unit: u32,
    blocks: u64,
    waiting: Option<Waker>,
}

/// Tickets are spread over lists by their unit, so that each list stays short.
pub(crate) struct Locks {
    lists: [RefCell<Vec<Ticket>>; 64],
    issued: Cell<u64>,
}

pub(crate) struct Lock<'a> {
    list: &'a RefCell<Vec<Ticket>>,
    number: u64,
}

impl Default for Locks {
    fn default() -> Self {
        Self { lists: std::array::from_fn(|_| RefCell::default()), issued: Cell::new(0) }
    }
}

impl Locks {
    pub async fn lock(&self, span: Span) -> Lock<'_> {
        let (unit, blocks) = (span.unit, u64::MAX >> (UNIT - span.len()) << span.start);
        let list = &self.lists[unit as usize % self.lists.len()];
        let number = self.issued.replace(self.issued.get() + 1);
        list.borrow_mut().push(Ticket { number, unit, blocks, waiting: None });
        let lock = Lock { list, number };
        poll_fn(|context| {
            let mut list = list.borrow_mut();
            let own = list.partition_point(|ticket| ticket.number < number);
            if !list[..own].iter().any(|ticket| ticket.unit == unit && ticket.blocks & blocks != 0)
            {
                return Poll::Ready(());
            }
            list[own].waiting = Some(context.waker().clone());
            Poll::Pending
        })
        .await;
        lock
    }
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        let mut list = self.list.borrow_mut();
        let own = list.partition_point(|ticket| ticket.number < self.number);
        let Ticket { unit, blocks, .. } = list.remove(own);
        let behind =
            list[own..].iter_mut().filter(|one| one.unit == unit && one.blocks & blocks != 0);
        behind.filter_map(|ticket| ticket.waiting.take()).for_each(Waker::wake);
    }
}
