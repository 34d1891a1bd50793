//! Writes on a thread of its own, so that a slow medium holds up only the faults that need it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Once, mpsc};
use std::thread;

use anyhow::Result;
use cordage_fabric::EventQueue;
use zerocopy::{FromZeros, IntoBytes};

use super::{Media, Page, Trouble, lose, say};
use crate::{BATCH_PAGES, PAGE};

/// Pages and their slots.
pub(super) type Order = Vec<(u32, Vec<u8>)>;

pub(super) struct Writer {
    orders: mpsc::Sender<Order>,
    /// How many of an order's pages every medium has, and how many media are left.
    outcomes: Arc<EventQueue<(usize, usize)>>,
}

impl Writer {
    pub(super) fn start(media: Arc<Media>) -> Result<Self> {
        let ((orders, given), outcomes) = (mpsc::channel::<Order>(), Arc::new(EventQueue::new()?));
        let done = outcomes.clone();
        thread::Builder::new().name("writer".into()).spawn(move || {
            let mut buffer: Vec<_> = (0..BATCH_PAGES).map(|_| Page::new_zeroed()).collect();
            for order in given {
                let runs = order.chunk_by(|one, next| one.0 + 1 == next.0);
                let written =
                    runs.take_while(|run| write(&media, run, &mut buffer)).flatten().count();
                done.push((written, media.lock().len()));
            }
        })?;
        Ok(Self { orders, outcomes })
    }

    pub(super) fn begin(&self, order: Order) {
        self.orders.send(order).expect("the thread lives as long as this does");
    }

    pub(super) fn finish(&self) -> (usize, usize) {
        self.outcomes.pop().expect("it waits, and no signal is handled")
    }
}

impl AsFd for Writer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.outcomes.as_fd()
    }
}

fn write(media: &Media, run: &[(u32, Vec<u8>)], buffer: &mut [Page]) -> bool {
    static SAID: Once = Once::new();
    buffer.iter_mut().zip(run).for_each(|(to, (_, page))| to.0.copy_from_slice(page));
    let mut media = media.lock();
    for index in (0..media.len()).rev() {
        match media[index].1.write(u64::from(run[0].0) * PAGE, buffer[..run.len()].as_bytes()) {
            Ok(()) => {}
            Err(Trouble::Full) => return false,
            Err(Trouble::Unwritable(why)) if media.len() == 1 => {
                SAID.call_once(|| say(format_args!("{} takes no more pages: {why}", media[0].0)));
                return false;
            }
            Err(Trouble::Unwritable(why) | Trouble::Broken(why)) => lose(&mut media, index, &why),
        }
    }
    !media.is_empty()
}
