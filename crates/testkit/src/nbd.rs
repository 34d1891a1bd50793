//! An NBD client that does one thing at a time, so that a test knows what has been acknowledged.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

/// A connection to a volume's unix socket.
pub struct NbdClient(UnixStream);

impl NbdClient {
    /// Connects to a server that is ready. A request that takes two minutes fails.
    #[track_caller]
    pub fn connect(socket: &Path) -> Self {
        Self::try_connect(socket, Some(Duration::from_secs(120))).expect("connect to the volume")
    }

    /// Connects to a server that may not be there.
    pub fn try_connect(socket: &Path, timeout: Option<Duration>) -> io::Result<Self> {
        let mut stream = UnixStream::connect(socket)?;
        stream.set_read_timeout(timeout)?;
        stream.write_all(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0")?;
        stream.read_exact(&mut [0; 18 + 10])?;
        Ok(Self(stream))
    }

    fn request(
        &mut self,
        (flags, command): (u8, u8),
        offset: usize,
        len: usize,
        data: &[u8],
    ) -> io::Result<()> {
        let (offset, len) = ((offset as u64).to_be_bytes(), (len as u32).to_be_bytes());
        self.0.write_all(
            &[&[0x25, 0x60, 0x95, 0x13, 0, flags, 0, command], &[0; 8], &offset, &len[..], data]
                .concat(),
        )?;
        let mut reply = [0; 16];
        self.0.read_exact(&mut reply)?;
        if reply[7] == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(reply[7].into())) }
    }

    /// Reads bytes.
    pub fn read(&mut self, offset: usize, len: usize) -> io::Result<Vec<u8>> {
        let mut data = vec![0; len];
        self.request((0, 0), offset, len, &[])?;
        self.0.read_exact(&mut data).map(|()| data)
    }

    /// Writes with FUA.
    pub fn write(&mut self, offset: usize, data: &[u8]) -> io::Result<()> {
        self.request((1, 1), offset, data.len(), data)
    }

    /// Writes without.
    pub fn write_unflushed(&mut self, offset: usize, data: &[u8]) -> io::Result<()> {
        self.request((0, 1), offset, data.len(), data)
    }

    /// Writes zeroes, without sending them.
    pub fn write_zeroes(&mut self, offset: usize, len: usize) -> io::Result<()> {
        self.request((0, 6), offset, len, &[])
    }

    /// Panics unless the volume has this data.
    #[track_caller]
    pub fn expect(&mut self, offset: usize, data: &[u8]) {
        assert!(self.read(offset, data.len()).unwrap() == data, "the data at {offset} is wrong");
    }
}
