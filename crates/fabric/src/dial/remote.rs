//! What is asked of hosts other than this fabric directory's.

use cordage_link::EndpointId;
use cordage_link::names::{Holding, Space};

use super::Identity;
use crate::endpoint::Endpoint;
use crate::error::{Error, Result};

fn unreachable(host: &str) -> Error {
    Error::Address(libc::EHOSTUNREACH, format!("the fabric has no host {host:?}"))
}

/// The LID of the host with this name or IP address.
pub(super) fn host(_: &Endpoint, name: &str) -> Result<u16> {
    Err(unreachable(name))
}

/// The names of one space and number in another host's directory.
pub(super) fn holdings(_: &Endpoint, lid: u16, _: Space, _: u32) -> Result<Vec<Holding>> {
    Err(unreachable(&lid.to_string()))
}

/// Notes that the port which had the queue pair number `qp` there has refused a call.
pub(crate) fn forget(_: &Endpoint, _lid: u16, _qp: u32) {}

/// Who is behind the frames that come from a queue pair there.
pub(super) fn identity(_: &Endpoint, _: EndpointId, (lid, _qp): (u16, u32)) -> Identity {
    Identity::unknown(lid)
}
