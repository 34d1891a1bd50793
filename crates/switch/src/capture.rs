//! The reader's side of a port's capture.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::Result;
use rustix::net::{self, Shutdown};

use crate::Admin;
use crate::control::Answer;

/// A running capture. Its descriptor is readable when [`Capture::block`] would not wait.
pub struct Capture {
    pub(crate) admin: Admin,
    pub(crate) port: String,
    pub(crate) missed: u64,
}

impl Capture {
    /// What its pcapng file begins with.
    pub fn file_header(&self) -> Vec<u8> {
        cordage_fabric::faults::ethernet_header(&self.port)
    }

    /// The next frame's pcapng block, or `None` once it has been stopped or the port has gone.
    pub fn block(&mut self) -> Result<Option<&[u8]>> {
        match self.admin.answer()? {
            (Answer::Captured, block) => return Ok(Some(block)),
            (Answer::Missed(count), _) => self.missed = count,
            _ => {}
        }
        Ok(None)
    }

    /// Ends it, after the frames that have been captured so far.
    pub fn stop(&self) {
        let _ = net::shutdown(self, Shutdown::Write);
    }

    /// Once it has ended, the frames that were left out because it was not read in time.
    pub fn missed(&self) -> u64 {
        self.missed
    }
}

impl AsFd for Capture {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.admin.socket.as_fd()
    }
}
