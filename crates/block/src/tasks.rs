//! Tasks on one thread, under a clock that the caller sets. Given the same inputs they do the same.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

type Task = Pin<Box<dyn Future<Output = ()>>>;

#[derive(Default)]
struct Ready(Mutex<VecDeque<usize>>);

impl Ready {
    fn queue(&self) -> MutexGuard<'_, VecDeque<usize>> {
        self.0.lock().expect("no holder panics")
    }
}

struct Alarm(usize, Arc<Ready>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.1.queue().push_back(self.0);
    }
}

/// Tasks run in the order in which they were woken.
#[derive(Default)]
pub(crate) struct Tasks {
    seats: RefCell<Vec<(Option<Task>, Waker)>>,
    vacant: RefCell<Vec<usize>>,
    ready: Arc<Ready>,
    now: Cell<Duration>,
    sleepers: RefCell<Vec<(Duration, Waker)>>,
}

impl Tasks {
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        let mut seats = self.seats.borrow_mut();
        let seat = self.vacant.borrow_mut().pop().unwrap_or_else(|| {
            let seat = seats.len();
            seats.push((None, Arc::new(Alarm(seat, self.ready.clone())).into()));
            seat
        });
        seats[seat].0 = Some(Box::pin(task));
        self.ready.queue().push_back(seat);
    }

    /// Runs until every task waits, and says whether any ran.
    pub fn run(&self, now: Duration) -> bool {
        self.now.set(now);
        let due = |sleeper: &mut (Duration, Waker)| sleeper.0 <= now;
        self.sleepers.borrow_mut().extract_if(.., due).for_each(|(_, waker)| waker.wake());
        let mut ran = false;
        loop {
            let Some(seat) = self.ready.queue().pop_front() else { return ran };
            let (task, waker) = {
                let seat = &mut self.seats.borrow_mut()[seat];
                (seat.0.take(), seat.1.clone())
            };
            let Some(mut task) = task else { continue };
            ran = true;
            match task.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(()) => self.vacant.borrow_mut().push(seat),
                Poll::Pending => self.seats.borrow_mut()[seat].0 = Some(task),
            }
        }
    }

    /// Drops every task. They hold their owner, which cannot go before them.
    pub fn clear(&self) {
        let tasks: Vec<_> = self.seats.borrow_mut().iter_mut().map(|seat| seat.0.take()).collect();
        drop(tasks);
    }

    pub fn now(&self) -> Duration {
        self.now.get()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.sleepers.borrow().iter().map(|sleeper| sleeper.0).min()
    }

    pub async fn sleep(&self, time: Duration) {
        let (until, mut asleep) = (self.now() + time, false);
        poll_fn(|context| {
            if !std::mem::replace(&mut asleep, true) {
                self.sleepers.borrow_mut().push((until, context.waker().clone()));
            } else if self.now() >= until {
                return Poll::Ready(());
            }
            Poll::Pending
        })
        .await;
    }
}

/// Wakes the tasks that wait for some state to change.
#[derive(Default)]
pub(crate) struct Signal(RefCell<Vec<Waker>>);

impl Signal {
    pub fn raise(&self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }

    pub async fn until(&self, mut condition: impl FnMut() -> bool) {
        poll_fn(|context| {
            if condition() {
                return Poll::Ready(());
            }
            let mut waiting = self.0.borrow_mut();
            if !waiting.last().is_some_and(|last| last.will_wake(context.waker())) {
                waiting.push(context.waker().clone());
            }
            Poll::Pending
        })
        .await;
    }
}

/// Runs the futures, `width` at a time, and passes on their results in order. After a failure no more are
/// started, but those under way are finished: a write that is dropped would leave its lock too early.
pub(crate) async fn in_parallel<T, E, F: Future<Output = Result<T, E>>>(
    width: usize,
    futures: impl IntoIterator<Item = F>,
    mut each: impl FnMut(T),
) -> Result<(), E> {
    let (mut futures, mut running, mut outcome) = (futures.into_iter(), VecDeque::new(), Ok(()));
    poll_fn(|context| {
        let mut polled = 0;
        loop {
            if outcome.is_ok() {
                let more = futures.by_ref().take(width - running.len());
                running.extend(more.map(|future| (Box::pin(future), Poll::Pending)));
            }
            if polled == running.len() {
                return if running.is_empty() { Poll::Ready(()) } else { Poll::Pending };
            }
            for (future, result) in running.range_mut(polled..).filter(|one| one.1.is_pending()) {
                *result = future.as_mut().poll(context);
            }
            while running.front().is_some_and(|first| first.1.is_ready()) {
                match running.pop_front() {
                    Some((_, Poll::Ready(Ok(value)))) => each(value),
                    Some((_, Poll::Ready(Err(error)))) => outcome = Err(error),
                    _ => unreachable!("the first is ready"),
                }
            }
            polled = running.len();
        }
    })
    .await;
    outcome
}

/// Lets the tasks that are ready run first.
pub(crate) async fn give_way() {
    let mut given = false;
    poll_fn(|context| {
        if std::mem::replace(&mut given, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
