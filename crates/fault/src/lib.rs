//! Rules that break a device on demand.
//!
//! A [`Rule`] is parsed from text such as `drop:rate=1%,seed=7`. Its host describes each thing that
//! happens as an [`Occasion`], and keeps a [`Tally`] for the rule to count in. The crate does no I/O
//! and reads no clock.
//!
//! ```
//! use cordage_fault::{Kind, Occasion, Op, Rule, Site, Tally};
//!
//! let rule: Rule = "complete:op=send,nth=2,status=retry-exceeded".parse()?;
//! let (site, mut tally) = (Site::default(), Tally::default());
//! let send = Occasion::new(Kind::Completion, Some(Op::Send));
//! assert!(rule.matches(&site, &send));
//! assert_eq!([(); 3].map(|()| rule.picks(&mut tally, &send)), [false, true, false]);
//! # Ok::<(), cordage_fault::Mistake>(())
//! ```
#![forbid(unsafe_code)]

mod matching;
mod parse;
mod rule;
mod words;

pub use self::matching::{Host, Kind, Occasion, Site, Tally};
pub use self::parse::{MAX_RULE_LEN, Mistake, parse_file};
pub use self::rule::{Action, Op, Rule};
pub use self::words::CALLS;
