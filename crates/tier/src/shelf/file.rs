//! Cold pages in a file.

use std::fs::{self, File};
use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use anyhow::Result;
use rustix::fs::{OFlags, fcntl_setfl};

use super::{Medium, Trouble};

/// The file loses its name at once, so nobody else can open it and it goes however the pager ends.
pub(super) fn create(path: &Path) -> Result<File> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    fs::remove_file(path)?;
    // The page cache is memory too. Where it cannot be bypassed, the kernel can still reclaim it.
    let _ = fcntl_setfl(&file, OFlags::DIRECT);
    Ok(file)
}

impl Medium for File {
    /// After any error the pages that are there may still be read.
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Trouble> {
        self.write_all_at(bytes, offset).map_err(|error| match error.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => Trouble::Full,
            _ => Trouble::Unwritable(error.to_string()),
        })
    }

    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<(), Trouble> {
        self.read_exact_at(into, offset).map_err(|error| Trouble::Broken(error.to_string()))
    }
}
