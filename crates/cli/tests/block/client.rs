//! An NBD client that does one thing at a time, so that a test knows what has been acknowledged.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

pub struct Client(UnixStream);

impl Client {
    pub fn connect(socket: &Path) -> Self {
        let mut stream = UnixStream::connect(socket).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        stream.write_all(b"\0\0\0\x03IHAVEOPT\0\0\0\x01\0\0\0\0").unwrap();
        stream.read_exact(&mut [0; 18 + 10]).unwrap();
        Self(stream)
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

    pub fn read(&mut self, offset: usize, len: usize) -> io::Result<Vec<u8>> {
        let mut data = vec![0; len];
        self.request((0, 0), offset, len, &[])?;
        self.0.read_exact(&mut data).map(|()| data)
    }

    /// With FUA.
    pub fn write(&mut self, offset: usize, data: &[u8]) -> io::Result<()> {
        self.request((1, 1), offset, data.len(), data)
    }

    #[track_caller]
    pub fn expect(&mut self, offset: usize, data: &[u8]) {
        assert!(self.read(offset, data.len()).unwrap() == data, "the data at {offset} is wrong");
    }
}
