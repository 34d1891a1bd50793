//! The pacer, on a pretend clock.

use cordage_roce::Pacer;

const MILLISECOND: u64 = 1_000_000;

/// A sender that could do 8 Gbit/s.
#[derive(Default)]
struct Sender {
    pacer: Pacer,
    now: u64,
}

impl Sender {
    /// Sends for a while, and returns the rate in Mbit/s.
    fn run(&mut self, milliseconds: u64) -> u64 {
        let (end, mut bits) = (self.now + milliseconds * MILLISECOND, 0);
        while self.now < end {
            match self.pacer.wait(self.now) {
                Some(time) => self.now = time.min(end),
                None => {
                    self.pacer.charge(self.now, 1000);
                    (self.now, bits) = (self.now + 1000, bits + 8000);
                }
            }
        }
        bits / milliseconds / 1000
    }
}

#[test]
fn a_limit_is_kept() {
    let mut sender = Sender::default();
    assert_eq!(sender.run(10), 8000);
    sender.pacer.set_limit(Some(1_000_000_000));
    assert!((990..=1010).contains(&sender.run(100)));
}

#[test]
fn a_notification_halves_the_rate_for_a_while() {
    let mut sender = Sender::default();
    sender.run(10);
    // A burst of them is one.
    (0..5).for_each(|_| sender.pacer.slow_down(sender.now));
    assert!((4000..5000).contains(&sender.run(1)));
    assert!((6000..8000).contains(&sender.run(4)));
    sender.run(20);
    assert_eq!(sender.run(300), 8000);
}

#[test]
fn lasting_congestion_leaves_a_trickle_and_its_end_the_whole_rate() {
    let mut sender = Sender::default();
    sender.run(10);
    let mut congested = || {
        sender.pacer.slow_down(sender.now);
        sender.run(1)
    };
    let rates: Vec<_> = (0..200).map(|_| congested()).collect();
    assert!((9..20).contains(&(rates[100..].iter().sum::<u64>() / 100)), "{rates:?}");
    sender.run(150);
    assert_eq!(sender.run(10), 8000);
}
