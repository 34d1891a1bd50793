//! Frames over the fabric, to other switches and to services.
//!
//! Whoever takes frames has a [`Desk`]: a bound port that is found by name. A switch dials it, says who
//! it is, and SENDs batches of records on that [`Line`]. A service answers each batch with one of its
//! own. Two switches dial each other, and each line carries one direction.

mod desk;
mod line;
mod outbox;
pub(crate) mod record;

pub(crate) use self::desk::{Desk, Trade};
pub(crate) use self::line::{Dialler, Line, Search, WINDOW};
pub(crate) use self::outbox::Outbox;
