//! The one mutator behind cordage's fuzz tests, and the loop that drives it.
//!
//! A fuzz test is an ordinary one whose name starts with `fuzz_`. It damages sound input with a
//! [`Mutator`], gives it to a parser, and checks whatever comes out.
//!
//! ```
//! cordage_fuzz::fuzz(1000, |mutator| {
//!     let number = str::from_utf8(&mutator.mutated(b"65535")).ok().map(str::parse::<u16>);
//!     matches!(number, Some(Ok(_)))
//! });
//! ```
//!
//! | Variable | Effect |
//! |---|---|
//! | `FUZZ_SEED` | Picks other cases. |
//! | `FUZZ_SECONDS` | Goes on for that long, guided by coverage if `scripts/fuzz` built the test. |
//! | `FUZZ_CASE` | Runs only the case that a failure has named. |

mod case;
mod coverage;
mod mutator;

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use rand::Rng;
use rand::SeedableRng;
use rand::rngs::SmallRng;

use self::case::Case;
use self::coverage::Coverage;
pub use self::mutator::Mutator;

/// A case that takes this long hangs.
const PATIENCE: Duration = Duration::from_secs(180);

/// What a case returns: whether its input was accepted, or `()` where nothing is ever refused.
pub trait Verdict {
    #[doc(hidden)]
    fn is_accepted(&self) -> Option<bool>;
}

impl Verdict for bool {
    fn is_accepted(&self) -> Option<bool> {
        Some(*self)
    }
}

impl Verdict for () {
    fn is_accepted(&self) -> Option<bool> {
        None
    }
}

/// Runs this many cases, always the same ones. It fails if under 1% are accepted, or under 1% refused,
/// since the test then says little about its parser.
#[track_caller]
pub fn fuzz<V: Verdict>(cases: u64, mut test: impl FnMut(&mut Mutator) -> V) {
    drive(cases, &mut |mutator| test(mutator).is_accepted());
}

/// The value whose fields are all zero or empty, for a type that a test cannot construct.
pub fn blank<T: serde::de::DeserializeOwned>() -> T {
    postcard::from_bytes(&[0; 1024]).expect("zeroes are a value")
}

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.trim().parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}")))
}

#[track_caller]
fn drive(cases: u64, test: &mut dyn FnMut(&mut Mutator) -> Option<bool>) {
    let running = Running::start();
    let mut run = |case: Case| {
        *running.0.lock().expect("no holder panics") = (case.clone(), Instant::now());
        let mut mutator = Mutator::new(case);
        (test(&mut mutator), mutator.into_case())
    };
    if let Some(case) = variable("FUZZ_CASE") {
        return drop(run(case));
    }
    let mut random = SmallRng::seed_from_u64(variable("FUZZ_SEED").unwrap_or(0));
    let Some(seconds) = variable("FUZZ_SECONDS") else {
        let verdicts: Vec<_> =
            (0..cases).filter_map(|_| run(Case::new(random.random())).0).collect();
        drop(running);
        let (accepted, all) = (verdicts.iter().filter(|it| **it).count(), verdicts.len());
        return assert!(
            100 * accepted.min(all - accepted) >= all,
            "{accepted} of {all} were accepted"
        );
    };

    let (end, mut coverage) = (Instant::now() + Duration::from_secs_f64(seconds), Coverage::new());
    let (mut corpus, mut count) = (Vec::<Case>::new(), 0u64);
    while Instant::now() < end {
        let case = match corpus.is_empty() || random.random_ratio(1, 4) {
            true => Case::new(random.random()),
            // The later a case was found, the rarer is what it reaches.
            false => {
                let places = [(); 2].map(|()| random.random_range(0..corpus.len()));
                corpus[places[0].max(places[1])].varied(&mut random)
            }
        };
        let (_, case) = run(case);
        corpus.extend(coverage.has_grown().then_some(case));
        count += 1;
    }
    say(format_args!("{count} cases, {} edges: ", coverage.edges()));
}

/// Past the test harness, which would hide it.
fn say(text: std::fmt::Arguments<'_>) {
    let _ = std::io::stderr().write_fmt(text);
}

/// The case that is running and since when, so that a panic or a hang can name it.
struct Running(Arc<Mutex<(Case, Instant)>>);

impl Running {
    fn start() -> Self {
        let running = Self(Arc::new(Mutex::new((Case::new(0), Instant::now()))));
        let (weak, test) = (Arc::downgrade(&running.0), std::thread::current());
        let look = move || Some(weak.upgrade()?.lock().ok()?.clone());
        std::thread::spawn(move || {
            while let Some((case, since)) = look() {
                if since.elapsed() > PATIENCE {
                    say(format_args!(
                        "{} hangs with FUZZ_CASE={case}\n",
                        test.name().unwrap_or("")
                    ));
                    std::process::abort();
                }
                std::thread::sleep(Duration::from_secs(1));
            }
        });
        running
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(running) = self.0.lock().ok().filter(|_| std::thread::panicking()) {
            eprintln!("repeat this with FUZZ_CASE={}", running.0);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    #[should_panic(expected = "0 of 100 were accepted")]
    fn a_test_whose_input_is_always_refused_fails() {
        super::fuzz(100, |mutator| mutator.mutated(b"a") == b"too far from it");
    }
}
