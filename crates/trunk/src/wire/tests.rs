use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;

use cordage_fuzz::fuzz;
use cordage_policy::config::cluster::Host;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;

/// A pipe to itself, which takes and gives random amounts.
struct Pipe(Rc<RefCell<VecDeque<u8>>>, SmallRng, std::io::Stderr);

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.2.as_fd()
    }
}

impl Pipe {
    fn some_of(&mut self, len: usize) -> io::Result<usize> {
        let len = len.min(self.1.random_range(0..1 << 16) >> self.1.random_range(0..12));
        if len == 0 { Err(ErrorKind::WouldBlock.into()) } else { Ok(len) }
    }
}

impl Stream for Pipe {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let waiting = self.0.borrow().len();
        let len = self.some_of(into.len().min(waiting))?;
        io::Read::read(&mut *self.0.borrow_mut(), &mut into[..len])
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = self.some_of(bytes.len())?;
        self.0.borrow_mut().extend(&bytes[..len]);
        Ok(len)
    }

    fn write_through(&mut self, parts: &[Bytes<'_>]) -> io::Result<usize> {
        let mut bytes = vec![0; parts.iter().map(|part| part.len()).sum()];
        parts.iter().fold(Space::from(&mut bytes[..]), |space, part| space.fill(*part));
        self.write(&bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn source(&self) -> Option<SocketAddr> {
        None
    }

    fn check_identity(&self, _: &Host) -> Result<(), String> {
        Ok(())
    }
}

/// Sends some records, lets `damage` at the bytes, and returns the bodies sent and those received.
fn carry(
    seed: u64,
    damage: impl FnOnce(&mut VecDeque<u8>),
) -> (Vec<Vec<u8>>, io::Result<Vec<Vec<u8>>>) {
    let (mut random, bytes) = (SmallRng::seed_from_u64(seed), Rc::default());
    let mut wire = Wire::new(Box::new(Pipe(Rc::clone(&bytes), random.clone(), io::stderr())));
    let id = EndpointId::new(7).unwrap();
    let mut sent = Vec::new();
    for index in 0..8 {
        let body = vec![index; DEDICATED_PAYLOAD >> random.random_range(0..16)];
        wire.say(&Message::Recall(vec![id; 3]));
        wire.push(Kind::Frame, (id, id), &body[..1], body[1..].into());
        sent.push(body);
    }
    wire.push_run((id, id), sent[..3].iter().map(|body| (&body[..1], body[1..].into())));
    sent.extend_from_within(..3);
    while !wire.flush().unwrap() {
        wire.stir(false);
    }
    damage(&mut bytes.borrow_mut());
    let mut receive = || {
        let mut received = Vec::new();
        while !bytes.borrow().is_empty() {
            wire.stir(false);
            wire.fill()?;
            while let Some(record) = wire.peek()? {
                if let Record::Flow { body, .. } = record {
                    received.push(body.to_vec());
                }
                wire.consume();
            }
        }
        Ok(received)
    };
    (sent, receive())
}

#[test]
fn records_survive_being_cut_anywhere() {
    for seed in 0..100 {
        let (sent, received) = carry(seed, |_| {});
        assert!(received.unwrap() == sent, "seed {seed}");
    }
}

#[test]
fn fuzz_a_stream_gives_an_error_or_records_that_fit() {
    fuzz(500, |mutator| {
        let seed = mutator.random();
        let (_, received) =
            carry(seed, |bytes| *bytes = mutator.mutated(bytes.make_contiguous()).into());
        match &received {
            Ok(bodies) => assert!(bodies.iter().all(|body| body.len() < MAX_RECORD)),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidData),
        }
        received.is_ok()
    });
}
