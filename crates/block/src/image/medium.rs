//! The disk beneath an image.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, IoSlice, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Advice, FallocateFlags};

use super::format::{self, Header};
use crate::show_size;

/// A disk. After a loss of power, each 512-byte sector holds what it did at the last [`sync`](Self::sync)
/// or at any one time since.
pub(crate) trait Medium {
    fn size(&self) -> io::Result<u64>;
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()>;
    /// Writes pieces one behind the other.
    fn write_pieces(&self, offset: u64, pieces: &[&[u8]]) -> io::Result<()> {
        self.write(offset, &pieces.concat())
    }
    fn sync(&self) -> io::Result<()>;
    /// Starts on what a sync would have to do for the bytes from `offset` on. It promises nothing.
    fn start_sync(&self, _offset: u64) {}
}

impl Medium for File {
    fn size(&self) -> io::Result<u64> {
        (&mut &*self).seek(SeekFrom::End(0))
    }

    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(into, offset)
    }

    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        self.write_all_at(from, offset)
    }

    fn write_pieces(&self, mut offset: u64, pieces: &[&[u8]]) -> io::Result<()> {
        let mut slices: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
        let mut left = &mut slices[..];
        while !left.is_empty() {
            let len = rustix::io::retry_on_intr(|| rustix::io::pwritev(self, left, offset))?;
            if len == 0 {
                return Err(ErrorKind::WriteZero.into());
            }
            IoSlice::advance_slices(&mut left, len);
            offset += len as u64;
        }
        Ok(())
    }

    fn start_sync(&self, offset: u64) {
        // SAFETY: the call takes no pointer. Without a wait it leaves any failure for the next sync.
        unsafe {
            libc::sync_file_range(self.as_raw_fd(), offset as _, 0, libc::SYNC_FILE_RANGE_WRITE)
        };
    }

    fn sync(&self) -> io::Result<()> {
        // Linux keeps pages that it failed to write, as clean ones. The next process must not believe them.
        self.sync_data().inspect_err(|_| _ = rustix::fs::fadvise(self, 0, None, Advice::DontNeed))
    }
}

/// Opens and locks the file or device at `path`. A missing file is made with `header`, and so is a blank
/// device if `format_device` allows it. A size of zero in `header` stands for none having been given.
pub(crate) fn open(path: &Path, header: &Header, format_device: bool) -> Result<File> {
    let kind = match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return create(path, header),
        other => other?.file_type(),
    };
    ensure!(kind.is_file() || kind.is_block_device(), "it is neither a file nor a block device");
    // On a device, this keeps out a mounted file system.
    let flags = if kind.is_block_device() { libc::O_EXCL } else { 0 };
    let file = OpenOptions::new().read(true).write(true).custom_flags(flags).open(path)?;
    lock(&file)?;
    if kind.is_block_device() && is_blank(&file)? {
        ensure!(format_device, "the device is blank; add --format to use it");
        let size = if header.size == 0 { file.size()? } else { header.size };
        ensure!(size <= file.size()?, "the device has only {}", show_size(file.size()?));
        format::initialize(&file, &Header { size, ..header.clone() })?;
    }
    Ok(file)
}

fn lock(file: &File) -> Result<()> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another process is using it"),
        other => Ok(other?),
    }
}

/// Partition tables, file systems and arrays leave their marks in a device's first or last MiB.
fn is_blank(device: &File) -> io::Result<bool> {
    let size = device.size()?;
    let mut bytes = vec![0; size.min(1 << 20) as usize];
    for offset in [0, size - bytes.len() as u64] {
        Medium::read(device, offset, &mut bytes)?;
        if bytes.iter().any(|&byte| byte != 0) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The file gets its name only once it is complete, and has all the room that it will ever need.
fn create(path: &Path, header: &Header) -> Result<File> {
    ensure!(header.size > 0, "it does not exist; give a size to make it");
    format::Geometry::of(header.size)?;
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let parent = parent.unwrap_or(Path::new("."));
    let file = tempfile::Builder::new().prefix(".cordage-").tempfile_in(parent)?;
    lock(file.as_file())?;
    let no_room = || format!("there is no room for {}", show_size(header.size));
    let space = rustix::fs::fstatvfs(&file)?;
    if space.f_blocks > 0 && space.f_bavail.saturating_mul(space.f_frsize) < header.size {
        return Err(io::Error::from(rustix::io::Errno::NOSPC)).with_context(no_room);
    }
    match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, header.size) {
        Err(rustix::io::Errno::OPNOTSUPP) => file.as_file().set_len(header.size)?,
        other => other.map_err(io::Error::from).with_context(no_room)?,
    }
    format::initialize(file.as_file(), header)?;
    let file = file.persist_noclobber(path).map_err(|failure| failure.error)?;
    File::open(parent)?.sync_all()?;
    Ok(file)
}
