//! The usual way to serve, for comparison: a pool of threads that Linux schedules.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::thread::JoinHandle;

use cordage_rpc::{Error, Request, Server, Token};

use crate::service::Service;

/// Enough that a GET finds a free thread however many scans are under way.
const THREADS: usize = 16;

/// `None` tells a thread to end.
type Waiting = (Mutex<VecDeque<Option<(Token, Request)>>>, Condvar);

pub struct Pool {
    waiting: Arc<Waiting>,
    replies: mpsc::Receiver<(Token, Result<Vec<u8>, Error>)>,
    threads: Vec<JoinHandle<()>>,
}

impl Pool {
    pub fn start(service: Arc<Service>, core: usize) -> Self {
        let (waiting, (sender, replies)) = (Arc::<Waiting>::default(), mpsc::channel());
        let start = |_| {
            let (waiting, sender, service) = (waiting.clone(), sender.clone(), service.clone());
            std::thread::spawn(move || {
                crate::pin(core).expect("the core is allowed");
                let next = || {
                    let queue =
                        waiting.1.wait_while(waiting.0.lock().ok()?, |queue| queue.is_empty());
                    queue.ok()?.pop_front()?
                };
                while let Some((token, request)) = next() {
                    let _ =
                        sender.send((token, service.handle(&request).map_err(Error::Application)));
                }
            })
        };
        let threads = (0..THREADS).map(start).collect();
        Self { waiting, replies, threads }
    }

    fn push(&self, item: Option<(Token, Request)>) {
        self.waiting.0.lock().expect("no holder panics").push_back(item);
        self.waiting.1.notify_one();
    }

    /// Hands a request to the threads, and their replies to the clients.
    pub fn turn(&self, server: &mut Server) {
        server.poll().into_iter().for_each(|request| self.push(Some(request)));
        self.replies.try_iter().for_each(|(token, reply)| server.answer(token, reply));
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        (0..THREADS).for_each(|_| self.push(None));
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}
