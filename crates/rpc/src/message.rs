//! Requests and replies, and their form on a pipe.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The most bytes in a request or a reply. The rest of a record is left for what goes around them.
pub const MAX_PAYLOAD: usize = cordage_agent::pipe::MAX_RECORD - 1024;

/// A call, as its client makes it and its handler sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Request {
    /// Which procedure, in the application's own numbers.
    pub method: u32,
    /// Its argument.
    pub payload: Vec<u8>,
    /// When the client gives up. It travels as the time that is left, so clocks need not agree.
    #[serde(with = "time_left")]
    pub deadline: Option<Instant>,
    /// The latency that a scheduler should keep it within.
    pub objective: Option<Duration>,
    /// [Steering](crate::Steering) gives the requests with one key to one worker, in order.
    pub key: Option<u64>,
}

impl Request {
    /// One without a deadline, an objective or a key.
    pub fn new(method: u32, payload: impl Into<Vec<u8>>) -> Self {
        Self { method, payload: payload.into(), ..Self::default() }
    }

    /// Sets the deadline to this long from now.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { deadline: Instant::now().checked_add(timeout), ..self }
    }

    /// Sets the objective.
    pub fn objective(self, objective: Duration) -> Self {
        Self { objective: Some(objective), ..self }
    }

    /// Sets the key.
    pub fn key(self, key: u64) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Whether its deadline has passed.
    pub fn is_expired(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
    }

    /// Runs a handler, unless the deadline has passed, and turns whatever happens into a reply.
    pub(crate) fn handle(
        &self,
        handler: impl FnOnce(&Self) -> Result<Vec<u8>, String>,
    ) -> Result<Vec<u8>> {
        if self.is_expired() {
            return Err(Error::DeadlineExceeded);
        }
        match catch_unwind(AssertUnwindSafe(|| handler(self))) {
            Ok(reply) => checked(reply.map_err(Error::Application)),
            Err(_) => Err(Error::Failed("the handler panicked".into())),
        }
    }
}

/// The reply, or an error in place of one that is too large.
pub(crate) fn checked(reply: Result<Vec<u8>>) -> Result<Vec<u8>> {
    let len = match &reply {
        Ok(payload) => payload.len(),
        Err(Error::Application(why) | Error::Failed(why) | Error::Setup(why)) => why.len(),
        Err(_) => 0,
    };
    if len > MAX_PAYLOAD { Err(Error::TooLarge) } else { reply }
}

/// What a client sends. The variant is the version: a server hangs up on one that it does not know.
#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    V1(u64, Request),
}

/// What a server answers.
pub(crate) type Reply = (u64, Result<Vec<u8>>);

mod time_left {
    use serde::{Deserializer, Serializer};

    use super::*;

    pub fn serialize<S: Serializer>(deadline: &Option<Instant>, to: S) -> Result<S::Ok, S::Error> {
        deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())).serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Option<Instant>, D::Error> {
        Ok(Option::deserialize(from)?.and_then(|left| Instant::now().checked_add(left)))
    }
}

#[cfg(test)]
mod tests {
    use cordage_fuzz::fuzz;

    use super::*;

    #[test]
    fn fuzz_calls_and_replies_are_refused_or_can_be_passed_on() {
        let request = Request::new(3, *b"abc").objective(Duration::MAX).key(9);
        let call = Call::V1(1, request.timeout(Duration::from_secs(1 << 62)));
        let replies: [Reply; 2] =
            [(1, Ok(b"abc".into())), (2, Err(Error::Application("no".into())))];
        let call = postcard::to_stdvec(&call).unwrap();
        fuzz(10_000, |mutator| {
            let reply = mutator.pick(&replies);
            let _ = postcard::from_bytes::<Reply>(&mutator.encoding(reply));
            let Ok(Call::V1(_, request)) = postcard::from_bytes(&mutator.mutated(&call)) else {
                return false;
            };
            let again: Request =
                postcard::from_bytes(&postcard::to_stdvec(&request).unwrap()).unwrap();
            assert_eq!((&again.payload, again.objective), (&request.payload, request.objective));
            request.handle(|request| Ok(request.payload.clone())).is_ok()
        });
    }
}
