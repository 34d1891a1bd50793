//! Steering and scheduling in one agent.

use std::collections::HashMap;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use cordage_agent::{Agent, Event, Policy};
use cordage_sched::{Answer, Dispatcher, Scheduler, Scheduling};

use crate::{Error, Request, Result, Server, Token};

/// An agent that makes each request a task with the request's objective. One transaction both carries
/// it to the host and runs it. The host must have called [`serve_on`].
pub struct Scheduled<P> {
    server: Server,
    dispatcher: Dispatcher<P>,
    tokens: HashMap<u64, Token>,
}

impl<P: cordage_sched::Policy> Scheduled<P> {
    /// One that schedules the requests of `server` along with the host's own tasks.
    pub fn new(server: Server, dispatcher: Dispatcher<P>) -> Self {
        Self { server, dispatcher, tokens: HashMap::new() }
    }
}

impl<P: cordage_sched::Policy> Policy<Scheduling> for Scheduled<P> {
    fn observe(&mut self, event: Event<Scheduling>) {
        self.dispatcher.observe(event);
    }

    fn decide(&mut self, agent: &mut Agent<Scheduling>) -> cordage_agent::Result<Option<Instant>> {
        let mut next = self.server.poll();
        while let Some((token, request)) = next {
            let bytes = postcard::to_stdvec(&request).expect("a request can be serialised");
            self.dispatcher.admit(token.arrival, request.objective, request.deadline, bytes);
            self.tokens.insert(token.arrival, token);
            next = self.server.take();
        }
        // Cores come before replies.
        let due = self.dispatcher.decide(agent)?;
        while let Some((arrival, answer)) = self.dispatcher.take_answer() {
            let reply = match answer {
                Answer::Reply(bytes) => postcard::from_bytes(&bytes)
                    .unwrap_or_else(|_| Err(Error::Failed("the host's reply is malformed".into()))),
                Answer::Failed(why) => Err(Error::Failed(why)),
                _ => Err(Error::DeadlineExceeded),
            };
            if let Some(token) = self.tokens.remove(&arrival) {
                self.server.answer(token, reply);
            }
        }
        Ok(cordage_agent::wait::earlier(due, self.server.due()))
    }

    fn prepare_to_sleep(&mut self) -> Option<BorrowedFd<'_>> {
        Some(self.server.arm())
    }
}

/// Has a scheduler run `handler`, as a preemptible task, for each request from a [`Scheduled`] agent.
pub fn serve_on(
    scheduler: &Scheduler,
    handler: impl Fn(&Request) -> Result<Vec<u8>, String> + Send + Sync + 'static,
) {
    scheduler.serve(move |bytes| {
        let reply = match postcard::from_bytes::<Request>(bytes) {
            Ok(request) => request.handle(&handler),
            Err(_) => Err(Error::Failed("the agent's request is malformed".into())),
        };
        postcard::to_stdvec(&reply).expect("a reply can be serialised")
    });
}
