//! What stands in for the kernel's side in a build without the feature `gate`.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use crate::link::{Maps, Settings};
use crate::loader::Question;

fn absent<T>() -> io::Result<T> {
    Err(io::Error::new(
        io::ErrorKind::Unsupported,
        "this cordage was built without the gate: install clang and libelf, and build it with \
         `make build` or `--features gate`",
    ))
}

pub(crate) fn array(_name: &str, _size: usize) -> io::Result<OwnedFd> {
    absent()
}

pub(crate) fn bell() -> io::Result<OwnedFd> {
    absent()
}

pub(crate) enum Code {}

impl Code {
    pub(crate) fn new(_tables: BorrowedFd<'_>, _function: Option<&[u8]>) -> io::Result<Self> {
        absent()
    }

    pub(crate) fn load(&self, _maps: &Maps, _settings: Settings) -> io::Result<OwnedFd> {
        match *self {}
    }

    pub(crate) fn allows(&self, _question: Question) -> bool {
        match *self {}
    }
}
